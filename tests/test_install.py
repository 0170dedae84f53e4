"""rlserve installed outside the checkout, from a wheel and from a git URL, on this environment's libraries."""

import json
import os
import site
import subprocess
import sys
import venv

import psutil
import pytest
import yaml

from tests import toys
from tests.checkout import ROOT
from tests.service import eventually, free_port

pytestmark = [pytest.mark.slow, pytest.mark.own_ray]


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(folder, source):
    """The `rlserve` command of a new environment. A .pth file lends it the libraries, and not the editable checkout."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", source)
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    assert str(packages) in run(folder / "bin/python", "-c", "import rlserve; print(rlserve.__file__)", cwd=folder)
    assert (packages / "rlserve/py.typed").exists()
    assert (packages / "rlserve/serving/page/static/index.html").exists()
    return folder / "bin/rlserve", packages


def test_a_wheel_serves_and_a_git_install_trains_on_it(tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
    from_wheel, one = installed(tmp_path / "wheel", next(tmp_path.glob("*.whl")))
    from_git, other = installed(tmp_path / "git", f"git+file://{ROOT}")
    assert (
        len(
            {
                tuple(sorted(str(each.relative_to(root)) for each in root.glob("rlserve/**/*.py")))
                for root in (one, other)
            }
        )
        == 1
    )

    model, port = toys.save("unet", tmp_path / "model"), free_port()
    demo = yaml.safe_load((ROOT / "configs/train/demo.yaml").read_text())
    del demo["service"]
    job = demo | {"model": str(model), "steps": 2, "connect": f"http://127.0.0.1:{port}"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    outside = {"cwd": tmp_path, "env": {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}}
    with (log := tmp_path / "log").open("w") as output:
        command = [from_wheel, "serve", model, "--port", str(port), "--no-dashboard"]
        server = psutil.Popen(command, stdout=output, stderr=output, **outside)
    try:
        eventually(lambda: "serving" in log.read_text() or server.poll() is not None, 400)
        assert server.poll() is None, log.read_text()
        family = server.children(recursive=True)
        run(from_git, "train", "job.yaml", **outside)
    finally:
        server.terminate()
    assert server.wait(60) == 0
    assert [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    metrics = [json.loads(line) for line in (tmp_path / "runs/job/metrics.jsonl").read_text().splitlines()]
    assert [(each["version"], each["log_prob_gap"] <= 1e-5) for each in metrics] == [(1, True), (2, True)]
