"""Multi-token prediction equals a plain implementation from transformers' layers, under every layout."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import anyshard
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.cost.machine import Speeds
from anyshard.data.microbatch import collate
from anyshard.data.sample import Row, Sample
from anyshard.errors import InputError
from anyshard.model.depths import weights_by_depth
from anyshard.model.transformer import Transformer
from anyshard.planner.choice import Recompute, stages_of
from anyshard.planner.memory import rank_elements
from tests.support import insides
from tests.support.models import save_tiny_model
from tests.support.runs import AWKWARD, GPT2, assert_identical, assert_same_steps, run, run_all
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer

DEPTHS = AWKWARD | {"num_layers": 2, "mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.7, "train_iters": 2}
DEPTHS |= {"untie_embeddings_and_output_weights": True, "eval_interval": 1, "eval_iters": 1, "split": "9,1,0"}
EXPERTS = {"num_experts": 3, "moe_router_load_balancing_type": ["seq_aux_loss", "global_aux_loss"]}
EXPERTS |= {"moe_aux_loss_coeff": [0.1, 0.2], "moe_z_loss_coeff": 0.01}
_BLOCK = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{ours: f"self_attn.{ours[0]}_proj" for ours in ("query", "key", "value")},
    "attention_output": "self_attn.o_proj",
    **{ours: f"mlp.{ours}_proj" for ours in ("gate", "up", "down")},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("depths"), random.Random(0)

    def words(most):
        return " ".join(draw.choices(["the", "an", "in", "her", "a", "thin"], k=draw.randint(1, most)))

    makers = {
        "text": lambda: {"text": words(6)},
        "pairs": lambda: {"prompt": words(2), "completion": words(3)},
        "preferences": lambda: {"prompt": words(2), "chosen": words(2), "rejected": "no " + words(2)},
    }
    for name, make in makers.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(make()) + "\n" for _ in range(60)))
    return folder


class PlainDepth(nn.Module):
    def __init__(self, model, weights, prefix):
        super().__init__()
        config, norm = model.config, type(model.model.norm)
        self.block = type(model.model.layers[0])(config, 0)
        self.merge = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        for name in ("embedding_norm", "hidden_norm", "final_norm"):
            setattr(self, name, norm(config.hidden_size, config.rms_norm_eps))
        own = {name: module for name, module in self.named_children() if name != "block"}
        own |= {ours: self.block.get_submodule(theirs) for ours, theirs in _BLOCK.items()}
        self.by_name = {f"{prefix}{name}.weight": module.weight for name, module in own.items()}
        for name, weight in self.by_name.items():
            weight.data = weights.read(name)

    def forward(self, hidden, embedded, rotation):
        x = self.merge(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=-1))
        mask = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
        return self.final_norm(self.block(x, attention_mask=mask, position_embeddings=rotation))


def plain_losses(model, depths, rows):
    """Every segment goes through alone. Inputs, labels and weights move left and are filled with 0, as in Megatron."""
    totals, counts = [0] * (1 + len(depths)), [0] * (1 + len(depths))
    for row in rows:
        for segment in set(row.segment_ids.tolist()) - {0}:
            arrays = (row.position_ids, row.tokens, row.labels, row.loss_weights)
            positions, *shifting = (torch.tensor(array[row.segment_ids == segment])[None] for array in arrays)
            hidden = model.model(shifting[0], position_ids=positions).last_hidden_state
            for number, depth in enumerate([None, *depths]):
                if depth:
                    shifting = [F.pad(each[:, 1:], (0, 1)) for each in shifting]
                    embedded = model.model.embed_tokens(shifting[0])
                    hidden = depth(hidden, embedded, model.model.rotary_emb(hidden, positions))
                _, labels, weights = shifting
                losses = F.cross_entropy(model.lm_head(hidden)[0], labels[0], reduction="none")
                totals[number] += (losses * weights[0]).sum()
                counts[number] += weights.sum()
    return [total / count for total, count in zip(totals, counts)]


@pytest.mark.parametrize(
    ("name", "data", "flags"),
    [
        ("llama3", "text", {}),
        ("llama", "text", {"reset_attention_mask": True, "reset_position_ids": True, "eod_mask_loss": True}),
        ("llama3", "pairs", {}),
    ],
)
def test_losses_and_gradients_match_a_plain_implementation(files, tmp_path, name, data, flags):
    model = save_tiny_model(name, tmp_path, vocab_size=VOCAB_SIZE, num_hidden_layers=1)
    write_tokenizer(tmp_path)
    config = {"hf_model": tmp_path, "data_path": files / f"{data}.jsonl", "seq_length": 24, "quiet": True, **flags}
    config |= {"global_batch_size": 3, "micro_batch_size": 2, "train_iters": 1, "lr": 1e-3, "init_method_std": 0.2}
    config |= {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.6, "clip_grad": 0, "device": "cpu"}
    with anyshard.Trainer(config) as trainer:
        plan, record = insides.plan_of(trainer), trainer.step()
        gradients = {name: torch.from_numpy(values) for name, _, values in insides.gradients(trainer)}
        rows = [plan.data.train[number].rows[0] for number in range(3)]
    assert (max(row.segment_ids.max() for row in rows) > 1) == (data == "pairs" or bool(flags))
    depths = [PlainDepth(model, plan.source, f"layers.{layer}.") for layer in (1, 2)]
    losses = plain_losses(model, depths, rows)
    (losses[0] + 0.6 * (losses[1] + losses[2]) / 2).backward()
    reported = [record[key] for key in ("loss", "mtp_1_loss", "mtp_2_loss")]
    assert reported == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    expected = depths[0].by_name | depths[1].by_name
    expected |= {"embedding.weight": model.model.embed_tokens.weight, "final_norm.weight": model.model.norm.weight}
    for name, weight in expected.items():
        torch.testing.assert_close(gradients[name], weight.grad, rtol=1e-3, atol=1e-5, msg=name)
    everything = [weight.grad for part in (model, *depths) for weight in part.parameters()]
    assert record["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(everything).item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_a_depth_never_sees_its_label_or_leaves_its_segment(seed):
    draw, rows = np.random.default_rng(seed), []
    for _ in range(3):
        segments = np.sort(draw.integers(1, 4, 12))
        prefix = np.arange(12) - segments.searchsorted(segments) < draw.integers(0, 4, 4)[segments]
        weights = draw.integers(0, 3, 12).astype(np.float32)
        rows.append(Row(segments, segments, weights, segments, np.arange(12), prefix))
    batch = collate([Sample((row,)) for row in rows], range(3))
    found = weights_by_depth(batch, 3)
    assert found[0].tolist() == batch.weights.tolist()
    for depth in (1, 2, 3):
        for index, label_at in enumerate(batch.scored.tolist()):
            start, prefix_stop, _ = batch.segment_spans[label_at].tolist()
            last_input = max(label_at - depth, prefix_stop - 1) + depth
            fair = label_at - depth >= start and last_input <= label_at
            assert found[depth, index] == batch.weights[index].item() * fair


def assert_same_run(got, expected):
    assert_same_steps(got.steps, expected.steps)
    terms = [key for key in expected.steps[0] if key.endswith("_loss") or key.startswith("expert_load")]
    assert {"mtp_1_loss", "mtp_2_loss"} <= set(terms)
    for key in terms:
        assert got.column(key) == pytest.approx(expected.column(key), rel=1e-4), key
    losses = [[record["valid_loss"] for record in each.validations] for each in (got, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0]
    assert got.tensors().keys() == expected.tensors().keys()


def check_layouts(processes, model, layouts):
    expected = run(model)
    for layout, got in zip(layouts, run_all(processes, [model | layout for layout in layouts])):
        try:
            assert_same_run(got, expected)
        except AssertionError as error:
            error.add_note(str(layout))
            raise


def test_two_ranks_give_the_run_of_one():
    layouts = [
        {"tp": 2, "sequence_parallel": True, "recompute_granularity": "full"},
        {"pp": 2, "pipeline_schedule": "zero-bubble", "layer_split": [2, 0], "micro_batch_size": 2},
        {"cp": 2, "zero_stage": 3, "micro_batch_size": 3},
        {"overlap_grad_reduce": True, "ddp_bucket_size": 500, "micro_batch_size": 1},
    ]
    check_layouts(2, DEPTHS, layouts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        DEPTHS,
        DEPTHS | GPT2 | {"num_layers": 2, "train_iters": 2, "untie_embeddings_and_output_weights": False},
        DEPTHS | EXPERTS | {"moe_layer_freq": "[0,1]"},
        DEPTHS | {"seq_length": 2, "lima_dropout": True, "hidden_dropout": 0.6},
    ],
    ids=["untied", "tied", "experts", "rows shorter than the depths"],
)
def test_four_ranks_give_the_run_of_one(model):
    layouts = [
        {"tp": 2, "pp": 2, "pipeline_schedule": "varuna", "recompute_granularity": "selective", "ep": 2},
        {"pp": 2, "zero_stage": 2, "pipeline_schedule": "zero-bubble", "keep_gathered": False, "micro_batch_size": 1},
        {"pp": 2, "zero_stage": 3, "recompute_granularity": "full", "keep_gathered": False, "ep": 2},
        {"zero_stage": 3, "shard_size": 2, "activation_cpu_offload": True, "micro_batch_size": 1},
        {"cp": 4, "use_distributed_optimizer": True, "overlap_param_gather": True, "micro_batch_size": 1},
        {"tp": 2, "cp": 2, "sequence_parallel": True, "zero_stage": 3, "recompute_granularity": "full"}
        | {"recompute_method": "block", "recompute_num_layers": 3},
    ]
    check_layouts(4, model, layouts)


@pytest.mark.slow
def test_bitwise_runs_are_identical():
    model = DEPTHS | {"bitwise": True, "micro_batch_size": 2}
    expected = run(model)
    for got in run_all(2, [model | {"pp": 2, "layer_split": [2, 0]}, model | {"zero_stage": 3}]):
        assert got.column("mtp_2_loss") == expected.column("mtp_2_loss")
        assert_identical(got.tensors(), expected.tensors())


def test_validation_does_not_run_the_depths():
    with anyshard.Trainer(DEPTHS) as trainer, anyshard.Trainer(DEPTHS | {"mtp_num_layers": 0}) as plain:
        calls = []
        insides.engine_of(trainer).staged.stages[0].depths.register_forward_pre_hook(lambda *_: calls.append(1))
        assert trainer.evaluate() == plain.evaluate() and not calls
        assert trainer.step()["loss"] == pytest.approx(plain.step()["loss"], rel=1e-6) and calls


@pytest.mark.parametrize("tied", [False, True])
def test_the_planner_counts_what_each_rank_holds_and_moves_layers_away(tied):
    a = Architecture(8, 64, 256, 4, 4, 16, 300, 32, tied=tied, prediction_depths=2, prediction_loss=0.1)
    model, plain = Transformer(a, 32), Transformer(a.trunk, 32)
    costs = model.costs(Speeds(1e12, 1e11, 1e-6), True, 1, False, [1])
    for pp in (1, 2, 3):
        layout = model.layout(ParallelConfig(pipeline_model_parallel_size=pp), pp)
        stages = stages_of(costs, layout.layer_split, 1, Recompute())
        for rank in range(pp):
            held = sum(spec.numel for spec in model.tensors().values() if rank in spec.holders(layout))
            assert rank_elements(costs, stages[rank::pp], pp)[0] == held
    config = ParallelConfig(pipeline_model_parallel_size=2)
    assert (plain.layout(config, 2).layer_split, model.layout(config, 2).layer_split) == ((4, 4), (6, 2))


@pytest.mark.slow
def test_the_operations_that_depths_add_are_counted():
    counted, stated = [], []
    for depths in (0, 2):
        with anyshard.Trainer(
            DEPTHS | {"mtp_num_layers": depths, "kernels": "reference", "global_batch_size": 1}
        ) as trainer:
            with FlopCounterMode(display=False) as counter:
                tokens = trainer.step()["tokens"]
            counted.append(counter.get_total_flops() / tokens)
            stated.append(insides.plan_of(trainer).model.flops_per_token)
    # The counter sees attention's masked half too.
    assert stated[1] / stated[0] == pytest.approx(counted[1] / counted[0], rel=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mtp_num_layers": None}, "no effect without --mtp-num-layers"),
        ({"mtp_loss_scaling_factor": 0}, "would learn nothing"),
        ({"objective": "masked-lm", "position_embedding_type": "learned_absolute"}, "needs a decoder"),
    ],
)
def test_depths_that_could_not_learn_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        anyshard.Trainer(DEPTHS | flags)
