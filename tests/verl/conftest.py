import contextlib
import importlib.util
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

if importlib.util.find_spec("verl") is None:
    collect_ignore = ["test_plugin.py", "test_sync.py", "test_workers.py", "test_omni.py"]


@pytest.fixture(scope="module")
def gpu_cluster():
    """A private cluster with two GPUs on Ray's books, where verl runs on the CPU."""
    from rlserve.serving.launch.cluster import private

    variables = {
        "VERL_USE_EXTERNAL_MODULES": "tests.verl.shims",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "disabled",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray books no more GPUs than this lists
        for name, value in variables.items():
            patch.setenv(name, value)
        importlib.import_module("tests.verl.shims")
        stack.enter_context(private(dashboard=False, num_cpus=16, num_gpus=2, object_store_memory=400 << 20))
        yield
