"""The checkout's own files, as tests read them: the docs' examples and the shipped configs."""

import re
from pathlib import Path

import yaml

from rlserve.config import read_yaml

ROOT = Path(__file__).parents[1]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def serve_configs():
    *_, service = yaml.safe_load_all((ROOT / "configs/kuberay/rayservice.yaml").read_text())
    files = {path.name: read_yaml(path) for path in (ROOT / "configs/serve").glob("*.yaml")}
    return files | {"rayservice.yaml": yaml.safe_load(service["spec"]["serveConfigV2"])}


def stated(path):
    """The sizes in a config's sentence about weights, and the bytes of the GPU that it names."""
    comments = " ".join(line.removeprefix("# ") for line in path.read_text().splitlines() if line.startswith("#"))
    [(sizes, gpu)] = re.findall(r"[Ww]eights take (.+?) of an? (\d+) GB GPU", comments)
    return [float(size) for size in re.findall(r"([\d.]+) GiB", sizes)], int(gpu) * 1e9
