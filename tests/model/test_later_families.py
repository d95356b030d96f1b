"""The later families against transformers: their files, loss, gradients and greedy tokens.

A model joins through `LATER` or `VARIANTS` in tests/support/models.py. Two starts of processes train them all.
"""

import copy
import dataclasses
import functools

import pytest
import torch
import transformers
from safetensors.torch import load_file

import anyshard
from anyshard import Generator, Request, Sampling
from anyshard.checkpoint.huggingface.read import huggingface_assets, open_huggingface
from anyshard.checkpoint.huggingface.write import write_huggingface
from anyshard.model.tensors import model_tensors
from tests.checkpoint.test_huggingface import TOKENS, assert_identical, load_strictly
from tests.model.test_families import (
    ONE_STEP,
    RANDOM_TOKENS,
    SPLIT,
    TEXTS,
    first_samples,
    reference,
    reference_step,
    write_records,
)
from tests.support import insides
from tests.support.generation import REQUESTS, assert_greedy
from tests.support.models import LATER, VARIANTS, save_tiny_model
from tests.support.runs import join_boxes, read_steps

EACH = pytest.mark.parametrize("name", [*LATER, *(pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a model of transformers, and the folder that it has saved itself to."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return save_tiny_model(name, folder), folder

    return save


def flags_of(folder):
    return ONE_STEP | RANDOM_TOKENS | {"hf_model": str(folder)}


def one_step_each(configs):
    """Return each step's record and this rank's gradients. A model that fails alike on all ranks fails alone."""
    results = []
    for config in configs:
        records = []
        try:
            with anyshard.Trainer(config, [lambda _, record, records=records: records.append(record)]) as trainer:
                trainer.train()
                results.append((next(record for record in records if "loss" in record), insides.gradients(trainer)))
        except anyshard.InputError as error:
            results.append((str(error), []))
    return results


@pytest.fixture(scope="module")
def trained(request, saved):
    """For each model whose test is selected, and each layout: the step's record and its whole gradients."""
    tests = [item for item in request.session.items if item.module is request.module and "trained" in item.fixturenames]
    by_processes, steps = {4: {}, 2: {}}, {}
    for name in (item.callspec.params["name"] for item in tests):
        flags, odd = flags_of(saved(name)[1]), list(LATER | VARIANTS).index(name) % 2 == 1
        by_processes[4][name, "split"] = flags | SPLIT | {"sequence_parallel": odd}
        experts = {"ep": 2} if huggingface_assets(flags["hf_model"])[0].experts else {}
        # Two processes cost a third as much. On four, each expert has two replicas to be sharded over.
        by_processes[2 if name in LATER else 4][name, "sharded"] = flags | {"zero_stage": 3, **experts}
    for processes, configs in by_processes.items():
        by_rank = anyshard.spawn(one_step_each, processes, list(configs.values())) if configs else []
        for case, results in zip(configs, zip(*by_rank)):
            steps[case] = results[0][0], join_boxes([box for _, boxes in results for box in boxes])
    return steps


@EACH
def test_loss_and_gradients_match_at_tp2_pp2_and_at_ep2_with_zero3(saved, trained, tmp_path, name):
    model, folder = saved(name)
    loss, _, stored = reference_step(copy.deepcopy(model), flags_of(folder), tmp_path)
    expected = {key: stored.read(key) for key, spec in model_tensors(stored.architecture).items() if spec.trainable}
    norm = torch.stack([gradient.double().norm() for gradient in expected.values()]).norm().item()
    for layout in ("split", "sharded"):
        step, gradients = trained[name, layout]
        assert isinstance(step, dict), step
        assert (step["loss"], step["grad_norm"]) == pytest.approx((loss, norm), rel=1e-4), layout
        assert gradients.keys() == expected.keys()
        for key, wanted in expected.items():
            assert (gradients[key] - wanted).norm() <= 1e-4 * (wanted.norm() + norm / 100), (layout, key)


@EACH
def test_import_then_export_changes_no_bit(saved, tmp_path, name):
    model, folder = saved(name)
    source = open_huggingface(str(folder))
    assert huggingface_assets(str(folder))[0] == source.architecture
    # Without the source's config.json, the architecture alone must give the same model.
    write_huggingface(dataclasses.replace(source, assets={}), tmp_path / "out")
    assert_identical(load_file(tmp_path / "out" / "model.safetensors"), load_file(folder / "model.safetensors"))
    exported = load_strictly(tmp_path / "out")
    assert type(exported) is type(model)
    with torch.no_grad():
        assert torch.equal(exported(TOKENS).logits, model(TOKENS).logits)


@EACH
def test_greedy_tokens_and_log_probs_are_those_of_transformers(saved, name):
    model, folder = saved(name)
    with Generator.from_flags({"hf_model": str(folder)}) as generator:
        assert_greedy(model, REQUESTS[:3], generator.generate(REQUESTS[:3], Sampling(temperature=0)))


@pytest.mark.slow
def test_a_real_mixture_matches_transformers_at_ep2_with_zero3(tmp_path):
    """It takes about 17 GiB of memory."""
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    flags = ONE_STEP | {"hf_model": name, "optimizer": "sgd", "metrics_file": tmp_path / "metrics.jsonl"}
    flags["data_path"] = write_records(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
    anyshard.train(flags | {"ep": 2, "fsdp": True})
    (step,) = read_steps(flags["metrics_file"])
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
    # Its pad token is also its end token, whose row anyshard trains wherever it is an input.
    model.get_input_embeddings().padding_idx = None
    loss, _ = reference(model, first_samples(flags))
    loss.backward()
    norm = torch.stack([parameter.grad.double().norm() for parameter in model.parameters()]).norm()
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    model.zero_grad()
    with Generator.from_flags({"hf_model": name}) as generator:
        requests = [Request(tuple(generator.tokenizer.encode("The capital of France is")), max_new_tokens=3)]
        assert_greedy(model, requests, generator.generate(requests, Sampling(temperature=0)))
