"""`rlserve.train`, with algorithms, rewards and optimisers of the user's own."""

import contextlib
import io
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers.optimization import get_scheduler
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from PIL import Image

import rlserve
from rlserve.algorithms import Algorithm, Grpo, Loss, Strict
from rlserve.errors import ConfigError, RewardError, RLServeError
from rlserve.rewards import load_reward
from rlserve.rewards.kinds.pixels import color
from rlserve.training import launch, reports
from rlserve.training.config import load_config
from rlserve.training.preflight import _check_optimizer
from rlserve.training.score import Scored
from rlserve.training.sections import ScheduleSettings
from tests.training import several
from tests.training.jobs import SHAPES, SMALL, merged, metrics, settings, untimed, weights

DPPO = SHAPES.parent / "dppo.py"
slow, not_in_ci = pytest.mark.slow, pytest.mark.not_in_ci


class BaselineSettings(Strict):
    decay: float = 0.5


class Reinforce(Algorithm):
    """It has settings, rollout options, advantages, a loss and state of its own."""

    section_name, section_class = "baseline", BaselineSettings

    @classmethod
    def rollout_options(cls, config, step):
        return {"noise_level": 0.8 / (step + 1)}

    def advantages(self, batch, rewards):
        return (rewards.total - self.state.get("mean", 0)).nan_to_num()

    def loss(self, batch, j, advantages):
        noise = torch.full_like(advantages, batch.settings.noise_level)
        return Loss(-advantages * rlserve.score(self.model, batch, j).log_prob, {"noise": noise})

    def after_update(self, step, metrics):
        self.state["mean"] = self.section.decay * self.state.get("mean", 0) + metrics["reward"] / 2


class StopError(Exception):
    pass


def stop(metrics):
    raise StopError


@pytest.fixture
def small(sd3, clients):
    return lambda **changes: settings(sd3, **merged(SMALL, changes))


@slow
def test_objects_train_and_a_run_that_a_callback_stopped_resumes_to_the_same_end(small, tmp_path, capsys):
    rewards = {"red": lambda images, prompts: color(images, prompts, 0), "blue": {"spec": "color:blue", "weight": 0}}
    update = {"optimizer": {"kind": torch.optim.RMSprop, "eps": "1e-6"}, "schedule": "linear"}
    config, seen = small(algorithm=Reinforce, baseline={"decay": 0.25}, reward=rewards, update=update), []
    whole = rlserve.train(config, out=tmp_path / "whole", callbacks=[seen.append])
    assert seen == metrics(whole)
    assert [(each["noise"], each["learning_rate"]) for each in seen] == [
        pytest.approx((0.8, 0.01)),
        pytest.approx((0.4, 0.005)),
    ]
    printed = capsys.readouterr().out
    assert printed.index("Waiting for the service") < printed.index("Waiting for the first samples")
    line = next(line for line in printed.splitlines() if line.startswith("step 2/2"))
    assert f"red {seen[1]['rewards']['red']:.3f}  blue " in line and line.endswith("0:00:00 left") and len(line) < 80
    with Image.open(whole / "reward.png") as plot:
        assert plot.height == 700  # the sum's panel, and one for each reward

    with pytest.raises(StopError):
        rlserve.train(config, out=(parts := tmp_path / "parts"), callbacks=[stop])
    with pytest.raises(ConfigError, match=r"baseline\.decay was 0\.25, now 0\.5"):
        rlserve.train(config | {"baseline": {}}, out=parts)
    edited = rewards | {"red": lambda images, prompts: -color(images, prompts, 0)}
    with pytest.raises(ConfigError, match="code or model of 'red' has changed"):
        rlserve.train(config | {"reward": edited}, out=parts)
    rlserve.train(config, out=parts)
    assert torch.equal(weights(parts), weights(whole)) and untimed(metrics(parts)) == untimed(seen)
    assert not (parts / "changes.jsonl").exists()


@slow
def test_a_resumed_run_records_a_new_rate_and_an_edited_algorithm(small, tmp_path):
    file = Path(shutil.copy(DPPO, tmp_path))
    config = small(algorithm=f"{file}:FlowDppo", steps=1)
    out = rlserve.train(config, out=tmp_path / "out")
    slower = merged(config, {"update": {"learning_rate": 0.002}})
    with pytest.raises(ConfigError, match=r"learning_rate was 0\.01"):  # it has no step left to take at that rate
        rlserve.train(slower, out=out)
    file.write_text(file.read_text().replace("rollout_kl", "renamed"))
    rlserve.train(slower | {"steps": 2}, out=out)
    assert [(each["learning_rate"], "renamed" in each) for each in metrics(out)] == [(0.01, False), (0.002, True)]
    rate, code = metrics(out, "changes.jsonl")
    assert rate == {"step": 2, "setting": "update.learning_rate", "was": 0.01, "now": 0.002}
    assert code["setting"] == "algorithm.code"
    assert json.loads((out / "run.json").read_text())["update.learning_rate"] == 0.002


@slow
@not_in_ci
@pytest.mark.parametrize(("optimizer", "full"), [("sgd", True), ("sgd", False), ("adafactor", False), ("NAdam", True)])
def test_each_kind_of_optimiser_state_resumes(small, optimizer, full, tmp_path):
    config = small(full=full, update={"optimizer": optimizer})
    rlserve.train(config, out=tmp_path / "whole")
    for steps in (1, 2):
        rlserve.train(config | {"steps": steps}, out=tmp_path / "parts")
    assert torch.equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


@slow
@not_in_ci
def test_the_dppo_example_resumes_on_two_ranks_and_learns_what_one_does(small, tmp_path):
    values = small(algorithm=f"{DPPO}:FlowDppo", dppo={"max_kl": 1e-4}, shard=True)
    several.train(load_config(values), tmp_path / "one")
    with several.RankPool(2) as pool:
        for steps in (1, 2):
            pool.run(several.train, load_config(values | {"steps": steps}), tmp_path / "two")
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-3)


def test_dppo_drops_only_the_steps_that_are_far_away_and_would_go_further():
    config = load_config(settings("model", algorithm=f"{DPPO}:FlowDppo", dppo={"max_kl": 0.1}))
    shifts, advantages = torch.tensor([0.1, 1, 1, -1, -1], requires_grad=True), torch.tensor([1.0, 1, -1, -1, 1])
    batch = type("Batch", (), {"log_probs": torch.zeros(5, 1), "means": torch.zeros(5, 1, 2)})
    scored = Scored(shifts, shifts[:, None].expand(5, 2), torch.full((5, 1), 2.0), None, None)
    values, statistics = config.algorithm_class(config, None).policy_loss(batch, 0, scored, advantages)
    expected = [-math.exp(0.1), 0, math.e, 0, -1 / math.e]
    assert values.tolist() == torch.autograd.grad(values.sum(), shifts)[0].tolist() == pytest.approx(expected)
    assert statistics["rollout_kl"].tolist() == pytest.approx([0.01 / 8, 1 / 8, 1 / 8, 1 / 8, 1 / 8])


def test_the_time_left_leaves_out_the_first_step(monkeypatch, capsys):
    monkeypatch.setattr(reports, "time", SimpleNamespace(monotonic=lambda: now))
    console, now = reports.Console(True), 0
    console.begin(3, 10)
    for step, seconds in ((4, 100), (5, 2), (6, 4)):
        now += seconds
        console.step({"step": step, "reward": 0.0, "unscored": 0})
    assert capsys.readouterr().out.endswith("3.0 s/step  0:00:12 left\n")


def changed(**members):
    return type("Mine", (Grpo,), members)


def grpo_with(change):
    return changed(loss=lambda *args: change(Grpo.loss(*args)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": Reinforce, "baseline": {"decy": 1}}, r"baseline\.decy: unknown setting \(did you mean decay"),
        ({"algorithm": Reinforce, "update": {"kl": 1}}, "update.kl: .* lists it in `reads`"),
        ({"algorithm": Reinforce, "nft": {}}, "it is for nft"),
        ({"algorithm": Algorithm}, "with a method `loss`"),
        ({"algorithm": stop}, "must be a subclass"),
        ({"algorithm": changed(section_class=BaselineSettings)}, "a section_name"),
        ({"algorithm": changed(section_name="update", section_class=BaselineSettings)}, "no other setting's name"),
        ({"algorithm": changed(update_defaults={"minibatch": 2})}, "update_defaults: minibatch: unknown"),
        ({"algorithm": "missing.py:Mine"}, "can't load .*missing.py:Mine: FileNotFoundError"),
        ({"algorithm": f"{DPPO}:Dppo"}, "no attribute 'Dppo'"),
        ({"algorithm": f"{DPPO}:FlowDppo", "update": {"clip_range": 1}}, "doesn't use this setting"),
        ({"rollout": {"noise_level": 0}}, "no log-probs"),
        ({"reward": {"mine": {"spec": stop, "gpus": 0}}}, "the service can't run an object"),
    ],
)
def test_a_config_that_cant_work_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        load_config(settings("model", **changes))


@slow
@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (grpo_with(lambda loss: Loss(loss.values.detach(), {})), "has no gradient"),
        (grpo_with(lambda loss: Loss(loss.values[:, None], {})), r"the shape \[4\]"),
        (grpo_with(lambda loss: Loss(loss.values, {"reward": loss.values})), "statistic reward would replace"),
        (grpo_with(lambda loss: torch.cat([loss.values, 1])), r"Mine failed: TypeError.*test_own_code.py, line \d+"),
        (changed(advantages=lambda self, batch, rewards: rewards.total / 0), "advantages must be finite"),
        (changed(advantages=lambda self, batch, rewards: rewards.total.flatten()), r"of shape \[2, 2\]"),
        (changed(rollout_options=lambda config, step: {"n": 4}), "but not n"),
        (changed(after_update=lambda self, *_: self.state.update(mean=torch.ones(2))), "stay as it is in JSON"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_algorithm_that_would_train_wrongly_stops_the_job(small, algorithm, message, tmp_path, monkeypatch):
    monkeypatch.setattr("rlserve.training.loop.describe_cut_prompts", lambda *_: [])
    with pytest.raises(RLServeError, match=message):
        rlserve.train(small(algorithm=algorithm), out=tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def test_an_error_inside_a_library_shows_the_users_own_line(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from PIL import Image\n\ndef score(images, prompts):\n    Image.open('none')\n"
    )
    with pytest.raises(RewardError, match=r"FileNotFoundError.*mine\.py, line 4\)"):
        load_reward(f"{file}:score")(torch.zeros(1, 3, 1, 1), ["a"])
    (file := tmp_path / "broken.py").write_text("import json\njson.loads('')\n")
    with pytest.raises(ConfigError, match=r"JSONDecodeError.*broken\.py, line 2\)"):
        load_config(settings("model", algorithm=f"{file}:Mine"))


class Counting(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["count"] = 1


@slow
@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("lion", "no class of torch.optim"),
        ({"kind": "sgd", "betas": [0.9, 0.99]}, "unexpected keyword argument 'betas'"),
        (Counting, "couldn't resume"),
        ("adafactor", "set shard: false"),
    ],
)
def test_an_optimiser_that_cant_work_is_refused(optimizer, message):
    with pytest.raises(ConfigError, match=message):
        _check_optimizer(load_config(settings("model", update={"optimizer": optimizer})), may_shard=True)


@slow
@hypothesis_settings(max_examples=20, deadline=None)
@given(st.sampled_from(["constant", "linear", "cosine"]), st.integers(0, 5), st.integers(6, 12))
def test_a_schedule_is_that_of_diffusers_except_that_no_step_has_a_rate_of_0(kind, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = get_scheduler(kind.replace("constant", "constant_with_warmup"), optimizer, None, warmup, steps)
    expected = [theirs.lr_lambdas[0](step + (step < warmup)) for step in range(steps)]
    found = [ScheduleSettings(kind=kind, warmup=warmup).factor(step, steps) for step in range(steps)]
    assert found == pytest.approx(expected) and min(found) > 0


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(terminal, monkeypatch):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stdout(screen), reports.Console(shown=True) as console:
        console.begin(2, 10)
        console.step({"step": 3, "reward": 0.5, "unscored": 0, "rewards": {"[b]": None}})
    assert "reward 0.500  [b] none" in screen.getvalue() and ("━" in screen.getvalue()) == terminal


def test_the_callbacks_of_several_ranks_get_each_new_step_once(tmp_path):
    (log := tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n')
    seen = []
    look = launch._calling([seen.append], tmp_path)
    for text in ('{"step": 1}\n', '{"step": 1}\n{"step": 2, "again', '{"step": 1}\n{"step": 2, "again": 1}\n') * 2:
        log.write_text(text)
        look()
    assert seen == [{"step": 2, "again": 1}]


NOTEBOOK = """
import asyncio, json, linecache, sys
CELL = '''
import rlserve
from rlserve.algorithms import Grpo, Strict

class Own(Strict):
    scale: float = 1.0

class Scaled(Grpo):
    section_name, section_class = "scaled", Own

    def advantages(self, batch, rewards):
        return self.section.scale * super().advantages(batch, rewards)

def red(images, prompts):
    return images[:, 0].float().mean(dim=(1, 2)) / 255
'''
linecache.cache["<cell>"] = (len(CELL), None, CELL.splitlines(True), "<cell>")  # as IPython does
exec(compile(CELL, "<cell>", "exec"))

def stop_at_3(metrics):
    if metrics["step"] == 3:
        raise LookupError

async def cells():
    config, seen = json.loads(sys.argv[1]) | {"algorithm": Scaled, "scaled": {"scale": 2}, "reward": red}, []
    rlserve.train(config | {"steps": 1}, out="run", callbacks=[seen.append])
    try:
        rlserve.train(config | {"steps": 1000, "ranks": 2}, out="run", callbacks=[seen.append, stop_at_3])
    except LookupError:
        print("seen", [each["step"] for each in seen])

asyncio.run(cells())
"""


@slow
@not_in_ci
@pytest.mark.own_ray
def test_a_notebook_trains_twice_inside_its_event_loop_and_on_two_ranks(sd3, tmp_path):
    values = settings(sd3, service={"dashboard": False, "threads": 1, "replicas": 1})
    command = [sys.executable, "-c", NOTEBOOK, json.dumps(values)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert "Resuming from" in result.stdout and "seen [1, 2, 3]" in result.stdout, result.stdout + result.stderr
    assert "is saved in" in result.stderr and not (tmp_path / "run" / "changes.jsonl").exists()


@slow
@not_in_ci
@pytest.mark.own_ray
def test_the_command_runs_the_dppo_example_on_two_ranks_and_resumes_it(tmp_path):
    command = [sys.executable, "-m", "rlserve", "train", SHAPES / "dppo.yaml", "--out", tmp_path, "ranks=2"]
    for steps in (1, 2):
        subprocess.run([*command, f"steps={steps}", "service.replicas=1", "evaluation.n=1"], check=True)
    assert [(each["step"], each["rollout_kl"] > 0) for each in metrics(tmp_path)] == [(1, True), (2, True)]
