"""CLIP score and PickScore, on transformers' own CLIP at toy size, and on the real SigLIP."""

import shutil
import socket

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image, ImageDraw

from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.rewards import load_reward
from tests.hub import REPO
from tests.rewards.networks import IMAGES, PROMPTS


@pytest.fixture
def hub(hub, monkeypatch):
    """Fails the test if any other host is looked up."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        return look_up(host, *arguments, **options) if host == "127.0.0.1" else pytest.fail(f"it looked up {host}")

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps the address that it was first made with
    return hub


@pytest.fixture
def copy(toy, tmp_path):
    return shutil.copytree(toy[0], tmp_path / "copy")


@pytest.mark.parametrize(("kind", "divisor"), [("clip", 30), ("pickscore", 26)])
def test_the_score_is_clips_logit_for_each_pair_alone(toy, kind, divisor):
    folder, model, processor, tokenizer = toy
    expected = []
    for image, prompt in zip(IMAGES, PROMPTS, strict=True):
        text = tokenizer(prompt, truncation=True, max_length=77, return_tensors="pt")
        expected.append(model(**text, **processor(image, return_tensors="pt")).logits_per_image.item() / divisor)
    assert len({round(value, 4) for value in expected}) == 4
    torch.testing.assert_close(load_reward(f"{kind}:{folder}")(IMAGES, PROMPTS), torch.tensor(expected))


def test_a_perfect_match_scores_the_logit_scale_over_the_divisor(copy):
    model = transformers.CLIPModel.from_pretrained(copy).requires_grad_(False)
    for norm in (model.text_model.final_layer_norm, model.vision_model.post_layernorm):
        norm.weight.zero_()
        norm.bias.fill_(1)
    model.text_projection.weight.copy_(model.visual_projection.weight)
    model.logit_scale.fill_(torch.tensor(100.0).log())
    model.save_pretrained(copy / "matched")
    shutil.move(copy / "matched/model.safetensors", copy / "model.safetensors")
    assert load_reward(f"clip:{copy}")(IMAGES, PROMPTS).tolist() == pytest.approx([100 / 30] * 4, rel=1e-5)
    assert load_reward(f"pickscore:{copy}")(IMAGES, PROMPTS).tolist() == pytest.approx([100 / 26] * 4, rel=1e-5)


def test_a_folder_with_a_plain_name_is_a_model_and_its_network_moves(copy, monkeypatch):
    monkeypatch.chdir(copy.parent)
    assert load_reward("clip:copy").to("meta")._scorer.network.device.type == "meta"


def test_token_ids_are_refused(toy):
    with pytest.raises(InvalidRequestError, match="as text, not as token ids"):
        load_reward(f"clip:{toy[0]}")(IMAGES[:1], [(1, 2)])


def test_pickled_weights_are_refused(toy, copy):
    (copy / "model.safetensors").unlink()
    torch.save(toy[1].state_dict(), copy / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="safetensors"):
        load_reward(f"clip:{copy}")


@pytest.mark.parametrize("spec", [f"clip:{REPO}", f"pickscore:{REPO}", f"classifier:{REPO}:0"])
def test_no_public_service_is_asked_to_convert_a_hub_models_pickled_weights(toy, copy, hub, monkeypatch, spec):
    conversions = []
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "0")
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda model, **_: conversions.append(model))
    (copy / "model.safetensors").unlink()
    torch.save(toy[1].state_dict(), copy / "pytorch_model.bin")
    hub.push(copy)
    with pytest.raises(ConfigError) as caught:
        load_reward(spec)
    assert not conversions and "pytorch_model.bin" not in hub.downloads
    assert "has no safetensors weights" in str(caught.value)


def test_a_hub_model_scores_as_its_folder_does(toy, hub):
    hub.push(toy[0])
    assert torch.equal(load_reward(f"clip:{REPO}")(IMAGES, PROMPTS), load_reward(f"clip:{toy[0]}")(IMAGES, PROMPTS))


def test_scales_that_would_go_unused_are_refused(copy):
    weights = {key: each.clone() for key, each in safetensors.torch.load_file(copy / "model.safetensors").items()}
    safetensors.torch.save_file(weights | {"visual_projection.weight_scale": torch.ones(1)}, copy / "model.safetensors")
    with pytest.raises(ConfigError, match=r"would ignore.*visual_projection\.weight_scale"):
        load_reward(f"clip:{copy}")


def test_a_model_with_missing_weights_is_refused(toy, copy):
    weights = {name: tensor for name, tensor in toy[1].state_dict().items() if "visual_projection" not in name}
    toy[1].save_pretrained(copy, state_dict=weights)
    with pytest.raises(ConfigError, match=r"lacks.*visual_projection"):
        load_reward(f"clip:{copy}")


def test_a_model_without_its_tokenizer_is_refused(copy):
    for file in copy.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match="tokenizer"):
        load_reward(f"clip:{copy}")


@pytest.mark.parametrize("kind", ["clip", "pickscore"])
def test_another_kind_of_model_is_refused_by_name(classifier, kind):
    with pytest.raises(ConfigError, match="has the model_type vit, and this reward takes clip or siglip"):
        load_reward(f"{kind}:{classifier[0]}/whole")


@pytest.mark.slow
def test_the_real_siglip_scores_as_in_transformers_own_pipeline():
    model = "google/siglip-base-patch16-224"
    pictures = [Image.new("RGB", (96, 64), "white") for _ in range(2)]
    ImageDraw.Draw(pictures[0]).ellipse((24, 8, 72, 56), "red")
    ImageDraw.Draw(pictures[1]).rectangle((24, 8, 72, 56), "blue")
    prompts = ["A red circle.", "a blue square on a white background"]
    reward = load_reward(f"clip:{model}")
    scores = reward(torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2), prompts)

    loaded = reward._scorer
    # The ids that SigLIP's SentencePiece tokenizer gives in transformers' own tests.
    assert loaded.tokenizer("San Francisco")["input_ids"] == [262, 264, 452, 20563, 15949, 1]
    parts = {"model": loaded.network, "tokenizer": loaded.tokenizer, "image_processor": loaded.processor}
    classify = transformers.pipeline("zero-shot-image-classification", **parts, device="cpu")
    for picture, prompt, score in zip(pictures, prompts, scores, strict=True):
        best, _ = classify(picture, candidate_labels=prompts, hypothesis_template="{}")
        assert best["label"] == prompt
        assert float(score) == pytest.approx(float(torch.tensor(best["score"]).logit()) / 30, abs=1e-5)
