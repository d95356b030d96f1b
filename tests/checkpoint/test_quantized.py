"""Quantized releases, against the expansions of transformers and ones written element by element."""

import itertools
import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from anyshard.checkpoint.huggingface import quantized
from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.checkpoint.huggingface.tensors import tensors_in
from anyshard.checkpoint.huggingface.write import write_huggingface
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from tests.checkpoint.test_expert_files import random_box
from tests.checkpoint.test_huggingface import assert_identical, edit_config, edit_tensors, load_strictly
from tests.checkpoint.test_lora import FLAGS, load_peft, logits
from tests.support.models import save_tiny_model
from tests.support.runs import assert_same_steps, run

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}


def compressed(kind, **weights):
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"group_0": {"weights": weights}}}


def int4(**changes):
    return compressed("pack-quantized", **{"type": "int", "num_bits": 4, "group_size": 16, "symmetric": True} | changes)


def by_element(codes, scales, block):
    products = torch.empty(codes.shape)
    for *matrix, row, column in itertools.product(*map(range, codes.shape)):
        products[(*matrix, row, column)] = (
            codes[(*matrix, row, column)] * scales[(*matrix, row // block[0], column // block[1])]
        )
    return products


def to_fp8(name, shape, block=(8, 16)):
    """Return random stored tensors for a weight, and what they stand for."""
    codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
    scales = torch.rand(*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])) / 200
    whole = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]
    return {name: codes, name + "_scale_inv": scales}, codes.float() * whole


def to_mxfp4(name, shape):
    experts, inputs, outputs = shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
    return {name + "_blocks": blocks, name + "_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()


def to_int4(name, shape, group=16):
    codes, scales = torch.randint(-8, 8, shape), (torch.rand(shape[0], -(-shape[1] // group)) / 10).bfloat16()
    words = [
        [
            sum((code + 8) << 4 * place for place, code in enumerate(row[start : start + 8]))
            for start in range(0, len(row), 8)
        ]
        for row in codes.tolist()
    ]
    stored = {
        name + "_packed": torch.tensor(words).int(),
        name + "_scale": scales,
        name + "_shape": torch.tensor(shape),
    }
    return stored, codes * scales.float().repeat_interleave(group, 1)[:, : shape[1]]


def cases():
    """Yield a quantization_config, stored tensors, and the `x.weight` that they stand for."""
    name, theirs = "x.weight", Fp8Dequantize(None)._dequantize_one
    for shape in ((21, 37), (2, 9, 17)):
        stored, _ = to_fp8(name, shape)
        yield FP8, stored, by_element(stored[name].float(), stored[name + "_scale_inv"], (8, 16))
    codes, exponents = to_fp8(name, (24, 32))[0][name], torch.randint(115, 125, (3, 2), dtype=torch.uint8)
    for scales in (torch.rand(3, 2), exponents, exponents.view(torch.float8_e8m0fnu)):
        yield FP8, {name: codes, name + "_scale_inv": scales}, theirs(codes, scales, torch.float32)
    for_tensor = {name: codes, name + "_scale": torch.tensor(0.3), "x.input_scale": torch.tensor(2.0)}
    yield {"quant_method": "fp8", "activation_scheme": "static"}, for_tensor, codes.float() * 0.3
    by_row = {name: codes, name + "_scale": torch.rand(24, 1).bfloat16()}
    yield compressed("float-quantized", type="float", num_bits=8), by_row, codes.float() * by_row[name + "_scale"]
    yield {"quant_method": "mxfp4"}, *to_mxfp4(name, (3, 96, 10))
    yield int4(), *to_int4(name, (7, 48))
    yield int4(group_size=12), *to_int4(name, (7, 36), 12)
    yield int4(group_size=None), *to_int4(name, (7, 43), 43)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_box_expands_to_the_same_values_in_the_models_precision(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(quantized, "_VALUES_AT_ONCE", 100)
    torch.manual_seed(0)
    draw = random.Random(0)
    for config, stored, expected in cases():
        save_file(stored, tmp_path / "model.safetensors")
        scheme = quantized.scheme_of({"quantization_config": config, "torch_dtype": str(dtype).removeprefix("torch.")})
        plain = quantized.expanded(dict(tensors_in(tmp_path / "model.safetensors")), scheme)
        assert {name: (t.shape, t.dtype) for name, t in plain.items()} == {"x.weight": (expected.shape, dtype)}
        whole = Box.whole(expected.shape)
        for box in (whole, *(random_box(draw, expected.shape) for _ in range(12))):
            plain["x.weight"].copy_to(box, out := torch.empty(box.size))
            assert torch.equal(out, expected.to(dtype).float()[box.within(whole)]), (config, box)


RELEASES = {
    "fp8": ("deepseek-v3", {}, FP8, to_fp8, "_proj"),
    "mxfp4": ("gpt-oss", {"hidden_size": 64, "intermediate_size": 32}, {"quant_method": "mxfp4"}, to_mxfp4, "experts"),
    "int4": ("deepseek-v3", {"moe_intermediate_size": 16}, int4(), to_int4, ".experts."),
}


def save_release(kind, folder):
    """Write a quantized model, and return the tensors that it stands for."""
    family, sizes, config, quantize, chosen = RELEASES[kind]
    save_tiny_model(family, folder, **sizes)
    torch.manual_seed(0)
    plain, stored = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}, {}
    for name, tensor in plain.items():
        if chosen in name and not name.endswith("bias"):
            parts, plain[name] = quantize(name, tuple(tensor.shape))
            stored |= parts
        else:
            stored[name] = tensor
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)
    return plain


@pytest.mark.parametrize("kind", RELEASES)
def test_a_release_exports_as_a_plain_model(tmp_path, kind):
    plain = save_release(kind, tmp_path / "in")
    write_huggingface(open_huggingface(str(tmp_path / "in")), tmp_path / "out")
    assert_identical(load_file(tmp_path / "out" / "model.safetensors"), plain)
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())


@pytest.mark.parametrize("kind", ["mxfp4", pytest.param("fp8", marks=pytest.mark.slow)])
def test_adapters_on_a_quantized_base_resume_and_export(tmp_path, kind):
    save_release(kind, tmp_path / "base")
    flags = FLAGS | {"hf_model": tmp_path / "base", "train_iters": 2}
    run(flags | {"save": tmp_path / "run", "exit_interval": 1})
    exports = {name: tmp_path / name for name in ("export_hf", "export_peft")}
    assert_same_steps(run(flags | {"save": tmp_path / "run"} | exports).steps, run(flags).steps[1:], rel=1e-6)
    assert all(".lora_" in name for file in tmp_path.glob("run/*/weights-*") for name in load_file(file))
    write_huggingface(open_huggingface(str(tmp_path / "base")), tmp_path / "plain")
    base, merged = load_strictly(tmp_path / "plain"), logits(load_strictly(exports["export_hf"]))
    assert (merged - logits(base)).abs().max() > 0.5
    torch.testing.assert_close(logits(load_peft(base, exports["export_peft"])), merged, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({"quant_method": name}, f"quant_method '{name}'") for name in ("gptq", "awq", "bitsandbytes", "modelopt")),
        ("fp8", "quant_method None"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (int4(symmetric=False), "symmetric False"),
        (int4(num_bits=8), "'pack-quantized', 'int', 8"),
        (int4(actorder="group"), "actorder"),
        (int4() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_other_methods_are_refused_by_name(config, message):
    with pytest.raises(InputError, match=f"{message}.*Use the release that this one was quantized from"):
        quantized.scheme_of({"quantization_config": config})


def test_scales_that_are_missing_or_do_not_fit_are_named(tmp_path):
    save_release("fp8", tmp_path)
    for config, message in (
        (FP8 | {"weight_block_size": [16, 8]}, "as quantization_config implies"),
        (None, "_scale_inv"),
    ):
        edit_config(tmp_path, quantization_config=config)
        with pytest.raises(InputError, match=message):
            open_huggingface(str(tmp_path))
    edit_config(tmp_path, quantization_config=FP8)
    name = "model.layers.1.mlp.experts.4.up_proj.weight_scale_inv"
    edit_tensors(tmp_path, lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name})
    with pytest.raises(InputError, match=f"lacks {name}"):
        open_huggingface(str(tmp_path))
