"""Which kernels a run gets, what it says about them, and what happens when one is broken."""

import dataclasses
import importlib
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.cli.main import main
from anyshard.comm.group import Group
from anyshard.config.parallel import ParallelConfig
from anyshard.kernels import choice, reference
from anyshard.kernels.checks import Checker, trial_masks
from anyshard.kernels.cuda.attention import newer_flash
from anyshard.kernels.demands import Demands
from anyshard.kernels.eager import attention as eager_attention
from benchmarks.meta_step import META, training
from tests.support.kernels import LATENT, LLAMA
from tests.support.runs import AWKWARD, as_argv, assert_same_steps, run

CPU = torch.device("cpu")
SMALL = AWKWARD | {"num_layers": 1, "train_iters": 2, "global_batch_size": 2}
NOISY = dataclasses.replace(LLAMA, attention_dropout=0.1, hidden_dropout=0.1, sliding_window=9, qk_norm=True)


def chosen_for(monkeypatch, card, demands, **flags):
    monkeypatch.setattr(choice, "card_capability", lambda device: card)
    return choice.choose_kernels(demands, META, ParallelConfig(**flags))


def test_a_gpu_gets_triton_by_default_and_attention_by_the_mask(monkeypatch):
    kernels = chosen_for(monkeypatch, (9, 0), training(NOISY, torch.bfloat16, 64, fp8=True))
    assert kernels.describe() == (
        "cuBLAS for products, FP8 products; Triton for norms, activations, rotation, loss, dropout, AdamW, FP8 casts; "
        "attention by cuDNN for whole rows and flash for packed rows, windows and Triton for dropout"
    )
    older = chosen_for(monkeypatch, (8, 0), training(LLAMA, torch.bfloat16, 64, fp8=True))
    assert older.names["fp8"] == "emulation" and [route.name for route in older.attention_routes] == [
        "flash",
        "PyTorch",
    ]
    plain = chosen_for(monkeypatch, (9, 0), training(LLAMA, torch.bfloat16, 64), kernels="reference")
    assert {*plain.names.values(), *plain.attention_names.values()} == {"reference"}


def wrong_in_the_backward_pass(function):
    def wrong(*inputs):
        outputs = function(*inputs)
        first = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
        first.register_hook(lambda gradient: gradient * 1.05)
        return outputs

    return wrong


class NoTemperature(reference.Softmax):
    def __init__(self, logits, labels, first_id, temperature, cap=None):
        super().__init__(logits, labels, first_id, 1.0, cap)


class AlwaysAdding(reference.Products):
    def add_weight_gradient(self, out, gradient, x, overwrite):
        super().add_weight_gradient(out, gradient, x, False)


BROKEN = {
    "products": AlwaysAdding(),
    "softmax": NoTemperature,
    "adamw": lambda *inputs: reference.adamw(*inputs[:-1], inputs[-1]._replace(skip=torch.zeros(()))),
    "dropout": lambda x, probability, keys, site, first: reference.dropout(x, probability, keys, site, 0),
    **{name: wrong_in_the_backward_pass(getattr(reference, name)) for name in ("add_norm", "split_heads", "activate")},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_check_passes_sound_kernels_and_finds_broken_ones(dtype):
    demands = Demands(NOISY, dtype, 64, prefixes=True, trees=True, adamw=True)
    checker, sound = Checker(demands, CPU), choice.choose_kernels(demands, CPU, ParallelConfig())
    assert set(BROKEN) == set(demands.operations)
    for operation, broken in BROKEN.items():
        assert checker.operation(operation, getattr(sound, operation)) is None, operation
        assert checker.operation(operation, broken).startswith("differs from plain PyTorch by"), operation
    masks = list(trial_masks(demands, CPU).values())
    assert checker.attention(eager_attention.attention, masks) is None
    assert checker.attention(lambda q, k, v, mask: reference.attention(q, k, v, mask._replace(window=None)), masks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_the_check_finds_attention_that_drops_a_scale_a_cap_or_sinks(dtype):
    from anyshard.kernels.triton.attention import triton_route

    demands = Demands(dataclasses.replace(LATENT, score_scale=3.0, score_cap=50.0, sinks="learned"), dtype, 64)
    checker, masks = Checker(demands, CPU), [trial_masks(demands, CPU)["whole rows"]]
    assert checker.attention(triton_route(9).attend, masks) is None
    for change in ({"scale": None}, {"cap": None}, {"sinks": None}):

        def dropping(query, key, value, mask, change=change):
            return reference.attention(query, key, value, mask._replace(**change)) + 0 * mask.sinks.sum()

        assert checker.attention(dropping, masks).startswith("differs from plain PyTorch by"), change
    assert "rotate_last" in demands.operations and checker.operation("rotate_last", reference.rotate_last) is None
    assert checker.operation("rotate_last", lambda x, rotation, _: reference.rotate_last(x, rotation, False))


def train_with_faults_on_rank_1(flags):
    """Each process runs one of these, so the patches need no undoing."""
    from anyshard.kernels.triton import attention, softmax

    def no_compiler(*inputs):
        raise RuntimeError("at 3:4 of the kernel\nFailed to find C compiler.")

    if dist.get_rank() == 1:
        softmax.Softmax, attention._launch = NoTemperature, no_compiler
    with anyshard.Trainer(flags) as trainer:
        return (
            [trainer.step(), trainer.step()],
            trainer._run.plan.kernels.describe(),
            trainer._run.plan.kernels.warnings,
        )


def test_a_kernel_that_fails_on_one_rank_is_replaced_on_all(capfd):
    first, second = anyshard.spawn(train_with_faults_on_rank_1, 2, SMALL | {"kernels": "triton", "tp": 2})
    steps, description, warnings = first
    assert_same_steps(steps, run(SMALL).steps)
    assert (description, warnings) == second[1:]
    assert description.startswith("PyTorch for products, loss; Triton for norms") and "by PyTorch for" in description
    assert warnings[0].startswith("the Triton kernel for loss on rank 1 differs from plain PyTorch by")
    assert warnings[1] == (
        "the Triton kernel for attention on rank 1 fails with RuntimeError: Failed to find C compiler; "
        "a slower kernel takes its place."
    )


@pytest.mark.slow
def test_the_user_sees_the_kernels_and_any_warning(capsys, monkeypatch):
    monkeypatch.setattr("anyshard.kernels.triton.softmax.Softmax", NoTemperature)
    argv = as_argv(SMALL | {"kernels": "triton", "quiet": False, "compile": True, "train_iters": 1})
    assert main(["train", *argv]) == 0
    said = capsys.readouterr().err
    assert "kernels PyTorch for products, loss; Triton for norms" in said
    assert "warning: the Triton kernel for loss differs" in said and "--compile has nothing left to fuse" in said
    assert main(["doctor", *argv]) == 0
    found = "".join(capsys.readouterr())
    assert "Triton for norms" in found and "the Triton kernel for loss differs" in found


def test_triton_on_a_cpu_without_the_interpreter_is_refused_with_the_fix():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "anyshard", "train", *as_argv(SMALL), "--kernels", "triton"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "TRITON_INTERPRET=1" in result.stderr and "Traceback" not in result.stderr


def test_without_triton_a_gpu_warns_and_the_flag_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "anyshard.kernels.triton", None)
    kernels = choice.choose_kernels(training(LLAMA, torch.bfloat16, 64), META, ParallelConfig(), Group())
    assert "Triton" not in kernels.names.values() and kernels.warnings[0].startswith("Triton cannot be loaded (Mod")
    with pytest.raises(anyshard.InputError, match="pip install triton"):
        anyshard.Trainer(SMALL | {"kernels": "triton"})


def test_a_broken_flash_attention_install_is_found_without_importing_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("raise ImportError('undefined symbol')")
    assert newer_flash(10) is None and newer_flash(8) is None
    (tmp_path / "flash_attn/cute.py").touch()
    importlib.invalidate_caches()
    assert newer_flash(10) == "FA4"
    monkeypatch.setattr(choice, "card_capability", lambda device: (10, 0))
    kernels = choice.choose_kernels(training(LLAMA, torch.bfloat16, 64), META, ParallelConfig(), Group())
    assert kernels.attention_names["packed rows"] == "flash"
    assert kernels.warnings == (
        "the FA4 kernel for attention cannot be loaded: undefined symbol; a slower kernel takes its place.",
    )
