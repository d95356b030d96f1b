"""The layout never changes the result: every run here is compared with the same run in one process."""

import functools

import pytest
import torch

from tests.support.runs import AWKWARD, GPT2, assert_same_steps, join_boxes, run, run_all

SP, SHARDED = {"sequence_parallel": True}, {"use_distributed_optimizer": True}
NO_OVERLAP = dict.fromkeys(
    ("overlap_grad_reduce", "overlap_param_gather", "tp_comm_overlap", "overlap_p2p_communication"), False
)
SMALL_BUCKETS = {"ddp_bucket_size": 1500}
MODELS = {
    "awkward": AWKWARD,
    "gpt2": GPT2 | {"train_iters": 3, "clip_grad": 0.01},
    "untied-sgd": AWKWARD
    | {"train_iters": 3, "untie_embeddings_and_output_weights": True, "qk_layernorm": True}
    | {"optimizer": "sgd", "lr": 1.0, "clip_grad": 0.01},
    "lamb": GPT2 | {"train_iters": 3, "optimizer": "lamb", "group_query_attention": True, "num_query_groups": 3},
    "lora": AWKWARD | {"train_iters": 3, "lora_rank": 3, "lora_dropout": 0.1, "lr": 0.05},
    "short": AWKWARD | {"train_iters": 2},
}
LAYOUTS = {
    1: [{"micro_batch_size": 1}, {"micro_batch_size": 3}],
    2: [{"tp": 2}, {"tp": 2, "micro_batch_size": 2} | SP, {"pp": 2}, {}, SHARDED | SMALL_BUCKETS],
    3: [{"tp": 3}, {"tp": 3} | SP, {"pp": 3, "micro_batch_size": 2}, SMALL_BUCKETS, SHARDED | {"micro_batch_size": 1}],
    4: [{"tp": 4}, {"tp": 4} | SP],
    8: [{"tp": 2, "pp": 2}, {"tp": 2, "pp": 2, "micro_batch_size": 3} | SP | SHARDED | SMALL_BUCKETS],
}
CASES = [("awkward", processes, flags) for processes, layouts in LAYOUTS.items() for flags in layouts]
for model in ("gpt2", "untied-sgd", "lamb", "lora"):
    CASES += [(model, 2, {"tp": 2}), (model, 4, {"tp": 2, "pp": 2} | SP), (model, 4, {"pp": 2} | SHARDED)]
CASES += [("lora", 2, {"pp": 2, "recompute_granularity": "full", "pipeline_schedule": "zero-bubble"})]
for schedule in ("gpipe", "interleaved", "zero-bubble", "varuna"):
    chosen = {"pipeline_schedule": schedule}
    CASES += [
        ("short", 2, chosen | {"pp": 2, "micro_batch_size": 1}),
        ("short", 4, chosen | {"pp": 2, "micro_batch_size": 2} | SHARDED | SMALL_BUCKETS),
        ("short", 4, chosen | {"pp": 2, "tp": 2, "micro_batch_size": 7} | SP | NO_OVERLAP),
    ]
CASES += [
    ("short", 1, {"num_virtual_stages_per_pipeline_rank": 2, "pipeline_schedule": "zero-bubble"}),
    ("short", 1, {"recompute_granularity": "selective"}),
    ("short", 1, {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 2}),
    ("short", 2, {"recompute_granularity": "full", "recompute_num_layers": 2} | SMALL_BUCKETS),
    ("short", 2, NO_OVERLAP | SHARDED | SMALL_BUCKETS),
    ("short", 2, {"pp": 2, "layer_split": [0, 5]}),
    ("short", 2, {"pp": 2, "layer_split": [2, 2, 1, 0], "pipeline_schedule": "zero-bubble", "micro_batch_size": 2}),
    ("short", 3, {"pp": 3, "pipeline_schedule": "varuna", "micro_batch_size": 4}),
    ("short", 4, {"tp": 2, "pp": 2, "recompute_granularity": "full", "pipeline_schedule": "zero-bubble"} | SP),
    ("short", 4, {"tp": 4, "recompute_activations": True}),
    ("short", 8, SHARDED | SMALL_BUCKETS),
]


@functools.cache
def alone(model):
    return run(MODELS[model])


def label(model, processes, flags):
    return "-".join([model, f"n{processes}", *(f"{name}={value}" for name, value in flags.items())])


@pytest.mark.parametrize("processes", LAYOUTS)
def test_every_layout_gives_the_one_process_run(processes):
    cases = [case for case in CASES if case[1] == processes]
    for case, got in zip(cases, run_all(processes, [MODELS[model] | flags for model, _, flags in cases])):
        try:
            assert_as_alone(case[0], got)
        except AssertionError as error:
            error.add_note(label(*case))
            raise


def assert_as_alone(model, got):
    expected = alone(model)
    assert_same_steps(got.steps, expected.steps)
    # Joining the boxes also proves that tied, replicated and shared weights are identical on all their holders.
    tensors, reference = got.tensors(), expected.tensors()
    assert tensors.keys() == reference.keys()
    # A key's bias has no true gradient, so Adam turns its rounding noise into whole steps.
    for name in (name for name in reference if not name.endswith("key.bias")):
        assert (tensors[name] - reference[name]).norm() <= 2e-3 * reference[name].norm(), name
    if model == "untied-sgd":
        torch.testing.assert_close(join_boxes(got.gradients), join_boxes(expected.gradients), rtol=1e-3, atol=1e-8)


def test_the_comparison_can_fail_since_dropout_and_the_seed_matter():
    for change in ({"attention_dropout": 0}, {"hidden_dropout": 0}, {"seed": 1}):
        with pytest.raises(AssertionError):
            assert_same_steps(run(MODELS["short"] | change).steps, alone("short").steps)


@pytest.mark.parametrize(
    "precision", [{"bf16": True}, pytest.param({"fp16": True, "initial_loss_scale": 1024}, marks=pytest.mark.slow)]
)
def test_half_precision_follows_the_float32_curve(precision):
    layout = {"tp": 2, "pp": 2} | SP
    for got in [run(AWKWARD | precision), *run_all(4, [AWKWARD | precision | flags for flags in (layout, SHARDED)])]:
        assert got.column("loss") == pytest.approx(alone("awkward").column("loss"), rel=5e-3)
        assert got.column("grad_norm") == pytest.approx(alone("awkward").column("grad_norm"), rel=5e-2)
        assert got.column("loss") != alone("awkward").column("loss")
