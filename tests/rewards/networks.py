"""Fixtures of reward networks at toy size, and inputs for them. The conftest.py beside a test imports the fixtures."""

import pytest
import torch
import transformers

IMAGES = torch.randint(256, (4, 3, 20, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PROMPTS = ["a cat", "two dogs " * 30, "", "a cat"]  # padded, truncated, empty and repeated


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

    letters = [letter + end for end in ("", "</w>") for letter in "abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {token: i for i, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config={"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53, **sizes},
        vision_config={"image_size": 8, "patch_size": 4, **sizes},
        projection_dim=8,
    )
    torch.manual_seed(0)
    model = transformers.CLIPModel(config).eval()
    processor = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    folder = tmp_path_factory.mktemp("clip")
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return folder, model, processor, tokenizer


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    labels = {0: "tabby, tabby cat", 1: "crane, bird", 2: "crane, machine"}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label=labels, initializer_range=0.5, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(folder / "whole")
    model.vit.save_pretrained(folder / "backbone")
    for each in ("whole", "backbone"):
        processor = '{"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}'
        (folder / each / "preprocessor_config.json").write_text(processor)
    return folder, model
