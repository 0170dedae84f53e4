"""A family from another package, found through the entry-point group by the trainer and by the service."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ray
import torch
from PIL import Image

from tests.release.reference import QUICK, STORED, Reference, difference

PLUGIN = Path(__file__).parent / "plugin"


def test_it_generates_rolls_out_and_scores(cluster, tmp_path):
    site = tmp_path / "site-packages"
    record = site / "outside_family-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: outside-family\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[rlserve.families]\nOutsidePipeline = outside_family:Outside\n")
    shutil.copy(PLUGIN / "outside_family.py", site)
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"_class_name": "OutsidePipeline"}))

    # In a process of its own, since this one may have read the entry points before the package was there.
    options, size = QUICK | {"steps": 4, "negative_prompt": "blurry"}, {"height": 16, "width": 24}
    arguments = [model, STORED / "adapters" / "style", json.dumps(options | size), tmp_path]
    path = os.pathsep.join([str(site), str(PLUGIN.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    subprocess.run(
        [sys.executable, shutil.copy(PLUGIN / "job.py", tmp_path), ray.get_runtime_context().gcs_address, *arguments],
        env=os.environ | {"PYTHONPATH": path},
        cwd=tmp_path,
        check=True,
    )

    reference = Reference("style")
    with Image.open(tmp_path / "image.png") as image:
        assert difference(image, reference.image("a red fox", 4, **options, **size)) <= 1
    rollout = torch.load(tmp_path / "rollout.pt")
    assert rollout["family"] == "OutsidePipeline"
    assert rollout["step_indices"].tolist() == [[0, 2]] * 2
    samples = zip(rollout["latents"], rollout["next_latents"], rollout["step_indices"], strict=True)
    expected = torch.stack([reference.log_probs("a red fox", *sample, **options) for sample in samples])
    assert (rollout["log_probs"] - expected).abs().max() <= 1e-5
    assert (rollout["scored"] - expected).abs().max() <= 1e-5
