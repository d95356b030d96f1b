"""--freeze: frozen tensors keep their bits and cost nothing, and the others train as they would beside them."""

import random
from unittest import mock

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.config.param_groups import pattern_matches
from anyshard.errors import InputError
from tests.support import insides
from tests.support.runs import AWKWARD, GPT2, LATENT, assert_same_steps, join_boxes, run, run_all
from tests.support.tasks import normed_task, run_tasks

SHORT = {"train_iters": 3, "num_layers": 4, "adam_eps": 1e-5, "weight_decay": 0.1}
DENSE = AWKWARD | SHORT
MIXTURE = DENSE | {
    "num_experts": 5,
    "moe_router_topk": 2,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.01,
    "moe_shared_expert_intermediate_size": 9,
}
MODELS = {
    "dense": DENSE,
    "gpt2": GPT2 | SHORT | {"untie_embeddings_and_output_weights": True},
    "mixture": MIXTURE | LATENT | {"mtp_num_layers": 1},
    "lora": DENSE | {"lora_rank": 2},
}
LOWER = ["embedding.*", "layers.0-1.*", "*.key.*", "layers.3.gate.weight"]


def weights_of(tensors):
    return {name: values for name, values in tensors.items() if "/" not in name}


def first_gradients(config):
    """Return the start, the gradients of one step as the optimizer gets them, its record, and the end."""
    with anyshard.Trainer(config | {"clip_grad": 0}) as trainer:
        parameters, start, found = insides.engine_of(trainer).parameters, join_boxes(insides.state(trainer)), {}
        update = parameters.update
        parameters.update = lambda rule: (found.update(join_boxes(insides.gradients(trainer))), update(rule))
        record = trainer.step()
        return weights_of(start), found, record, join_boxes(insides.state(trainer))


@pytest.mark.parametrize(
    ("model", "draws"), [("dense", 2), *(pytest.param(model, 25, marks=pytest.mark.slow) for model in MODELS)]
)
def test_any_choice_of_tensors_leaves_the_gradients_of_the_others(model, draws):
    config, draw = MODELS[model] | {"num_layers": 2}, random.Random(draws)
    start, gradients, _, end = first_gradients(config)
    for _ in range(draws):
        trained = draw.sample(sorted(gradients), draw.choice([1, 1, 2, 3, len(gradients) // 2]))
        flags = {"freeze": ["*", *(f"!{name}" for name in trained)]}
        flags["recompute_granularity"] = draw.choice([None, "full", "selective"])
        _, found, record, after = first_gradients(config | flags)
        norm = torch.cat([gradients[name].flatten() for name in trained]).double().norm()
        assert record["grad_norm"] == pytest.approx(float(norm), rel=1e-5), flags
        for name in trained:
            torch.testing.assert_close(found[name], gradients[name], msg=f"{name} under {flags}")
            torch.testing.assert_close(after[name], end[name], msg=f"{name} under {flags}")
        assert [name for name in start if name not in trained and not torch.equal(after[name], start[name])] == []
        assert {name.partition("/")[2] for name in after if "/" in name} == set(trained)


def test_frozen_tensors_have_no_gradients_and_the_estimate_follows():
    def sizes(flags):
        with anyshard.Trainer(DENSE | flags) as trainer:
            held = sum(bucket.gradients.numel() for bucket in insides.engine_of(trainer).parameters.trainable)
            return held, insides.plan_of(trainer).execution.memory_bytes, insides.plan_of(trainer).model.tensors()

    (whole, estimate, specs), (part, smaller, _) = sizes({}), sizes({"freeze": ["layers.3.*"]})
    frozen = sum(spec.numel for name, spec in specs.items() if name.startswith("layers.3."))
    assert whole - part >= frozen
    assert estimate - smaller == pytest.approx(12 * frozen, abs=2)
    assert sizes({"ema_decay": 0.9})[1] - estimate == pytest.approx(4 * sum(s.numel for s in specs.values()), abs=2)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.slow
def test_a_16_bit_run_saves_the_frozen_bits_that_it_was_given(optimizer):
    config = MIXTURE | {"num_layers": 2, "train_iters": 2, "optimizer": optimizer}
    start = first_gradients(config)[0]
    saved = run(config | {"bf16": True, "freeze": ["embedding.*", "layers.0.*", "*.value.*", "*.gate.*"]}).saved
    unchanged = {name for name in start if torch.equal(torch.from_numpy(saved[name]), start[name])}
    assert unchanged == {
        n for n in start if n.startswith(("embedding", "layers.0.")) or ".value." in n or ".gate." in n
    }
    assert "layers.0.router.expert_bias" in unchanged and "layers.1.router.expert_bias" in start.keys() - unchanged


def test_unfreezing_at_a_resume_is_announced_and_follows_torch(tmp_path, capsys):
    config = DENSE | {"num_layers": 1, "train_iters": 6, "lr_decay_style": "constant", "clip_grad": 0, "save": tmp_path}
    stages = [["*.key.*", "embedding.*"], ["*.down.*"], ["*.down.*"]]
    weights = first_gradients(config | {"save": None})[0]
    groups = [{"params": [w], "weight_decay": 0.1 * (w.ndim > 1)} for w in weights.values()]
    oracle = torch.optim.AdamW(groups, lr=config["lr"], eps=1e-5)
    for patterns in stages:
        with anyshard.Trainer(config | {"freeze": patterns}) as trainer:
            parameters = insides.engine_of(trainer).parameters

            def update(rule, trainer=trainer, patterns=patterns, own=parameters.update):
                gradients = join_boxes(insides.gradients(trainer))
                for name, weight in weights.items():
                    weight.grad = None if any(pattern_matches(p, name, "") for p in patterns) else gradients[name]
                oracle.step()
                own(rule)

            parameters.update = update
            trainer.step(), trainer.step(), trainer.save()
    said = capsys.readouterr().err
    assert "no longer frozen, and starting with new optimizer state: embedding.weight, layers.0.key.weight" in said
    assert "frozen from here on, and losing their optimizer state: layers.0.down.weight" in said
    stored = open_checkpoint(str(tmp_path))
    for name, weight in weights.items():
        torch.testing.assert_close(stored.read(name), weight, rtol=0, atol=1e-6, msg=name)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["layers.0"], r"matches no tensor. .*did you mean 'layers.0.\*'"),
        (["layers.1.qeury.weight"], "The nearest are layers.1.query.weight"),
        (["lm_head.weight"], "a tied head is embedding.weight"),
        (["layers.7-9.*"], "matches no tensor"),
        (["@norm"], "The roles are @embedding, @gain, @matrix"),
        (["layers.*", "*norm*", "embedding.weight"], "leaves nothing to train"),
        (["!layers.0.*"], "only spares some"),
    ],
)
def test_patterns_that_take_nothing_or_everything_are_refused(patterns, message):
    with pytest.raises(InputError, match=message):
        anyshard.Trainer(DENSE | {"freeze": patterns})


def test_a_range_in_a_pattern_takes_just_its_numbers():
    draw = random.Random(0)
    for _ in range(300):
        low, high, layer, expert = (draw.randrange(25) for _ in range(4))
        name = f"layers.{layer}.experts.{expert}.weight"
        assert pattern_matches(f"layers.{low}-{high}.*", name, "matrix") == (low <= layer <= high)
        assert pattern_matches(f"*.0-9.experts.{low}-{high}.*", name, "") == (layer < 10 and low <= expert <= high)


def count_backward_passes(config):
    with anyshard.Trainer(config) as trainer, mock.patch.object(torch.Tensor, "backward", autospec=True) as backward:
        trainer.step()
        return backward.call_count


@pytest.mark.slow
def test_the_backward_pass_stops_at_the_first_stage_that_trains():
    config = DENSE | {"pp": 3, "layer_split": [1, 1, 2], "micro_batch_size": 4, "freeze": ["embedding.*", "layers.0.*"]}
    assert anyshard.spawn(count_backward_passes, 3, config) == [0, 2, 2]


STREAMED = {"keep_gathered": False, "micro_batch_size": 1}
CASES = [
    ("dense", LOWER, {"pp": 2, "fsdp": True, "pipeline_schedule": "zero-bubble"} | STREAMED),
    ("dense", LOWER, {"pp": 4, "pipeline_schedule": "varuna", "micro_batch_size": 2}),
    ("dense", LOWER, {"pp": 2, "tp": 2, "pipeline_schedule": "interleaved", "sequence_parallel": True}),
    ("dense", ["layers.1-2.*", "*.query.*"], {"pp": 2, "zero_stage": 2, "optimizer": "muon"}),
    ("dense", ["layers.*"], {"tp": 4, "optimizer": "lamb"}),
    ("gpt2", ["*", "!head.weight"], {"pp": 2, "fsdp": True, "recompute_granularity": "full"} | STREAMED),
    ("gpt2", ["*", "!*.key.bias", "!*.value.bias"], {"cp": 2, "use_distributed_optimizer": True}),
    ("mixture", ["*.router.*", "layers.0.*", "embedding.*"], {"ep": 2, "pp": 2, "fsdp": True}),
    ("mixture", ["*.experts.*"], {"ep": 4, "micro_batch_size": 1, "moe_aux_loss_samples": 1}),
    ("lora", ["layers.0-1.*", "*.query.lora_a"], {"pp": 2, "fsdp": True}),
]


@pytest.mark.slow
def test_the_layout_does_not_show():
    configs = [
        MODELS[model] | {"freeze": patterns, "optimizer": layout.get("optimizer", "adam")}
        for model, patterns, layout in CASES
    ]
    for config, found in zip(configs, run_all(4, [config | case[2] for config, case in zip(configs, CASES)])):
        expected = run(config)
        assert_same_steps(found.steps, expected.steps)
        torch.testing.assert_close(found.tensors(), expected.tensors(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_task_freezes_its_weights_and_its_running_statistics():
    flags = {"freeze": ["0.*", "1.*"], "ema_decay": 0.5}
    (before,), (after,) = (run_tasks(1, [(normed_task, flags | {"train_iters": steps})]) for steps in (1, 3))
    start, end = before.tensors(), after.tensors()
    frozen = {name for name in start if name.startswith(("0.", "1."))}
    assert {name for name in start if torch.equal(start[name], end[name])} == frozen
    assert end["1.num_batches_tracked"] == 0 and "ema/4.weight" in end and "exp_avg/0.weight" not in end
    assert "valid_ema_loss" in after.validations[-1]


@pytest.mark.slow
def test_a_tasks_layout_does_not_show():
    flags = {"freeze": ["0.*", "1.*", "8.weight"], "ema_decay": 0.5, "micro_batch_size": 4}
    (found,), (expected,) = (run_tasks(n, [(normed_task, flags | {"pp": pp})]) for n, pp in ((4, 4), (1, 1)))
    assert_same_steps(found.steps, expected.steps)
    torch.testing.assert_close(found.tensors(), expected.tensors(), rtol=1e-3, atol=1e-4)
