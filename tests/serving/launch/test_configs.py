"""The shipped files, checked by the programs that read them wherever no container is needed."""

import re
import shutil
import subprocess

import pytest
import yaml
from ray._private.ray_constants import REQUIRE_SHM_SIZE_THRESHOLD
from ray.serve.schema import ServeDeploySchema

import rlserve
from rlserve.cli import main
from rlserve.config import ServeConfig, parse, read_yaml
from rlserve.errors import ConfigError
from rlserve.serving.app import build
from rlserve.serving.metrics import HISTOGRAMS, SERIES
from tests.checkout import ROOT, serve_configs


@pytest.mark.parametrize("file", sorted(serve_configs()))
def test_serve_configs_parse(file):
    [application] = ServeDeploySchema.model_validate(serve_configs()[file]).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    parse(ServeConfig, application.args)


@pytest.mark.parametrize(
    ("name", "instead"), [("api_key", "RLSERVE_API_KEY"), ("name", "application's name"), ("host", "http_options.host")]
)
def test_what_doesnt_belong_in_a_serve_config_is_refused(name, instead):
    with pytest.raises(ConfigError, match=instead):
        build({"model": "org/model", name: "value"})


def test_a_relative_path_in_a_config_file_may_start_beside_it(tmp_path, monkeypatch):
    launched = []

    def running(config):
        launched.append(config)
        raise ConfigError("launched")

    monkeypatch.setattr("rlserve.serving.launch.launcher.running", running)
    job, here = tmp_path / "job", tmp_path / "here"
    for folder in (job / "model", job / "state", here / "loras"):
        folder.mkdir(parents=True)
    (job / "mine.py").write_text("def score(images, prompts, metadata): ...")
    settings = {"model": "model", "state_dir": "state", "lora_dirs": ["loras"], "rewards": {"mine": "mine.py:score"}}
    (job / "serve.yaml").write_text(yaml.safe_dump(settings))
    monkeypatch.chdir(here)
    assert main(["serve", "--config", "../job/serve.yaml", "--reward", "red=color:red"]) == 1
    [config] = launched
    assert (job / "model").samefile(config.model) and (job / "state").samefile(config.state_dir)
    assert config.lora_dirs == (here / "loras",)
    assert (job / "mine.py").samefile(config.rewards["mine"].spec.removesuffix(":score"))

    (here / "state").mkdir()
    with pytest.raises(ConfigError, match=r"state could be .*job/state, beside the config, or .*here/state"):
        rlserve.launch(config=job / "serve.yaml")
    with pytest.raises(ConfigError, match="launched"):
        rlserve.launch(config=job / "serve.yaml", state_dir="state")
    assert (here / "state").samefile(launched[1].state_dir)


def test_compose_mounts_files_that_exist_and_publishes_on_loopback():
    for service in read_yaml(ROOT / "docker/compose.yaml")["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        sources = [volume.split(":")[0] for volume in service["volumes"] if volume.startswith(".")]
        assert all((ROOT / "docker" / source).is_file() for source in sources)


def test_the_image_installs_every_extra_that_serving_needs_under_the_constraints():
    """The other extras are for a trainer's environment, or for development."""
    table = (ROOT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    needed = set(re.findall(r"^(\w+) = ", table, re.MULTILINE)) - {
        "verl",
        "vllm",
        "tensorboard",
        "wandb",
        "test",
        "lint",
        "docs",
    }
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    [extras] = re.findall(r'--constraint /src/constraints.txt "/src\[(.+)\]"', dockerfile)
    assert set(extras.split(",")) == needed >= {"edit", "ocr", "video"}
    copied = {name for line in re.findall(r"^COPY (.+) \S+$", dockerfile, re.MULTILINE) for name in line.split()}
    assert {f"!{name}" for name in copied} <= set((ROOT / "docker/Dockerfile.dockerignore").read_text().split())


def test_every_shm_size_keeps_rays_object_store_in_memory():
    """Ray shrinks its store to fit /dev/shm, but never below this threshold."""
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("docker/*.yaml"), ROOT / "docker/Dockerfile"]
    sizes = [size for file in files for size in re.findall(r"shm[-_]size[:= ]+(\d+)g", file.read_text("utf-8"))]
    assert len(sizes) >= 3
    assert all(int(size) << 30 > REQUIRE_SHM_SIZE_THRESHOLD for size in sizes)


def test_the_rayservice_asks_for_a_token_for_the_ray_that_is_tested():
    *_, service = yaml.safe_load_all((ROOT / "configs/kuberay/rayservice.yaml").read_text())
    cluster = service["spec"]["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text()


def test_every_container_keeps_its_models_on_a_volume():
    cache = "/home/rlserve/.cache"
    assert re.search(rf"install -d -o rlserve .*{cache}", (ROOT / "docker/Dockerfile").read_text())
    assert f"-v rlserve-models:{cache}" in (ROOT / "docs/guides/deploy.md").read_text()
    assert f"models:{cache}" in read_yaml(ROOT / "docker/compose.yaml")["services"]["rlserve"]["volumes"]
    *claims, service = yaml.safe_load_all((ROOT / "configs/kuberay/rayservice.yaml").read_text())
    modes = {claim["metadata"]["name"]: claim["spec"]["accessModes"] for claim in claims}
    cluster = service["spec"]["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        [name] = [mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == cache]
        [volume] = [volume for volume in pod["volumes"] if volume["name"] == name]
        assert modes[volume["persistentVolumeClaim"]["claimName"]] == ["ReadWriteMany"]
        assert pod["securityContext"]["fsGroup"] == 1000


def test_the_manual_lists_every_series():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/monitoring.md").read_text(encoding="utf-8")))
    assert {series.name for series in (*SERIES, *HISTOGRAMS)} <= listed


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")
@pytest.mark.parametrize(
    "command",
    [
        "check config configs/monitoring/prometheus.yml",
        "check config --syntax-only docker/prometheus.yml",
        "test rules tests/serving/launch/alert_cases.yml",
    ],
)
def test_promtool_passes(command):
    done = subprocess.run(["promtool", *command.split()], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
