"""A class of transformers under tensor parallelism, against the class itself in one process."""

import functools
import traceback

import pytest
import torch

import anyshard
from anyshard.comm.mesh import Mesh
from anyshard.config.hosted import Hosted
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import InputError
from anyshard.kernels.choice import choose_kernels
from anyshard.layout.boxes import Box
from anyshard.layout.specs import tied_ranks
from anyshard.model.hosted.anatomy import anatomy_of
from anyshard.model.hosted.probes.manner import batch_of
from anyshard.model.hosted.probes.tensor_parallel import proven_splits
from anyshard.model.hosted.tensor_parallel import ClassSplit
from anyshard.state.parameters import Parameters
from tests.support.hosted import decoder_types, tiny_config, tiny_model
from tests.support.hosted_steps import CPU, assert_same_step, examples_of, hosted_model, our_step, their_step

DROPPING = {"attention_dropout": 0.3}


def split_step(module, model, examples, ranks, training):
    """Return the loss, and for each tensor this rank's boxes of its gradient."""
    config = ParallelConfig(tensor_model_parallel_size=ranks)
    layout = model.layout(config, ranks)
    mesh = Mesh(layout, CPU, tied_ranks=tied_ranks(model.tensors().values(), layout))
    staged = model.build(mesh, config, choose_kernels(model.demands(), CPU, config))
    parameters = Parameters(staged.units, mesh, staged.weight_dtype, config, True, staged.weight_gradients)
    state, weights = module.state_dict(), anatomy_of(model.hosted).weights
    for name, box, tensor in parameters.resident(optimizer=False):
        whole = state[weights[name].paths[0]]
        tensor.copy_(whole[box.within(Box.whole(whole.shape))])
    parameters.begin_step(1)
    batch = batch_of(examples)
    loss = staged.stages[0].train(training)(None, batch).cross_entropy(batch.weights)
    loss.backward()
    staged.weight_gradients.run()
    parameters.finish_gradients()
    mesh.close()
    return loss.item(), [held for b in parameters.trainable for held in b.cut(b.own_gradients, b.updated)]


def compared(model_type, changes, ranks):
    """Return the modules that were split, each with whether its heads or channels were dealt out."""
    module, examples = tiny_model(model_type, **changes), examples_of(9, 5)
    try:
        model = hosted_model(module)
    except InputError:
        return None
    if model.largest_tp < ranks:
        return None
    loss, boxes = split_step(module, model, examples, ranks, training=bool(changes))
    expected = our_step(module, model, examples, training=True) if changes else their_step(module, model, examples)
    gradients = {name: gradient.clone() for name, gradient in expected[1].items()}
    for name, box, part in boxes:
        shape = model.tensors()[name].shape
        gradients.setdefault(name, torch.zeros(shape))[box.within(Box.whole(shape))] = part
    assert {name for name, _, _ in boxes} >= expected[1].keys()
    assert_same_step((loss, gradients), expected, 3e-4)
    proven = proven_splits(model.hosted, 32, ranks)
    return {path.rpartition(".")[2]: "" in each.way.splits for path, each in proven.items()}


def compare_each(cases, ranks):
    results = []
    for model_type, changes in cases:
        try:
            results.append(compared(model_type, changes, ranks))
        except AssertionError:
            results.append(traceback.format_exc())
    return results


def on_ranks(cases, ranks):
    results = anyshard.spawn(compare_each, ranks, cases, ranks)
    failures = {case[0]: each for own in results for case, each in zip(cases, own) if isinstance(each, str)}
    assert not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())
    return results[0]


def test_keys_that_layers_share_and_a_sum_that_the_class_changes_in_place():
    gemma, llama = on_ranks([("gemma3n_text", {}), ("llama4_text", {})], 2)
    assert gemma["mlp"] and not gemma.get("self_attn")
    assert llama["self_attn"] and llama["shared_expert"]


@pytest.mark.slow
def test_uneven_heads_more_ranks_than_key_value_heads_and_dropout():
    six = {"num_attention_heads": 6, "hidden_size": 48}
    cases = [("qwen3", six | DROPPING), ("qwen3_moe", {}), ("phi3", DROPPING), ("olmo2", {}), ("deepseek_v3", {})]
    qwen3, mixture, phi3, olmo2, deepseek = on_ranks(cases, 3)
    assert qwen3 == {"self_attn": True, "mlp": True} and mixture["self_attn"] and deepseek["self_attn"]
    assert phi3 == {"self_attn": False, "mlp": False} and olmo2 == {"self_attn": False, "mlp": True}


@pytest.mark.slow
def test_every_type_that_declares_a_plan():
    types = [name for name in decoder_types() if tiny_config(name).get_text_config().base_model_tp_plan]
    types.remove("gemma3n")  # Its vision tower needs timm, and gemma3n_text is the same text model.
    # The labels are the inputs, which a tied MiniCPM3 predicts so well that its loss is all rounding.
    changes = {"minicpm3": {"tie_word_embeddings": False}}
    results = dict(zip(types, on_ranks([(name, changes.get(name, {})) for name in types], 2)))
    assert sum(bool(each) for each in results.values()) > 0.9 * len(types)


def test_a_rank_s_part_of_an_expert_stays_aligned_for_grouped_products():
    model = hosted_model(tiny_model("qwen3_moe", moe_intermediate_size=20))
    spec = ClassSplit(model.architecture, 32, 2).specs(model.tensors())["layers.1.mlp.experts.down_proj"]
    layout = model.layout(ParallelConfig(tensor_model_parallel_size=2), 2)
    assert sorted(spec.box(layout, layout.coordinate(rank)).size[2] for rank in range(2)) == [8, 12]


def test_a_plan_that_names_nothing_in_the_blocks_is_not_offered():
    assert hosted_model(tiny_model("gpt_oss")).largest_tp == 1


@functools.cache
def mixture():
    return hosted_model(tiny_model("qwen3_moe"))


def test_heads_and_stacked_experts_are_dealt_out_and_norms_between_get_a_summed_gradient():
    specs = ClassSplit(mixture().architecture, 32, 2).specs(mixture().tensors())
    axes = {name.removeprefix("layers.1."): spec.split_axis for name, spec in specs.items()}
    assert [axes[f"self_attn.{name}_proj.weight"] for name in "qkvo"] == [0, 0, 0, 1]
    assert (axes["mlp.experts.gate_up_proj"], axes["mlp.experts.down_proj"], axes["mlp.gate.weight"]) == (1, 2, None)
    assert {name.split(".", 2)[2] for name, spec in specs.items() if spec.partial} == {
        "self_attn.q_norm.weight",
        "self_attn.k_norm.weight",
    }


def test_a_wrong_plan_is_not_followed():
    """Normed over all heads at once, this class's queries cannot be dealt out."""
    plan = {f"layers.*.self_attn.{name}_proj": "rowwise" if name == "o" else "colwise" for name in "qkvo"}
    proven = proven_splits(Hosted(tiny_config("olmo2").to_dict() | {"base_model_tp_plan": plan}), 32, 2)
    assert len(proven) == 4 and all(split.whole for each in proven.values() for split in each.way.splits.values())
