"""Muon's steps are those of torch.optim.Muon and of Megatron's definition, under every layout."""

import functools
import math

import pytest
import torch
from torch import nn

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.optim import sharing
from anyshard.optim.groups import muon_tensors
from anyshard.optim.matrices import stacks_of
from anyshard.optim.newton_schulz import orthogonalize, steps_of
from benchmarks import meta_step, traffic
from benchmarks.meta_step import meta_batch, meta_engine, training, triton_launches
from tests.support.kernels import LLAMA
from tests.support.models import save_tiny_model
from tests.support.runs import AWKWARD, assert_identical, assert_same_steps, on_ranks, run, run_all, train_each
from tests.support.tasks import run_tasks, tied_task
from tests.support.updates import assert_same_change, recorded_course, replay, trained_copies

LR, DECAY = 0.01, 0.1
DENSE = AWKWARD | {"num_layers": 2, "train_iters": 3, "optimizer": "muon", "lr": LR, "weight_decay": DECAY}
DENSE |= {"lr_decay_style": "constant"}
MIXTURE = DENSE | {"num_experts": 5, "moe_ffn_hidden_size": 11, "moe_layer_freq": "[0,1]", "moe_aux_loss_coeff": 0.01}
MIXTURE |= {"moe_aux_loss_samples": 1, "moe_shared_expert_intermediate_size": 9, "moe_shared_expert_gate": True}
AS_TORCH = {"muon_momentum": 0.95, "muon_use_nesterov": True, "muon_coefficient_type": "simple"}
AS_TORCH |= {"muon_scale_mode": "shape_scaling", "muon_split_gate_up": True}
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


@pytest.fixture
def torch_in_float32(monkeypatch):
    """torch.optim.Muon has no setting for it."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def is_muons(name, weight):
    return name.startswith("layers.") and weight.ndim > 1 and not name.endswith("bias")


def adamw_for_the_rest(course):
    weights = {name: weight for name, weight in trained_copies(course).items() if not is_muons(name, weight)}
    groups = [{"params": [w], "weight_decay": DECAY * (w.ndim > 1 and "bias" not in n)} for n, w in weights.items()]
    return replay(course, weights, [torch.optim.AdamW(groups, LR)] if groups else [])


def by_torch(course, **settings):
    """Each expert's gate, up and down is a parameter of its own."""
    weights = {name: weight for name, weight in trained_copies(course).items() if is_muons(name, weight)}
    matrices = {name: list(weight.view(-1, *weight.shape[-2:])) for name, weight in weights.items()}
    optimizer = torch.optim.Muon([matrix for own in matrices.values() for matrix in own], **settings)
    for gradients in course.gradients:
        for name, own in matrices.items():
            for matrix, gradient in zip(own, gradients[name].view(-1, *own[0].shape)):
                matrix.grad = gradient
        optimizer.step()
    return weights | adamw_for_the_rest(course)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ({"disable_bias_linear": False, "muon_lr_mult": 3}, {"lr": 3 * LR}),
        (
            {"muon_scale_mode": "spectral", "muon_extra_scale_factor": 0.2, "muon_use_nesterov": False},
            {"lr": LR, "adjust_lr_fn": "match_rms_adamw", "nesterov": False},
        ),
        ({"lora_rank": 3, "muon_num_ns_steps": 3}, {"lr": LR, "ns_steps": 3}),
    ],
)
def test_it_matches_torch_in_float32(torch_in_float32, flags, settings):
    course = recorded_course(MIXTURE | AS_TORCH | flags)
    assert_same_change(course, by_torch(course, weight_decay=DECAY, **settings), rel=1e-4)


@pytest.mark.parametrize("flags", [{"muon_fp32_matmul_prec": "medium"}, {"bf16": True}])
def test_it_matches_torch_as_it_is_in_bfloat16(flags):
    course = recorded_course(DENSE | AS_TORCH | flags)
    # Iterating in float32 instead would be off by over 0.01.
    assert_same_change(course, by_torch(course, lr=LR, weight_decay=DECAY), rel=0.007)


def megatrons_step(momentum, scale):
    """The iteration only changes singular values, so follow those."""
    left, values, right = torch.linalg.svd(momentum.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for a, b, c in QUINTIC:
        values = a * values + b * values**3 + c * values**5
    return (scale(*momentum.shape) * left * values @ right).float()


@pytest.mark.parametrize(
    ("flags", "scale"),
    [
        ({}, lambda rows, columns: math.sqrt(max(rows, columns))),
        (
            {"muon_no_split_qkv": True, "muon_scale_mode": "unit_rms_norm"},
            lambda rows, columns: (rows / columns) ** 0.5,
        ),
    ],
)
def test_by_default_it_follows_megatrons_definition(flags, scale):
    course = recorded_course(MIXTURE | flags | {"optimizer": "dist_muon"})
    weights = {name: weight for name, weight in trained_copies(course).items() if is_muons(name, weight)}
    joined = [["layers.0.gate", "layers.0.up"], ["layers.1.shared.gate", "layers.1.shared.up"]]
    joined += [[f"layers.{n}.{part}" for part in ("query", "key", "value")] for n in range(2) if flags]
    joined = [[f"{name}.weight" for name in names] for names in joined]
    joined += [[name] for name in weights if not any(name in names for names in joined)]
    momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for gradients in course.gradients:
        momenta = {name: 0.9 * momentum + 0.1 * gradients[name] for name, momentum in momenta.items()}
        for names in joined:
            whole = torch.cat([momenta[name] for name in names])
            matrices = whole.flatten(1, -2) if ".experts." in names[0] else whole[None]
            step = torch.stack([megatrons_step(matrix, scale) for matrix in matrices]).view(whole.shape)
            for name, part in zip(names, step.split([len(weights[name]) for name in names])):
                weights[name] = weights[name] * (1 - LR * DECAY) - LR * part
    rest = adamw_for_the_rest(course)
    assert_same_change(course, weights | rest, rel=1e-4)
    state = {name: values for name, values in course.end.items() if "/" in name}
    assert state.keys() == {f"momentum/{n}" for n in weights} | {f"exp_avg{s}/{n}" for n in rest for s in ("", "_sq")}
    torch.testing.assert_close({name: state[f"momentum/{name}"] for name in momenta}, momenta)


def test_polar_express_converges_to_the_polar_factor_and_zeros_stay():
    matrices = torch.randn(2, 9, 20, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices[0], full_matrices=False)
    matrices[1] = 0
    orthogonalize(matrices, steps_of(OptimizerConfig(muon_coefficient_type="polar_express", muon_num_ns_steps=9)), 2)
    torch.testing.assert_close(matrices, torch.stack([2 * left @ right, torch.zeros(9, 20)]), atol=1e-4, rtol=0)


def train_in_small_rounds(configs, folder):
    """A round then holds two experts, or one large matrix that exceeds it."""
    sharing.ROUND_ELEMENTS = 1200
    return train_each(configs, None, folder)


GROUPED = MIXTURE | {"param_groups": ["*.key.weight:optimizer=adam,lr-mult=0.5", "*.up.weight:lr-mult=2,wd-mult=0"]}
EXACT = GROUPED | {"bitwise": True, "micro_batch_size": 2, "muon_use_nesterov": True}
MODELS = {"mixture": MIXTURE, "grouped": GROUPED, "lora": MIXTURE | {"lora_rank": 2}, "exact": EXACT}
MODELS |= {"joined": DENSE | {"muon_no_split_qkv": True}, "exact in bf16": EXACT | {"bf16": True}}
SHARDED = {"use_distributed_optimizer": True, "ddp_bucket_size": 3000}
QUICK = [
    ("grouped", {"tp": 4, "ep": 2}),
    ("mixture", {"ep": 2, "fsdp": True}),
    ("exact", {"pp": 2, "optimizer_cpu_offload": True, **SHARDED}),
]
THOROUGH = {
    3: [("mixture", {"ep": 3}), ("joined", {"tp": 3}), ("grouped", {"cp": 3, **SHARDED}), ("exact", {"zero_stage": 2})],
    4: [
        ("mixture", {"tp": 2, "pp": 2, "sequence_parallel": True}),
        ("mixture", {"tp": 2, "ep": 4, "zero_stage": 2}),
        ("grouped", {"cp": 2, "fsdp": True, "shard_size": 2, "optimizer_cpu_offload": True}),
        ("lora", {"tp": 2, "ep": 2, "fsdp": True}),
        ("joined", {"pp": 2, "pipeline_schedule": "zero-bubble"}),
        ("exact", {}),
        ("exact in bf16", {"fsdp": True, "optimizer_cpu_offload": True}),
    ],
}


@functools.cache
def alone(model):
    return run(MODELS[model], 1)


@pytest.mark.parametrize(
    ("processes", "cases"), [(4, QUICK), *(pytest.param(*each, marks=pytest.mark.slow) for each in THOROUGH.items())]
)
def test_the_layout_does_not_change_the_result(processes, cases):
    runs = on_ranks(processes, train_in_small_rounds, [MODELS[model] | layout for model, layout in cases])
    for (model, layout), got in zip(cases, runs):
        assert_same_steps(got.steps, alone(model).steps)
        if model.startswith("exact"):
            assert_identical(got.tensors(), alone(model).tensors())
        else:
            torch.testing.assert_close(got.tensors(), alone(model).tensors(), rtol=0, atol=2e-4, msg=str(layout))


@pytest.mark.slow
def test_latent_and_delta_layers_and_extra_depths_do_not_depend_on_the_layout(tmp_path):
    common = {"tokenizer_type": "NullTokenizer", "vocab_size": 130, "mock_data": True, "seq_length": 17, "lr": 1e-3}
    common |= {"global_batch_size": 4, "train_iters": 3, "optimizer": "muon", "quiet": True, "threads": 1}
    configs = [MIXTURE | {"mtp_num_layers": 1}]
    for family in ("deepseek-v3", "qwen3-next", "gpt-oss"):
        save_tiny_model(family, tmp_path / family)
        configs.append(common | {"hf_model": tmp_path / family})
    for got, expected in zip(run_all(4, [config | {"tp": 2, "pp": 2} for config in configs]), run_all(1, configs)):
        assert_same_steps(got.steps, expected.steps)
        assert got.tensors().keys() == expected.saved.keys()


@pytest.mark.slow
def test_it_resumes_across_layouts(tmp_path):
    config, steps = GROUPED | {"save": tmp_path, "exit_interval": 1}, []
    # The later starts name neither the optimizer nor its groups.
    bare = {name: value for name, value in config.items() if name not in ("optimizer", "param_groups")}
    for flags, processes in ((config | {"ep": 3}, 3), (bare | {"tp": 2, "fsdp": True}, 4), (bare, 1)):
        steps += (last := run(flags, processes)).steps
    assert_same_steps(steps, alone("grouped").steps)
    torch.testing.assert_close(last.tensors(), alone("grouped").tensors(), rtol=0, atol=2e-4)


def test_a_resume_keeps_the_settings_and_refuses_state_of_another_kind(tmp_path):
    config = GROUPED | {"muon_momentum": 0.8, "save": tmp_path}
    run(config | {"exit_interval": 1})
    assert open_checkpoint(tmp_path).progress.optimizer == "muon"
    refusals = [
        ({"optimizer": "adam"}, "holds the state of muon, not of adam; give --optimizer muon, or --no-load-optim"),
        ({"param_groups": "none"}, r"lacks the state of layers.0-1.key.weight\. Keep its --param-groups"),
    ]
    for flags, message in refusals:
        with pytest.raises(anyshard.InputError, match=message):
            anyshard.Trainer(config | flags)
    bare = {name: value for name, value in config.items() if name not in ("optimizer", "param_groups", "muon_momentum")}
    resumed, straight = run_all(1, [bare, config | {"save": None}])
    assert_identical(resumed.tensors(), straight.tensors())


def test_zeros_are_counted_in_the_gradient_and_not_in_the_direction():
    course = recorded_course(DENSE | {"lora_rank": 2, "train_iters": 1, "log_num_zeros_in_grad": True, "lr": 0})
    expected = sum(int((gradient == 0).sum()) for gradient in course.gradients[0].values())
    assert course.records[0]["num_zeros"] == expected > 0
    course = recorded_course(MIXTURE | {"log_num_zeros_in_grad": True, "global_batch_size": 1, "seq_length": 1})
    expected = [sum(int((gradient == 0).sum()) for gradient in step.values()) for step in course.gradients]
    assert [record["num_zeros"] for record in course.records] == expected


OWN = {"optimizer": "muon", **AS_TORCH, "lr_decay_style": "constant", "muon_split_gate_up": False}


def test_a_users_model_trains_as_under_torch(torch_in_float32):
    task = tied_task()
    model = task.model()
    start = {name: weight.detach().clone() for name, weight in model.state_dict().items()}
    (got,) = run_tasks(1, [(functools.partial(tied_task, model=model), OWN)])
    (model := task.model()).load_state_dict(start)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    matrices = [trained.pop(name) for name in ("rnn.weight_ih_l0", "rnn.weight_hh_l0", "shared.weight")]
    rest = [{"params": [weight], "weight_decay": 0.01 * (weight.ndim > 1)} for weight in trained.values()]
    optimizers = torch.optim.Muon(matrices, lr=0.01, weight_decay=0.01), torch.optim.AdamW(rest, 0.01)
    for first in range(0, 28, 7):
        model.zero_grad()
        model(**task.collate([task.dataset[n % 23] for n in range(first, first + 7)]))["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(got.tensors()[name], weight.detach(), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_matrix_that_stages_share_stays_the_same_on_all():
    (expected,) = run_tasks(1, [(tied_task, OWN)])
    for got in run_tasks(4, [(tied_task, OWN | {"pp": 4}), (tied_task, OWN | {"pp": 2, **SHARDED})]):
        assert_same_steps(got.steps, expected.steps)
        torch.testing.assert_close(got.tensors(), expected.tensors(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"muon_tp_mode": "blockwise"}, "--muon-tp-mode blockwise is unsupported: .* depend on --tp"),
        ({"qk_clip": True}, "--qk-clip is unsupported: .*--qk-layernorm"),
        ({"muon_scalar_optimizer": "lion"}, "--muon-scalar-optimizer is 'lion'; choose one of adam"),
        ({"param_groups": "*:optimizer=adam"}, "--optimizer muon finds nothing to update"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(flags, message):
    with pytest.raises(anyshard.InputError, match=message):
        anyshard.Trainer(DENSE | flags)


def test_its_flags_are_named_when_another_optimizer_runs(capsys):
    flags = {"optimizer": "adam", "muon_nesterov": True, "muon_momentum": 0.9, "muon_tp_mode": "distributed"}
    anyshard.Trainer(DENSE | flags).close()
    assert "nothing follows from --muon-momentum, --muon-nesterov." in capsys.readouterr().err


@pytest.mark.parametrize("flags", [{}, {"optimizer_cpu_offload": True}])
def test_a_gpu_multiplies_equal_shapes_together_and_is_never_waited_for(flags):
    demands, optimizer = training(LLAMA, torch.bfloat16, 64), OptimizerConfig("muon", muon_use_nesterov=True)
    engine, counts = meta_engine(demands, ParallelConfig(**flags), optimizer=optimizer), traffic.Traffic()
    with triton_launches(counts.add_triton), traffic.Counting(counts):
        meta_step.step(engine, [meta_batch(1, [5, 59])])
    shapes = {
        (stack.rows, stack.columns)
        for stack in stacks_of(muon_tensors(optimizer, engine.model.tensors().values()), optimizer)
    }
    assert counts.waits == 0 and counts.launches["baddbmm"] == 2 * 5 * len(shapes) < 2 * 5 * 2 * LLAMA.num_layers
