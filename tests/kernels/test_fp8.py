"""FP8: the cast against PyTorch's own, the products against their rounding, and emulated runs against 16-bit ones."""

import statistics
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.cli.main import main
from anyshard.kernels import fp8
from anyshard.kernels.choice import card_capability
from anyshard.kernels.cuda.products import fp8_multiply
from tests.support.kernels import assert_close, normal
from tests.support.runs import AWKWARD, GPT2, as_argv, assert_identical, assert_same_steps, run, run_all
from tests.support.tokenizers import write_tokenizer

SHORT = AWKWARD | {"num_layers": 3, "train_iters": 2}


@pytest.mark.parametrize("format", [fp8.E4M3, fp8.E5M2])
@pytest.mark.parametrize("storage", [None, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("rows", "width", "dtype"), [(150, 131, torch.bfloat16), (1, 1, torch.float32), (17, 48, torch.float16)]
)
def test_tritons_cast_has_the_bits_of_the_twin(device, format, storage, rows, width, dtype):
    from anyshard.kernels.triton.fp8 import cast

    if storage is None and device.type == "cuda" and card_capability(device) < (8, 9):
        pytest.skip("this card has no FP8")
    # Magnitudes over many octaves reach the formats' subnormal values.
    x = (normal(rows, width) * 2 ** (4 * normal(rows, width, seed=1)).clamp(max=8)).to(device, dtype)
    for ours, twin in zip(cast(x, format, storage or format, True), fp8.cast(x, format, storage or format, True)):
        assert ours.values.dtype == twin.values.dtype and ours.rows == twin.rows and ours.scale == twin.scale
        assert torch.equal(ours.values.float(), twin.values.float())
        assert ours.values.float().abs().max() == torch.finfo(format).max


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
@pytest.mark.parametrize("kernel", ["twin", "triton"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_zeros_stay_zeros_and_an_overflow_shows(device, value, kernel):
    from anyshard.kernels.triton.fp8 import cast

    x = torch.zeros(3, 5, device=device)
    x[1, 2] = value
    narrow, _ = (fp8.cast if kernel == "twin" else cast)(x, fp8.E4M3, torch.float32, False)
    product = fp8.emulated_multiply(narrow, narrow, None, torch.float32, False)
    assert not product.any() if value == 0 else not product.isfinite().all()


@pytest.mark.parametrize(("m", "n", "k"), [(33, 48, 32), (5, 19, 21)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_cards_product_is_the_emulated_one(device, m, n, k, dtype):
    """PyTorch has the same operator for a CPU."""
    if device.type == "cuda" and card_capability(device) < (8, 9):
        pytest.skip("this card has no FP8")
    x, weight, bias = (normal(*shape).to(device, dtype) for shape in ((m, k), (n, k), (n,)))
    narrow, wide = ([fp8.cast(y, fp8.E4M3, kind, False)[0] for y in (x, weight)] for kind in (fp8.E4M3, torch.float32))
    emulated = fp8.emulated_multiply(*wide, bias, torch.float32, False)
    assert_close(product := fp8_multiply(*narrow, bias, dtype, True), emulated, 1e-2)
    assert product._base is None and emulated._base is None
    exact = x.float() @ weight.float().T + bias
    assert 0.01 < (emulated - exact).norm() / exact.norm() < 0.06


def gradient_errors(flags, expected):
    got = {name: torch.from_numpy(values) for name, _, values in run(flags).gradients}
    return {name: float((got[name] - wanted).norm() / wanted.norm()) for name, wanted in expected.items()}


@pytest.mark.parametrize("model", [AWKWARD, GPT2], ids=["llama", "gpt2"])
def test_gradients_carry_the_rounding_of_their_format_and_no_more(model):
    flags = model | {"num_layers": 1, "train_iters": 1, "clip_grad": 0, "init_method_std": 0.05}
    exact = {name: torch.from_numpy(values) for name, _, values in run(flags).gradients if "key.bias" not in name}
    hybrid, finer = (gradient_errors(flags | {"fp8_format": name}, exact) for name in ("hybrid", "e4m3"))
    wide = gradient_errors(flags | {"fp8": True, "no_fp8_wgrad": True}, exact)
    assert 0.02 < max(hybrid.values()) < 0.2
    assert wide["layers.0.down.weight"] < hybrid["layers.0.down.weight"]
    assert finer["layers.0.down.weight"] < hybrid["layers.0.down.weight"]


# Every token takes every expert, so that no rounding can change a choice.
MIXTURE = SHORT | {"num_layers": 1, "num_experts": 3, "moe_router_topk": 3, "disable_bias_linear": False}
MIXTURE |= {"init_method_std": 0.05, "global_batch_size": 3}


def test_experts_round_too(monkeypatch):
    flags = MIXTURE | {"train_iters": 1, "clip_grad": 0}
    exact = {name: torch.from_numpy(values) for name, _, values in run(flags).gradients if "experts" in name}
    # Only the experts' first matrices are this high.
    monkeypatch.setattr(
        fp8.Fp8, "covers", lambda self, layer, layers, shape: shape[0] == 2 * AWKWARD["ffn_hidden_size"]
    )
    hybrid, finer = (gradient_errors(flags | {"fp8_format": name}, exact) for name in ("hybrid", "e4m3"))
    wide = gradient_errors(flags | {"fp8": True, "no_fp8_wgrad": True}, exact)
    name = "layers.0.experts.gate_up.weight"
    assert 0.01 < wide[name] < finer[name] < hybrid[name] and max(hybrid.values()) < 0.2


@pytest.mark.slow
def test_a_mixture_agrees_to_the_rounding_and_expert_parallelism_moves_no_scale():
    flags = MIXTURE | {"fp8": True, "micro_batch_size": 3}
    whole = run(flags).steps
    assert_same_steps(run(flags | {"ep": 3, "zero_stage": 3, "recompute_activations": True}, 3).steps, whole, rel=3e-2)
    for other in ({"tp": 2}, {"kernels": "triton"}, {"recompute_granularity": "full"}):
        assert_same_steps(run(flags | other).steps, whole, rel=3e-2)
    assert_same_steps(run(flags | {"lora_rank": 2}).steps, run(flags | {"lora_rank": 2, "fp8": False}).steps, rel=0.1)
    exact = flags | {"bitwise": True, "micro_batch_size": 1, "bf16": True}
    alone, spread = run_all(2, [exact, exact | {"ep": 2}])
    assert_identical(spread.tensors(), alone.tensors())


def test_first_and_last_layers_can_be_left_out():
    def losses(**flags):
        return run(SHORT | flags).column("loss")

    kept = {"fp8": True, "first_last_layers_bf16": True}
    assert losses(**kept, num_layers_at_end_in_bf16=2) == losses()
    assert len({losses()[0], losses(**kept)[0], losses(fp8=True)[0]}) == 3


@pytest.mark.slow
def test_layouts_and_kernels_agree_to_the_rounding():
    flags = SHORT | {"fp8": True, "micro_batch_size": 7, "init_method_std": 0.05}
    whole = run(flags).steps
    # The same tensors are cast here, so they get the same scales.
    pipeline = {"pp": 2, "pipeline_schedule": "zero-bubble", "recompute_granularity": "full"}
    assert_same_steps(run(flags | pipeline).steps, whole, rel=1e-3)
    for other in ({"tp": 2, "sequence_parallel": True}, {"kernels": "triton"}, {"kernels": "reference"}):
        assert_same_steps(run(flags | other).steps, whole, rel=3e-2)
    assert_same_steps(run(flags | {"lora_rank": 2}).steps, run(flags | {"lora_rank": 2, "fp8": False}).steps, rel=0.1)


def test_a_resumed_run_is_the_same_run(tmp_path):
    """So the weights' FP8 copies never outlive an update, and there is no state to save."""
    flags = SHORT | {"fp8": True, "bf16": True, "train_iters": 4, "use_distributed_optimizer": True}
    halves = flags | {"save": tmp_path, "exit_interval": 2}
    whole, _, resumed = run_all(2, [flags, halves, halves])
    assert_identical(resumed.tensors(), whole.tensors())


def test_an_emulated_run_follows_the_bf16_curve(tmp_path):
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    (tmp_path / "text.txt").write_text(text * 4)
    flags = AWKWARD | {
        "mock_data": False,
        "data_path": tmp_path / "text.txt",
        "tokenizer_type": None,
        "vocab_size": None,
    }
    flags |= {"tokenizer_model": write_tokenizer(tmp_path), "num_layers": 2, "hidden_size": 48, "ffn_hidden_size": 128}
    flags |= {"seq_length": 32, "global_batch_size": 8, "train_iters": 200, "init_method_std": 0.02, "bf16": True}
    flags |= {"attention_dropout": 0, "hidden_dropout": 0, "lr_warmup_iters": 10}
    # At three times this rate, the curves of float32 and bf16 themselves part by up to 4%.
    flags["lr"] = 1e-3
    narrow, wide = (run(flags | {"fp8": choice}).column("loss") for choice in (True, False))
    assert statistics.mean(wide[-20:]) < 0.6 * wide[0] and narrow != wide
    assert narrow == pytest.approx(wide, rel=0.02)


def test_megatrons_flags_are_understood_and_emulation_is_announced(capsys):
    line = "--fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 1024 --fp8-amax-compute-algo max "
    line += "--fp8-margin 0 --fp8-param-gather --first-last-layers-bf16 --num-layers-at-start-in-bf16 0"
    assert main(["train", *as_argv(SHORT | {"quiet": False}), *line.split()]) == 0
    said = capsys.readouterr().err
    assert "float32 with FP8" in said and "FP8 is emulated here" in said and "--fp8-param-gather" in said
    assert "--fp8-recipe has no effect: each tensor's FP8 scale comes from its present values" in said
    assert anyshard.TrainConfig.from_argv(["--fp8-e4m3"]).precision.fp8_format == "e4m3"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--no-fp8-wgrad", "has no meaning without --fp8"),
        ("--fp8 --num-layers-at-end-in-bf16 2", "needs --first-last-layers-bf16"),
        ("--fp8-format e5m2", "choose one of hybrid, e4m3"),
        ("--fp4-format e2m1", "--fp8 or --bf16 trains the same model"),
    ],
)
def test_fp8_flags_that_would_do_nothing_are_refused(line, message):
    with pytest.raises(anyshard.InputError, match=message):
        anyshard.TrainConfig.from_argv(line.split())
