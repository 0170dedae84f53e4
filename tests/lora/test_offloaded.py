"""A model under each kind of offload gives its real weights, or an error that names offload."""

import accelerate
import pytest
import torch

from rlserve.errors import AdapterError
from rlserve.lora.formats import read_adapter
from rlserve.weights.sources import named_tensors
from tests import toys
from tests.lora.reading import denoiser, predict, table

CPU = torch.device("cpu")


def groups(kind, to_disk):
    def offload(model, folder):
        path = str(folder) if to_disk else None
        model.enable_group_offload(CPU, offload_type=kind, num_blocks_per_group=1, offload_to_disk_path=path)

    return offload


def by_device_map(model, folder):
    places = {name: "disk" if name == "transformer_blocks" else "cpu" for name, _ in model.named_children()}
    accelerate.dispatch_model(model, places, main_device=CPU, offload_dir=folder)


# A pipeline's enable_model_cpu_offload and enable_sequential_cpu_offload call the first of each.
IN_THE_MODEL = {
    "model": lambda model, _: accelerate.cpu_offload_with_hook(model, CPU),
    "blocks": groups("block_level", False),
    "leaves": groups("leaf_level", False),
}
ELSEWHERE = {
    "sequential": lambda model, _: accelerate.cpu_offload(model, CPU),
    "accelerate to disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "device_map": by_device_map,
    "blocks to disk": groups("block_level", True),
    "leaves to disk": groups("leaf_level", True),
}


def full_weights(model):
    return {name: tensor.clone() for name, tensor in named_tensors(model, table().tensors, 60)}


def adapter(model):
    found = read_adapter(model, table=table())
    return {"branches": found.branches.buffer, **dict(found.whole_tensors())}


@pytest.mark.slow
@pytest.mark.parametrize("read", [adapter, full_weights])
@pytest.mark.parametrize("kind", IN_THE_MODEL | ELSEWHERE)
def test_weights_are_read_only_where_the_offload_leaves_them(kind, read, tmp_path):
    model = denoiser()
    if read is adapter:
        toys.add_lora(model, modules_to_save=["proj_out"])
    expected = read(model)
    (IN_THE_MODEL | ELSEWHERE)[kind](model, tmp_path)
    predict("sd3", model)
    if kind in IN_THE_MODEL:
        torch.testing.assert_close(read(model), expected, atol=0, rtol=0)
    else:
        with pytest.raises(AdapterError, match="offloaded"):
            read(model)


def test_an_adapter_over_an_offloaded_base_is_read_unless_the_base_is_trained(tmp_path):
    model = denoiser()
    ELSEWHERE["blocks to disk"](model, tmp_path)
    toys.add_lora(model)
    assert read_adapter(model).digest == read_adapter(toys.add_lora(denoiser())).digest
    model.proj_out.bias.requires_grad_()
    with pytest.raises(AdapterError, match=r"proj_out\.bias.*offloaded to disk"):
        read_adapter(model)


def test_a_state_dict_without_values_names_offload():
    state = {"q.lora_A.weight": torch.ones(2, 4), "q.lora_B.weight": torch.ones(4, 2, device="meta")}
    with pytest.raises(AdapterError, match="offloaded"):
        read_adapter(state, config={"lora_alpha": 2})
