"""Compares the model of configs/train/frog.yaml before and after its run, on seeds that the run never used.

    rlserve train configs/train/frog.yaml --out runs/frog
    python examples/frog.py runs/frog

It samples with diffusers and PEFT alone. It prints the run's reward and the verdict of an ImageNet classifier that the
run never saw, and draws the first samples: before in the upper half, and after in the lower.
"""

import argparse
from pathlib import Path

import torch
from diffusers import DDIMScheduler, UNet2DModel
from peft import PeftModel
from PIL import Image
from torch import Tensor
from transformers import pipeline

from rlserve.rewards import load_reward

MODEL = "google/ddpm-cifar10-32"
REWARD, PROMPT = "clip:google/siglip-base-patch16-224", "a photo of a frog"
CLASSIFIER, FROGS = "microsoft/resnet-50", ("bullfrog", "tree frog", "tailed frog")
STEPS = 5  # as in the run
COLUMNS, ROWS, ZOOM = 12, 2, 2  # of each half of the picture


@torch.no_grad()
def sample(unet: torch.nn.Module, count: int) -> Tensor:
    """uint8 [count, 3, 32, 32], always from the same noise."""
    scheduler = DDIMScheduler.from_pretrained(MODEL)
    scheduler.set_timesteps(STEPS)
    images = []
    for x in torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(0)).split(4):
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x, t).sample, t, x).prev_sample
        images.append(((x.clamp(-1, 1) + 1) * 127.5).round().byte())
    return torch.cat(images)


def to_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def mean_and_error(values: Tensor) -> str:
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def draw(before: Tensor, after: Tensor) -> Image.Image:
    side, gap = 32 * ZOOM, 8
    picture = Image.new("RGB", (COLUMNS * side, 2 * ROWS * side + gap), "white")
    for top, images in ((0, before), (ROWS * side + gap, after)):
        for index, image in enumerate(images[: COLUMNS * ROWS]):
            row, column = divmod(index, COLUMNS)
            picture.paste(
                to_pil(image).resize((side, side), Image.Resampling.BICUBIC), (column * side, top + row * side)
            )
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the run's folder, which gets frog_before_after.png")
    parser.add_argument("--samples", type=int, default=COLUMNS * ROWS)
    args = parser.parse_args()

    reward = load_reward(REWARD)
    classify = pipeline("image-classification", CLASSIFIER, top_k=1000, device="cpu")
    unet = PeftModel.from_pretrained(UNet2DModel.from_pretrained(MODEL), args.run / "adapter")
    after = sample(unet, args.samples)
    with unet.disable_adapter():
        before = sample(unet, args.samples)
    draw(before, after).save(args.run / "frog_before_after.png")

    for name, images in (("before", before), ("after", after)):
        rewards = torch.cat([reward(some, [PROMPT] * len(some)) for some in images.split(8)])
        verdicts = classify([to_pil(image) for image in images])  # for each image, every class from the likeliest down
        frog = torch.tensor([sum(c["score"] for c in each if c["label"].startswith(FROGS)) for each in verdicts])
        first = sum(each[0]["label"].startswith(FROGS) for each in verdicts)
        print(
            f"{name}: reward {mean_and_error(rewards)}; {CLASSIFIER} gives frogs the probability "
            f"{mean_and_error(frog)}, and puts one first for {first} of {len(images)} images"
        )


if __name__ == "__main__":
    main()
