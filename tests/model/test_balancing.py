"""The balancing losses, the expert bias and the load, against their formulas on transformers' router logits."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Lora
from anyshard.config.layers import Balancing
from anyshard.layout.grid import Layout
from anyshard.model.balancing import Balancer
from anyshard.state.param import Param
from tests.model.test_families import ONE_STEP, RANDOM_TOKENS, first_samples, stacked
from tests.support.models import save_tiny_model
from tests.support.runs import join_boxes, run

COEFFICIENTS = {"aux_loss": 0.7, "seq_aux_loss": 0.5, "global_aux_loss": 0.9}
ROWS, SET, Z_LOSS, RATE = 6, 3, 0.05, 0.02
# What makes probabilities of each one's logits.
ROUTERS = {
    "mixtral": lambda logits: logits.softmax(-1),
    "deepseek-v3": lambda logits: F.normalize(logits.sigmoid(), p=1, dim=-1),
}


def forward_with_routers(model, flags):
    """Return the loss, and for each expert layer its logits: [rows, length, E] and its choices."""
    rows, seen = [row for sample in first_samples(flags) for row in sample.rows], {}
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):

            def keep(_, inputs, number=number, router=layer.mlp.gate):
                seen[number] = F.linear(inputs[0], router.weight).view(len(rows), -1, len(router.weight)), inputs[1]

            layer.mlp.experts.register_forward_pre_hook(keep)
    logits = model(stacked(rows, "tokens")).logits
    return F.cross_entropy(logits.flatten(0, 1), stacked(rows, "labels").flatten()), seen


def switch_loss(probabilities, top_k, rows_per_set):
    """Megatron's, on micro-batches of that many rows."""
    experts, losses = probabilities.shape[-1], []
    for tokens in (part.flatten(0, 1) for part in probabilities.split(rows_per_set)):
        shares = tokens.topk(top_k).indices.flatten().bincount(minlength=experts) / (len(tokens) * top_k)
        losses.append(experts * shares @ tokens.mean(0))
    return sum(losses) / len(losses)


def assert_gradients(result, model, total, folder):
    total.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder)
    expected = open_huggingface(str(folder))
    for name, gradient in join_boxes(result.gradients).items():
        assert (gradient - expected.read(name)).norm() <= 1e-4 * expected.read(name).norm(), name


@pytest.mark.parametrize(("family", "micro_batch_size"), [("mixtral", 3), ("deepseek-v3", 2)])
def test_the_terms_and_their_gradients_are_megatrons(tmp_path, family, micro_batch_size):
    model, biased = save_tiny_model(family, tmp_path / "model"), family == "deepseek-v3"
    flags = ONE_STEP | RANDOM_TOKENS | {"hf_model": str(tmp_path / "model"), "global_batch_size": ROWS}
    balancing = {"moe_router_load_balancing_type": list(COEFFICIENTS), "moe_aux_loss_coeff": [*COEFFICIENTS.values()]}
    balancing |= {"moe_aux_loss_samples": SET, "moe_z_loss_coeff": Z_LOSS, "micro_batch_size": micro_batch_size}
    result = run(flags | balancing | ({"moe_router_bias_update_rate": RATE} if biased else {}))
    (step,), (loss, seen), top_k = result.steps, forward_with_routers(model, flags), model.config.num_experts_per_tok

    total = loss + Z_LOSS * (z_loss := sum(logits.logsumexp(-1).square().mean() for logits, _ in seen.values()))
    assert (step["loss"], step["router_z_loss"]) == pytest.approx((loss.item(), z_loss.item() / len(seen)), rel=1e-5)
    for (kind, coefficient), rows in zip(COEFFICIENTS.items(), (SET, 1, ROWS)):
        term = sum(switch_loss(ROUTERS[family](logits), top_k, rows) for logits, _ in seen.values())
        assert step[kind.replace("aux", "load_balancing")] == pytest.approx(term.item() / len(seen), rel=1e-5)
        total = total + coefficient * term
    for number, (logits, chosen) in seen.items():
        counts = chosen.flatten().bincount(minlength=logits.shape[-1]).float()
        loads = step[f"expert_load_min/{number}"], step[f"expert_load_max/{number}"]
        assert loads == pytest.approx([load.item() for load in (counts / counts.mean()).aminmax()])
        if biased:
            moved = model.model.layers[number].mlp.gate.e_score_correction_bias + RATE * (counts.mean() - counts).sign()
            assert torch.equal(result.tensors()[f"layers.{number}.router.expert_bias"], moved)
    assert_gradients(result, model, total, tmp_path / "gradients")


def test_output_router_logits_asks_for_the_loss_of_transformers(tmp_path):
    model = save_tiny_model("mixtral", tmp_path / "model", output_router_logits=True, router_aux_loss_coef=0.8)
    flags = ONE_STEP | RANDOM_TOKENS | {"hf_model": str(tmp_path / "model"), "global_batch_size": ROWS}
    result = run(flags | {"moe_aux_loss_samples": SET, "micro_batch_size": 2})
    loss, seen = forward_with_routers(model, flags)
    calls = zip(*(logits.split(SET) for logits, _ in seen.values()))
    term = sum(load_balancing_loss_func(tuple(x.flatten(0, 1) for x in call), 5, 2) for call in calls) * SET / ROWS
    assert result.steps[0]["pooled_load_balancing_loss"] == pytest.approx(term.item(), rel=1e-5)
    assert_gradients(result, model, loss + 0.8 * term, tmp_path / "gradients")


@pytest.mark.parametrize("lora", [None, Lora(2, 4.0)])
def test_a_stored_rate_does_not_move_the_bias_of_a_model_that_got_adapters(tmp_path, lora):
    save_tiny_model("deepseek-v3", tmp_path)
    a = dataclasses.replace(open_huggingface(str(tmp_path)).transformer, balancing=Balancing(bias_rate=RATE), lora=lora)
    balancer, bias = Balancer(a, Mesh(Layout(), torch.device("cpu"))), torch.zeros(a.experts.count)
    balancer.layers[a.expert_layers[0]] = Param(torch.nn.Parameter(bias, False), ())
    balancer.follow(list(range(a.experts.count)) * len(a.expert_layers), updated=True)
    assert bool(bias.any()) == (lora is None)
