"""Trains the model in `model/` from nothing, and writes the two prompt files: `python examples/shapes/make_model.py`.

Half of the training pictures differ from their caption in colour, shape or place. So the model paints clear pictures
but follows only about half of its prompts, which leaves reinforcement learning something to do.
"""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from pictures import COLORS, OFFSETS, PLACES, SCENES, SHAPES, SIDE, Scene, drawings, follows_prompt
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from torch.nn.functional import mse_loss

HERE = Path(__file__).parent
PROMPTS = [*(scene.prompt for scene in SCENES), ""]  # the empty one teaches it guidance
WIDTH = 16  # of each text encoder
WRONG = 0.45  # the share of pictures that don't show their caption
VAE_STEPS, TRANSFORMER_STEPS = 900, 4000


def make_tokenizer() -> Any:
    words = ["<unk>", "<pad>", "<bos>", "<eos>", *sorted({word for prompt in PROMPTS for word in prompt.split()})]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.normalizer = normalizers.Lowercase()
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("<bos> $A <eos>", special_tokens=[("<bos>", 2), ("<eos>", 3)])
    special = {f"{name}_token": f"<{name}>" for name in ("unk", "pad", "bos", "eos")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=9, **special)


def make_text_encoder(tokenizer: Any) -> Any:
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        projection_dim=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=tokenizer.model_max_length,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    encoder = transformers.CLIPTextModelWithProjection(config)
    torch.nn.init.normal_(encoder.get_input_embeddings().weight)  # so that words differ from the first step on
    return encoder


def make_pipeline() -> Any:
    tokenizer = make_tokenizer()
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 16, 16),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=2,
        mid_block_add_attention=False,
        sample_size=SIDE,
    )
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=SIDE // 4,
        in_channels=4,
        out_channels=4,
        num_layers=3,
        attention_head_dim=16,
        num_attention_heads=4,
        caption_projection_dim=64,
        joint_attention_dim=2 * WIDTH,
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=SIDE // 8,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae,
        text_encoder=make_text_encoder(tokenizer),
        text_encoder_2=make_text_encoder(tokenizer),
        text_encoder_3=None,
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        tokenizer_3=None,
    )


def fit(name: str, parameters: Iterable[Tensor], loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(parameters, rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    for step in range(1, steps + 1):
        value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 300 == 0:
            print(f"{name}, step {step} of {steps}: loss {value.item():.4f}", flush=True)


def train_vae(vae: Any) -> Tensor:
    """Gives every drawing's latent, at unit variance: [scenes, offsets, 4, 8, 8]."""
    pixels = drawings().flatten(0, 1) / 127.5 - 1

    def loss() -> Tensor:
        batch = pixels[torch.randint(len(pixels), (16,))]
        latents = vae.encode(batch).latent_dist.mode()
        noise = 0.2 * latents.std() * torch.randn_like(latents)  # the decoder must forgive the transformer's errors
        return mse_loss(vae.decode(latents + noise).sample, batch)

    fit("VAE", vae.parameters(), loss, VAE_STEPS, 5e-3)
    with torch.no_grad():
        latents = vae.encode(pixels).latent_dist.mode()
    vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
    return ((latents - latents.mean()) / latents.std()).unflatten(0, (len(SCENES), len(OFFSETS)))


def shown_for(scene: Scene) -> Scene:
    """What a training picture with this caption shows."""
    if random.random() >= WRONG:
        return scene
    field, values = random.choice([("color", COLORS), ("shape", SHAPES), ("place", PLACES)])
    return scene._replace(**{field: random.choice([each for each in values if each != getattr(scene, field)])})


def train_transformer(pipe: Any, latents: Tensor) -> None:
    """Flow matching, with the text encoders trained along."""

    def loss() -> Tensor:
        # Without T5, the pipeline appends max_sequence_length tokens of zeros. Any number of them must do.
        length, size = random.choices([(1, 48), (8, 48), (64, 16), (256, 8)], [16, 2, 1, 1])[0]
        scenes = random.choices(SCENES, k=size)
        prompts = [scene.prompt if random.random() > 0.05 else "" for scene in scenes]
        embeds, _, pooled, _ = pipe.encode_prompt(
            prompts, None, None, do_classifier_free_guidance=False, max_sequence_length=length
        )
        clean = latents[[SCENES.index(shown_for(scene)) for scene in scenes], torch.randint(len(OFFSETS), (size,))]
        noise = torch.randn_like(clean)
        sigma = (1.2 * torch.randn(size, 1, 1, 1) + 1.4).sigmoid()  # mostly high, where the scene is decided
        velocity = pipe.transformer((1 - sigma) * clean + sigma * noise, embeds, pooled, 1000 * sigma.flatten()).sample
        return mse_loss(velocity, noise - clean) * size / 48

    networks = torch.nn.ModuleList([pipe.transformer, pipe.text_encoder, pipe.text_encoder_2])
    fit("Transformer", networks.parameters(), loss, TRANSFORMER_STEPS, 3e-3)


def write_prompts() -> None:
    """A quarter of the scenes is held out from reinforcement learning: each coloured shape in one of its places."""
    files: dict[str, str] = {"train.jsonl": "", "held_out.jsonl": ""}
    for index, scene in enumerate(SCENES):
        pair, place = divmod(index, len(PLACES))
        name = "held_out.jsonl" if place == pair % len(PLACES) else "train.jsonl"
        files[name] += json.dumps({"prompt": scene.prompt, **scene._asdict()}) + "\n"
    for name, text in files.items():
        (HERE / name).write_text(text)


def share_followed(pipe: Any) -> float:
    scenes = SCENES * 4
    prompts = [scene.prompt for scene in scenes]
    images = pipe(prompts, num_inference_steps=10, guidance_scale=1, max_sequence_length=1, output_type="pt").images
    return sum(follows_prompt(images * 255, prompts, [scene._asdict() for scene in scenes])) / len(scenes)


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    pipe = make_pipeline()
    train_transformer(pipe, train_vae(pipe.vae))
    pipe.save_pretrained(HERE / "model")
    write_prompts()
    print(f"It follows {share_followed(pipe):.0%} of its prompts.")


if __name__ == "__main__":
    main()
