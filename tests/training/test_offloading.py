"""Offloading and selective recomputation change no bit, and leave less on the device."""

import dataclasses
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.model.tensors import count_parameters
from anyshard.model.transformer import Transformer
from anyshard.run.execution import Hardware
from anyshard.run.limits import check_fits
from benchmarks.meta_step import meta_batch, meta_engine, step, training, triton_launches
from tests.support.kernels import LLAMA
from tests.support.runs import AWKWARD, GPT2, assert_identical, run_all

SAVINGS = [{"optimizer_cpu_offload": True}, {"activation_cpu_offload": True}, {"recompute_granularity": "selective"}]


@pytest.mark.parametrize(
    "model", [AWKWARD, GPT2 | {"bf16": True, "optimizer": "lamb", "hidden_dropout": 0.1}, AWKWARD | {"lora_rank": 2}]
)
def test_no_saving_changes_a_bit_even_across_a_resume(model, tmp_path, monkeypatch):
    monkeypatch.setattr("anyshard.state.optimizer_state.OFFLOAD_PIECE", 1 << 12)
    flags, together = model | {"train_iters": 2, "micro_batch_size": 3}, {k: v for s in SAVINGS for k, v in s.items()}
    halves = flags | together | {"save": tmp_path, "exit_interval": 1, "async_save": True}
    plain, _, *others = run_all(1, [flags, halves, halves, *(flags | saving for saving in SAVINGS)])
    for got in others:
        assert_identical(got.tensors(), plain.tensors())


def test_the_host_must_have_room_for_the_offloaded_state_and_for_a_background_saves_copy(tmp_path):
    def check(bytes_per_parameter, **flags):
        config = TrainConfig.from_dict({"bf16": True, "optimizer_cpu_offload": True, "save": tmp_path} | flags)
        hardware = Hardware(1, "cuda", host_memory_per_rank=bytes_per_parameter * count_parameters(LLAMA))
        check_fits(config, Transformer.of(config, LLAMA, 16), 1, hardware, trains=True)

    with pytest.raises(InputError, match="offload less"):
        check(11)
    check(13)
    with pytest.raises(InputError, match="drop --async-save"):
        check(23, async_save=True)
    check(25, async_save=True)
    check(17, async_save=True, no_save_optim=True)


class DeviceMemory(TorchDispatchMode):
    """Follows the bytes of `meta` tensors. Their copies to and from the host have no values to move."""

    def __init__(self):
        super().__init__()
        self.storages, self.stand_ins, self.peak = weakref.WeakSet(), weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.empty.memory_format and result.dtype == torch.uint8:
            # What keeps the shape of a tensor that has left is a meta tensor on any device.
            self.stand_ins.add(result.untyped_storage())
        self.storages |= {x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_meta}
        self.peak = max(self.peak, self.held)
        return result

    @property
    def held(self):
        return sum(storage.nbytes() for storage in self.storages if storage not in self.stand_ins)


def activations_per_layer(**flags):
    peaks = []
    for layers in (4, 6):
        architecture = dataclasses.replace(LLAMA, num_layers=layers, ffn_hidden_size=168)
        with triton_launches(lambda *_: None), DeviceMemory() as memory:
            engine = meta_engine(training(architecture, torch.bfloat16, 8192), ParallelConfig(**flags))
            step(engine, [meta_batch(1, [8000, 192])])
        peaks.append(memory.peak - memory.held)
    return (peaks[1] - peaks[0]) / 2


def test_a_further_layer_costs_less_device_memory():
    plain, hidden = activations_per_layer(), 8192 * LLAMA.hidden_size * 2
    # The outputs of two norms and of the activation function.
    saved = 2 * hidden + 8192 * 168 * 2
    assert plain - activations_per_layer(recompute_granularity="selective") == pytest.approx(saved, rel=0.02)
    assert activations_per_layer(activation_cpu_offload=True) < 0.02 * plain
