"""Megatron-Core's checkpoints with experts, latent attention, extra prediction depths and Muon."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anyshard.checkpoint.megatron.read import open_megatron
from anyshard.checkpoint.megatron.stages import depth_stage, layer_split
from anyshard.cli.main import main
from anyshard.config.architecture import Architecture, RopeScaling, pattern_of
from anyshard.config.layers import Balancing, Delta
from anyshard.config.progress import LossScaleState
from anyshard.config.train import TrainConfig
from anyshard.errors import AnyshardError, InputError
from tests.checkpoint.test_megatron_resume import assert_as_megatron, launch_line
from tests.support.megatron import (
    DEEPSEEK,
    GATED,
    GPT_OSS,
    LLAMA,
    MIXTRAL,
    PROGRESS,
    SWITCH,
    assert_same_tensors,
    dist_tensors,
    export,
    random_checkpoint,
    rewrite,
    tensors_in,
    torch_load,
)
from tests.support.runs import read_steps, run, run_all

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KINDS = ["mcore-moe-qwen3", "mcore-moe-deepseek"]
FLAT, ENGINE = {"use_distributed_optimizer": True}, {"transformer_impl": "transformer_engine"}
MUON = replace(PROGRESS, optimizer="muon")
SMALL_DEEPSEEK = replace(
    DEEPSEEK, num_layers=2, block_pattern=DEEPSEEK.block_pattern[:2], prediction_depths=1,
    experts=replace(DEEPSEEK.experts, count=4, groups=1, top_groups=1),
)  # fmt: skip


@pytest.fixture
def fixtures(shared):
    return shared / "fixtures" / "moe-checkpoints"


def with_args(source, folder, **args):
    """Export, and let the arguments be another run's, which has no record of anyshard's."""

    def change(saved):
        vars(saved["args"]).update(args)
        del saved["args"].anyshard

    export(source, folder, "megatron-dist", make_vocab_size_divisible_by=1)
    rewrite(folder, change, "*/common.pt")
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_the_hugging_face_export_gives_megatrons_logits(fixtures, tmp_path, kind):
    import transformers

    about, expected = (
        json.loads((fixtures / kind / "about.json").read_text()),
        load_file(fixtures / kind / "expected.safetensors"),
    )
    flags = ["--to", "hf", "--true-vocab-size", str(about["true_vocab_size"])]
    assert main(["checkpoint", "convert", str(fixtures / kind / "ckpt"), str(tmp_path), *flags]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.model_type == about["model_type"]
    with torch.no_grad():
        torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], rtol=0, atol=1e-4)


def assert_continued(steps, expected):
    assert_as_megatron(steps, expected)
    (name,) = (key for key in expected[0] if key.endswith("balancing_loss"))
    assert [step[name] for step in steps] == pytest.approx([step[name] for step in expected], rel=0, abs=1e-4)


@pytest.mark.parametrize(
    "layouts",
    [
        ("--pp 2", "--ep 2 --tp 2 --sequence-parallel"),
        pytest.param(("--ep 2 --fsdp", "--micro-batch-size 1"), marks=pytest.mark.slow),
    ],
)
def test_both_runs_go_on_as_in_megatron_with_and_without_expert_parallelism(fixtures, layouts):
    lines = [launch_line(fixtures / kind) for kind in KINDS]
    configs = [
        TrainConfig.from_argv([*words, *layout.split(), "--quiet"]) for (words, _), layout in zip(lines, layouts)
    ]
    for resumed, (_, expected) in zip(run_all(2, configs), lines):
        assert_continued(resumed.steps, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_goes_on_as_in_megatron_through_anyshard_and_an_export(fixtures, tmp_path, kind):
    metrics, (words, expected) = ["--metrics-file", str(tmp_path / "metrics")], launch_line(fixtures / kind)
    assert main(["train", *words, *metrics, "--save", str(tmp_path / "ours"), "--exit-interval", "4"]) == 0
    layout = ["--to", "megatron-dist", "--tp", "2", "--pp", "2", "--ep", "3", "--use-distributed-optimizer"]
    assert main(["checkpoint", "convert", str(tmp_path / "ours"), str(tmp_path / "back"), *layout]) == 0
    # By now the run has its own sets of samples, whatever the micro-batch is.
    assert (
        main(["train", *launch_line(fixtures / kind, tmp_path / "back")[0], *metrics, "--micro-batch-size", "2"]) == 0
    )
    assert_continued(read_steps(tmp_path / "metrics"), expected)


def test_the_balancing_of_a_run_is_read(fixtures):
    qwen, deepseek = (open_megatron(fixtures / kind / "ckpt") for kind in KINDS)
    assert qwen.architecture.balancing == Balancing(aux_loss=0.05, samples=4)
    assert deepseek.architecture.balancing == Balancing(seq_aux_loss=0.05, bias_rate=0.01)
    assert (str(qwen.layout), qwen.progress.optimizer_steps, qwen.unknown_arguments) == (
        "TP 2 x PP 1 x DP 2, EP 2",
        2,
        (),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_rewriting_gives_megatrons_keys_values_and_optimizers(fixtures, tmp_path, kind):
    source = open_megatron(fixtures / kind / "ckpt")
    folders = source.path, export(source, tmp_path, "megatron-dist", tp=2, ep=2).path
    (expected, expected_objects), (found, objects) = map(dist_tensors, folders)
    assert objects == {key for key in expected_objects if not key.startswith("rng_state")}
    assert found.keys() == expected.keys() and all(torch.equal(found[key], expected[key]) for key in expected)
    theirs, ours = (torch_load(folder / "common.pt") for folder in folders)
    assert dict(tensors_in(ours["optimizer"])) == dict(tensors_in(theirs["optimizer"]))
    for link in (0, 1):
        for group, known in zip(*(saved["optimizer"][link]["param_groups"] for saved in (ours, theirs)), strict=True):
            assert all(group[key] == known[key] for key in group.keys() & known.keys())
    names = [name for name in vars(ours["args"]) if name.startswith(("moe_", "qk_", "kv_lora", "q_lora", "v_head"))]
    stated = {name: getattr(ours["args"], name) for name in names if name != "moe_router_bias_update_rate"}
    assert stated == {name: getattr(theirs["args"], name) for name in stated}


HALVES = replace(SMALL_DEEPSEEK, latent=replace(DEEPSEEK.latent, query_rank=0, interleaved=False, norm_eps=None))
CASES = {
    "stacked": (MIXTRAL, PROGRESS, {"ep": 2}),
    "numbered": (SMALL_DEEPSEEK, PROGRESS, ENGINE),
    "flat": (SMALL_DEEPSEEK, PROGRESS, FLAT | {"ep": 4, "expert_tensor_parallel_size": 1}),
    "flat legacy grouped": (MIXTRAL, PROGRESS, FLAT | {"ep": 2, "moe_grouped_gemm": True}),
    "muon": (SMALL_DEEPSEEK, MUON, {"ep": 2}),
    "gated attention": (GATED, PROGRESS, {}),
}
SLOW_CASES = {
    "flat engine": (DEEPSEEK, PROGRESS, FLAT | ENGINE | {"ep": 2, "moe_grouped_gemm": True}),
    "flat without EP": (replace(DEEPSEEK, tied=True), PROGRESS, FLAT | {"num_layers_per_virtual_pipeline_stage": 1}),
    "reshardable": (DEEPSEEK, PROGRESS, FLAT | {"ep": 2, "dist_ckpt_optim_fully_reshardable": True}),
    "rotated by halves": (HALVES, PROGRESS, FLAT),
    "biases and sinks": (GPT_OSS, PROGRESS, FLAT | {"ep": 2}),
    "muon with biases": (GPT_OSS, MUON, {"ep": 2}),
    "dense muon": (LLAMA, MUON, {}),
    "not gated": (SWITCH, replace(PROGRESS, optimizer="sgd"), {"ep": 2}),
    "another yarn": (replace(DEEPSEEK, rope_scaling=RopeScaling("yarn", 32.0, 512, beta_fast=1.0)), None, {}),
    "scaled without yarn": (replace(DEEPSEEK, rope_scaling=None), None, {}),
}


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)])
def test_out_and_back_changes_no_bit(tmp_path, case):
    architecture, progress, flags = (CASES | SLOW_CASES)[case]
    source = random_checkpoint(architecture, progress)
    back = export(source, tmp_path, "megatron-dist", tp=2, pp=2, **flags)
    assert (back.architecture, back.progress, back.unreadable_state) == (architecture, progress, None)
    assert (back.unknown_arguments, back.unmatched_arguments, back.unmatched_updates) == ((), {}, {})
    assert_same_tensors(back, source)


@pytest.mark.parametrize("architecture", [MIXTRAL, SMALL_DEEPSEEK, GPT_OSS, GATED, SWITCH])
def test_megatrons_own_arguments_describe_the_model(tmp_path, architecture):
    assert open_megatron(with_args(random_checkpoint(architecture, None), tmp_path)).architecture == architecture


def test_an_export_with_version_4_of_the_record_resumes_as_the_checkpoint_that_it_was_made_from():
    """Never write it anew."""
    samples = Path(__file__).with_name("samples")
    assert json.loads(torch_load(samples / "export-4/iter_0000002/common.pt")["args"].anyshard)["version"] == 4
    steps = run({"load": samples / "export-4", "mock_data": True, "quiet": True, "device": "cpu"}).steps
    for key, values in json.loads((samples / "version-4/next-steps.json").read_text()).items():
        assert [step[key] for step in steps] == pytest.approx(values, rel=1e-5)


def rank_tensors(source, kind, tp_rank, experts, layout):
    """Return a rank's parameters, or one kind of their state, at TP 2 and an expert tensor size of 2."""

    def read(name):
        return source.read(f"{kind}{name}") if f"{kind}{name}" in source.pieces else source.read(name)

    def part(name, axis):
        return read(name if name in source.pieces else f"layers.0.{name}.weight").chunk(2, axis)[tp_rank]

    first, second = part("experts.gate_up", 2)[experts].flatten(1, 2), part("experts.down", 2)[experts]
    if layout == "legacy":
        matrices = {"weight1": first.transpose(1, 2).reshape(24, -1), "weight2": second.transpose(1, 2).reshape(-1, 24)}
    elif layout == "grouped":
        matrices = {f"linear_fc{i + 1}.weight{n}": (first, second)[i][n] for i in (0, 1) for n in (0, 1)}
    else:
        matrices = {f"local_experts.{n}.linear_fc{i + 1}.weight": (first, second)[i][n] for n in (0, 1) for i in (0, 1)}
    layer = {
        "self_attention.linear_proj.weight": part("attention_output", 1),
        "self_attention.linear_qkv.layer_norm_weight": read("layers.0.attention_norm.weight"),
        "self_attention.linear_qkv.weight": torch.cat([part(name, 0) for name in ("query", "key", "value")]),
        "pre_mlp_layernorm.weight": read("layers.0.mlp_norm.weight"),
        "mlp.router.weight": read("layers.0.router.weight"),
    } | {f"mlp.experts.{key}": matrix for key, matrix in matrices.items()}
    return {
        "embedding.word_embeddings.weight": part("embedding.weight", 0),
        **{f"decoder.layers.0.{key}": tensor for key, tensor in layer.items()},
        "decoder.final_layernorm.weight": read("final_norm.weight"),
        "output_layer.weight": part("head.weight", 0),
    }


@pytest.mark.parametrize("layout", ["sequential", "grouped", "legacy"])
def test_rank_folders_with_muons_chain_of_optimizers_are_read(tmp_path, layout):
    source = random_checkpoint(replace(MIXTRAL, num_layers=1, vocab_size=40), MUON)
    common = torch_load(export(source, tmp_path / "dist", "megatron-dist", tp=2, ep=2).path / "common.pt")
    del common["args"].anyshard
    for tp_rank, ep_rank in ((0, 0), (1, 0), (0, 1), (1, 1)):
        stored = {"": "", "momentum_buffer": "momentum/", "exp_avg": "exp_avg/", "exp_avg_sq": "exp_avg_sq/"}
        experts = slice(2 * ep_rank, 2 * ep_rank + 2)
        held = {name: rank_tensors(source, kind, tp_rank, experts, layout) for name, kind in stored.items()}
        routed, norms = ([key for key in held[""] if word in key] for word in (".experts.", "norm"))
        tables = [key for key in held[""] if "decoder" not in key]
        matrices = [key for key in held[""] if key not in routed + norms + tables]
        chain = []
        for groups, link in zip(([matrices], [routed], [tables, norms]), common["optimizer"].values(), strict=True):
            kinds = ["exp_avg", "exp_avg_sq"] if tables in groups else ["momentum_buffer"]
            keys = [key for group in groups for key in group]
            state = {number: {kind: held[kind][key] for kind in kinds} for number, key in enumerate(keys)}
            pairs = zip(link["param_groups"], groups, strict=True)
            listed = [settings | {"params": list(map(keys.index, group))} for settings, group in pairs]
            chain.append({"state": state, "param_groups": listed})
        (folder := tmp_path / f"iter_0000005/mp_rank_0{tp_rank}_00{ep_rank}").mkdir(parents=True)
        torch.save(common | {"model": held[""], "optimizer": chain}, folder / "model_optim_rng.pt")
    back = open_megatron(tmp_path / "iter_0000005")
    assert (back.architecture, back.progress.optimizer, back.progress.optimizer_steps) == (
        source.architecture,
        "muon",
        4,
    )
    assert_same_tensors(back, source)
    (folder / "model_optim_rng.pt").unlink()
    with pytest.raises(AnyshardError, match="mp_rank_01_001"):
        open_megatron(tmp_path / "iter_0000005")


def test_a_half_precision_run_keeps_its_masters_its_loss_scale_and_a_float32_expert_bias(tmp_path):
    progress = replace(PROGRESS, loss_scale=LossScaleState(1024.0, 3, 1))
    source = random_checkpoint(SMALL_DEEPSEEK, progress, compute_dtype=torch.float16)
    back = export(source, tmp_path, "megatron-dist", ep=2)
    assert (back.compute_dtype, back.progress) == (torch.float16, progress)
    assert_same_tensors(back, source)


def test_depths_that_a_run_only_kept_get_zeros_for_their_state(tmp_path):
    source = random_checkpoint(replace(LLAMA, num_layers=1, prediction_depths=1))
    pieces = {name: held for name, held in source.pieces.items() if "/layers.1." not in name}
    back = export(replace(source, pieces=pieces), tmp_path, "megatron-dist")
    assert back.read("exp_avg/layers.0.up.weight").all() and not back.read("exp_avg/layers.1.up.weight").any()


def experts_with(architecture, **changes):
    return replace(architecture, experts=replace(architecture.experts, **changes))


INEXPRESSIBLE = {
    "score_scale": 0.3,
    "score_cap": 50.0,
    "qk_norm_whole": True,
    "clip_qkv": 8.0,
    "window_rope_base": 100.0,
    "input_norms": False,
    "output_norms": True,
    "embedding_scale": 2.0,
    "branch_scale": 0.5,
    "logit_scale": 0.5,
    "logit_cap": 30.0,
}
EXPRESSED = {
    *("experts", "latent", "balancing", "prediction_depths", "prediction_loss", "sinks", "attention_gate"),
    *("unrotated_layers", "activation_clamp", "glu_offset"),
}


def test_every_later_field_is_written_or_refused_by_name(tmp_path):
    fields = Architecture.__dataclass_fields__
    assert {name for name in fields if fields[name].metadata.get("version") == 4} == {
        *INEXPRESSIBLE,
        *EXPRESSED,
        "delta",
    }
    for name, value in INEXPRESSIBLE.items():
        architecture = replace(LLAMA, qk_norm=True, sliding_window=4, **{name: value})
        with pytest.raises(InputError, match=f"cannot express .* {name} = {value}"):
            export(random_checkpoint(architecture, None), tmp_path, "megatron-dist")


@pytest.mark.parametrize(
    ("architecture", "flags", "named"),
    [
        (replace(LLAMA, delta=Delta(2, 2, 4, 4), block_pattern=pattern_of(["delta"], ["mlp"])), {}, "delta layers"),
        (experts_with(MIXTRAL, scores="sigmoid", normalized=False), {}, "experts.normalized = False"),
        (experts_with(MIXTRAL, top_k=1), {}, "normalised to 1"),
        (experts_with(MIXTRAL, scores="sqrtsoftplus"), {}, "sqrtsoftplus"),
        (experts_with(MIXTRAL, bias=True), {}, "expert bias on softmax"),
        (experts_with(GPT_OSS, shared_width=4), {}, "shared expert beside linear biases"),
        (experts_with(DEEPSEEK, group_best=1), {}, "their best 1 experts, not their best 2"),
        (replace(DEEPSEEK, norm_eps=1e-6), {}, "latent.norm_eps"),
        (replace(DEEPSEEK, qkv_bias=True), {}, "qkv_bias = True"),
        (replace(DEEPSEEK, rope_scaling=RopeScaling("llama3", 8.0)), {}, "rope_scaling"),
        (replace(DEEPSEEK, rope_scaling=replace(DEEPSEEK.rope_scaling, truncate=False)), {}, "truncate=False"),
        (replace(GATED, prediction_depths=1), {}, "unrotated_layers"),
        (MIXTRAL, {"to": "megatron-core"}, "not written for experts.*use --to megatron-dist"),
        (GATED, {"to": "megatron-legacy"}, "attention_gate = True"),
        (MIXTRAL, {"ep": 3}, "--ep 3 does not divide the 4 experts"),
        (MIXTRAL, {"expert_tensor_parallel_size": 4}, "expert of 6 channels"),
        (GPT_OSS, {"expert_tensor_parallel_size": 2}, "expert with biases"),
        (DEEPSEEK, {"tp": 3}, "10 channels of the shared expert"),
        (LLAMA, {"ep": 2}, "has no experts"),
    ],
)
def test_what_megatron_cannot_compute_is_not_written(tmp_path, architecture, flags, named):
    with pytest.raises(InputError, match=named):
        export(random_checkpoint(architecture, None), tmp_path / "out", **{"to": "megatron-dist"} | flags)
    assert not (tmp_path / "out").exists()


def test_muon_is_not_written_where_megatron_would_share_the_tensors_out_otherwise(tmp_path):
    with pytest.raises(InputError, match=r"position_embedding\.weight to Muon.*--no-load-optim"):
        export(random_checkpoint(SWITCH, MUON), tmp_path, "megatron-dist")


@pytest.mark.parametrize(
    "args",
    [
        {"moe_apply_probs_on_input": True},
        {"moe_router_score_function": "tanh"},
        {"moe_router_load_balancing_type": "quantile"},
        {"mtp_use_repeated_layer": True},
        {"rotary_percent": 0.5, "rope_type": "rope"},
        {"activation_func_clamp_value": 7.0, "bias_swiglu_fusion": True},
    ],
)
def test_another_kind_of_layer_is_refused_by_name(tmp_path, args):
    with pytest.raises(InputError, match=f"does not support.*{next(iter(args))}"):
        open_megatron(with_args(random_checkpoint(SMALL_DEEPSEEK, None), tmp_path, **args))


@pytest.mark.parametrize(
    "args",
    [
        {"moe_expert_capacity_factor": 1.0},
        {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0.0},
        {"moe_input_jitter_eps": 0.01},
        {"moe_router_norm_logits": True},
        {"muon_tp_mode": "blockwise", "tensor_model_parallel_size": 2},
    ],
)
def test_training_that_has_no_equal_here_goes_on_only_when_asked_to(tmp_path, capsys, args):
    source = random_checkpoint(replace(MIXTRAL, num_layers=1), MUON)
    name, folder = next(iter(args)), with_args(source, tmp_path / "theirs", **args)
    command = ["checkpoint", "convert", str(folder), str(tmp_path / "ours"), "--to", "anyshard"]
    assert main(command) == 2
    assert f"--ignore-checkpoint-args {name}." in capsys.readouterr().err
    assert main([*command, *(["--weights-only"] if "muon" in name else ["--ignore-checkpoint-args", name])]) == 0


def test_a_blockwise_muon_run_is_resumed_only_when_asked_to_but_fine_tuned_at_once(tmp_path, capsys):
    source = random_checkpoint(replace(MIXTRAL, num_layers=1), MUON)
    folder = with_args(source, tmp_path, muon_tp_mode="blockwise", tensor_model_parallel_size=2)
    line = (
        f"train --load {folder} --mock-data --tokenizer-type NullTokenizer --vocab-size 36 --lr 0.01 --train-iters 10"
    )
    assert main([*line.split(), "--dry-run"]) == 2
    assert "--ignore-checkpoint-args muon_tp_mode" in capsys.readouterr().err
    for more in (["--finetune"], ["--ignore-checkpoint-args", "muon_tp_mode"]):
        assert main([*line.split(), "--dry-run", *more]) == 0


@pytest.mark.parametrize(
    ("layout", "split", "depths"),
    [
        ("Et*3|(tt|)*29,m|L", [3, *[2] * 29, 0, 0], 30),
        ("Et*2|(tt|)*5t|tmL", [2] * 6 + [1, 1], 7),
        ("Et|tL", [1, 1], -1),
        ("Ex|tL", [], -1),
        ("(t|)*9999" * 9, [], -1),
    ],
)
def test_a_pipeline_layout_is_spelled_out(layout, split, depths):
    args = {"pipeline_model_parallel_layout": layout}
    assert (layer_split(args), depth_stage(args)) == (split, depths)
