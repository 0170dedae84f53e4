"""GRPO: publish, sample groups, and make the samples that beat their group more likely.

It reaches the service only through `import rlserve`, so it can be copied as the start of another algorithm.
"""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rlserve
from rlserve.rewards import load_reward
from rlserve.training.config import TrainConfig, UpdateSettings
from rlserve.training.curriculum import Curriculum
from rlserve.training.lookahead import Lookahead
from rlserve.training.ranks import Ranks
from rlserve.training.run.base_model import choose_revision
from rlserve.training.run.folder import Run
from rlserve.training.setup import build_model, check_agreement, check_job, open_service


def train(config: TrainConfig, out: Path) -> None:
    """Runs the job, or resumes the one in `out`."""
    ranks, curriculum = Ranks(), Curriculum(config)
    reward = load_reward(config.reward, ranks.device)
    # The run's folder keeps the revision as it was written. All that loads the model gets the commit.
    as_written, out = config, Path(out).expanduser()
    config = config.model_copy(update={"revision": ranks.on_first(lambda: choose_revision(as_written, out))})
    check_job(config, curriculum, ranks.count)

    def sample(policy: rlserve.Policy, step: int) -> tuple[rlserve.Batch, Tensor]:
        groups = []
        for group in policy.stream(**curriculum.rollout(step, ranks.index, ranks.count)):
            assert group.images is not None
            groups.append((group, reward(group.images, group.prompts * len(group))))  # while the rest denoise
        groups.sort(key=lambda pair: int(pair[0].seeds[0]))  # they finish in any order
        rewards = torch.stack([rewards.double() for _, rewards in groups])
        return rlserve.Batch.concat(group for group, _ in groups), rewards

    with Run(as_written, curriculum.prompts, out, ranks) as run:
        if run.finished:
            return
        run.say(f"Loading {config.model}")
        model, optimizer = build_model(config, ranks.device)
        run.restore(model, optimizer, config.revision)
        with open_service(config, ranks) as client, run.saving_on_failure():
            run.begin(client)
            policy, ahead = None, Lookahead(sample, config.rollout.staleness, config.steps)
            for step in range(run.start, config.steps):
                began = time.perf_counter()
                policy = publish(client, model, step, policy, config, ranks)
                published = time.perf_counter()
                batch, rewards = ahead.take(policy, step)  # rewards: [groups, n]
                everyone = ranks.gather(rewards)
                sampled = time.perf_counter()
                if step == run.start:
                    check_agreement(model, batch, config)
                advantages = group_advantages(rewards, everyone, config.update)
                generator = torch.Generator().manual_seed(int(batch.seeds[0]))
                statistics = update(model, optimizer, batch, advantages, config.update, ranks, generator)
                metrics = {
                    "step": step + 1,
                    "reward": float(everyone.mean()),
                    "reward_std": float(everyone.std()),
                    "version": batch.version,
                    "staleness": step - (batch.step or 0),
                    **statistics,
                    "publish_seconds": published - began,
                    "rollout_seconds": sampled - published,
                    "update_seconds": time.perf_counter() - sampled,
                }
                run.record(metrics, model, optimizer)

            if ranks.first:
                final, grid = client.publish(config.name, model, step=config.steps, keep=1), curriculum.grid()
                run.finish(model, client.rollout(lora=None, **grid), final.rollout(**grid), reward)


def publish(
    client: rlserve.Client, model: Any, step: int, previous: rlserve.Policy | None, config: TrainConfig, ranks: Ranks
) -> rlserve.Policy:
    """`keep` spares the versions that rollouts ahead will ask for; `if_version` exposes another job on this name."""
    options = {"step": step, "keep": config.rollout.staleness + 1, "if_version": previous and previous.version}
    policy = ranks.on_first(lambda: client.publish(config.name, model, wait=True, **options))
    return policy if ranks.first else client.policy(config.name)


def group_advantages(rewards: Tensor, everyone: Tensor, settings: UpdateSettings) -> Tensor:
    """[groups, n] rewards to [groups × n] advantages. `everyone` holds the rewards of all ranks."""
    # The mean of equal rewards is off by a rounding error, which the division by their tiny spread would magnify.
    # Their differences from the group's first are exactly 0.
    offsets = rewards.double() - rewards[:, :1].double()
    std = offsets.std(dim=1, keepdim=True) if settings.advantage_std == "group" else everyone.double().std()
    advantages = (offsets - offsets.mean(dim=1, keepdim=True)) / (std + 1e-4)
    return advantages.clamp(-settings.max_advantage, settings.max_advantage).flatten().float()


def update(
    model: Any,
    optimizer: torch.optim.Optimizer,
    batch: rlserve.Batch,
    advantages: Tensor,
    settings: UpdateSettings,
    ranks: Ranks,
    generator: torch.Generator,
) -> dict[str, float]:
    """One pass over the batch, with an optimiser step for each minibatch."""
    parameters = optimizer.param_groups[0]["params"]
    recorded = batch.log_probs.shape[1]
    trained = max(int(recorded * settings.step_fraction), 1)
    log_ratios, kls, norms = [], [], []
    before_first_step = None
    for minibatch in torch.randperm(len(batch), generator=generator).tensor_split(settings.minibatches):
        for rows in minibatch.split(settings.micro_batch_size):
            part, advantage = batch[rows].to(ranks.device), advantages[rows].to(ranks.device)
            for j in torch.randperm(recorded, generator=generator)[:trained].tolist():
                loss, log_ratio, kl = objective(model, part, j, advantage, settings)
                (loss.sum() / (len(minibatch) * trained)).backward()
                log_ratios.append(log_ratio.detach())
                kls.append(kl.detach())
        before_first_step = before_first_step or len(log_ratios)
        ranks.average_gradients(parameters)
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm))
        if not norms[-1].isfinite():
            advice = "lower update.learning_rate, or on a GPU try another attention kernel than cuDNN's"
            raise rlserve.RLServeError(f"the gradient turned NaN or infinite: {advice}")
        optimizer.step()
        optimizer.zero_grad()
    ratios = ranks.gather(torch.cat(log_ratios)).exp()
    return {
        "log_prob_gap": float(ranks.gather(torch.cat(log_ratios[:before_first_step])).abs().max()),
        "clip_fraction": float(((ratios - 1).abs() > settings.clip_range).float().mean()),
        "grad_norm": float(torch.stack(norms).mean()),
        **({"kl": float(ranks.gather(torch.cat(kls)).mean())} if settings.kl else {}),
    }


def objective(
    model: Any, batch: rlserve.Batch, j: int, advantages: Tensor, settings: UpdateSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample at the j-th recorded step: the loss, the log of the probability ratio, and the KL."""
    if settings.kl:
        with torch.no_grad(), model.disable_adapter():
            reference = rlserve.score(model, batch, j)
    scored = rlserve.score(model, batch, j)
    log_ratio = scored.log_prob - batch.log_probs[:, j]
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
    loss = -torch.minimum(advantages * ratio, advantages * clipped)
    kl = torch.zeros_like(loss)
    if settings.kl:
        # The KL of two Gaussians. For `sde` alone, Flow-GRPO and verl-omni divide by the variance per unit of time,
        # which is std² / -dt. Following them lets their KL weights carry over.
        variance = scored.std**2 / -scored.dt if batch.settings.sampler == "sde" else scored.std**2
        kl = ((scored.mean - reference.mean).square() / (2 * variance)).flatten(1).mean(dim=1)
    return loss + settings.kl * kl, log_ratio, kl
