"""Requests that join and leave, over a cache that is shared, runs out and is given back."""

import dataclasses
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import anyshard
from anyshard import Generator, InputError, Request, Sampling
from anyshard.errors import TrainingError
from anyshard.inference import decoding
from anyshard.inference.batching import Scheduler
from anyshard.inference.capacity import Budget, Capacity
from anyshard.model.embedding import Embedding
from tests.support.generation import assert_greedy
from tests.support.graphs import Tape, TapeRecorder, record_with, without_graphs_but_static
from tests.support.models import save_tiny_model

GREEDY = Sampling(temperature=0)
# Rows that each outgrow a block or two, and share a start or do not.
GROWING = [Request([first, *range(3, 3 + length)], 0, new) for first, length, new in
           [(1, 13, 22), (2, 14, 20), (1, 13, 5), (7, 3, 30), (2, 20, 14), (9, 0, 18)]]  # fmt: skip
# Six blocks of the tiny Llama's three layers.
TIGHT = {"cache_gib": 6 * 16 * 3 * 2 * 2 * 8 * 4 / 2**30}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, known = tmp_path_factory.mktemp("models"), {}

    def of(name):
        known[name] = known.get(name) or save_tiny_model(name, root / name)
        return str(root / name), known[name]

    return of


@pytest.fixture
def fed(monkeypatch):
    counts, embed = [], Embedding.forward
    monkeypatch.setattr(Embedding, "forward", lambda e, b, *more: counts.append(len(b.tokens)) or embed(e, b, *more))
    return counts


def drain(session):
    done = {}
    while session.pending:
        done |= session.advance()
    return done


def converse(own, sampling=GREEDY, release=False):
    """Give each request a second turn as soon as its first has ended. Returns all requests and their completions."""
    session, requests, done = own.session(sampling), list(GROWING), {}
    for request in GROWING:
        session.submit(request)
    while session.pending:
        for ticket, completion in session.advance().items():
            done[ticket] = completion
            if ticket < len(GROWING):
                requests.append(Request([*requests[ticket].tokens, *completion.tokens, 50, 51], ticket, 6))
                session.submit(requests[-1])
        if release:
            own.release()
    session.close()
    return requests, [done[ticket] for ticket in range(len(requests))]


def chosen_experts(model, request, completion):
    chosen = []
    routers = [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]
    hooks = [router.register_forward_hook(lambda _, __, result: chosen.append(result[-1])) for router in routers]
    with torch.no_grad():
        model(torch.tensor([[*request.tokens, *completion.tokens[:-1]]]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, dim=1).sort().values.tolist()


def assert_routed(model, requests, completions):
    for request, completion in zip(requests, completions, strict=True):
        assert completion.routing.dtype == np.int16
        assert np.sort(completion.routing).tolist() == chosen_experts(model, request, completion)


def converse_under_pressure(cases):
    results = []
    for flags, static in cases:
        with (
            Generator.from_flags(flags | {"threads": 1}) as own,
            mock.patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt,
        ):
            if static:
                without_graphs_but_static(own)
            results.append((*converse(own, dataclasses.replace(GREEDY, record_routing=True)), preempt.call_count))
    return results


@pytest.mark.parametrize(
    ("processes", "layouts"),
    [
        (2, [("llama", {"tp": 2}, True), ("qwen3-moe", {"pp": 2}, False), ("llama", {}, False)]),
        pytest.param(
            4,
            [
                ("qwen3-moe", {"tp": 2, "pp": 2}, True),
                ("qwen3-moe", {"pp": 2}, False),
                ("llama", {"tp": 2, "pp": 2, "layer_split": [0, 1, 1, 1]}, True),
                ("deepseek-dense", {"tp": 2}, False),
                ("gpt-oss", {"tp": 4}, False),
                ("deepseek-v3", {"tp": 2, "pp": 2}, True),
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["2", "4"],
)
def test_under_pressure_every_layout_gives_the_turns_of_transformers(saved, processes, layouts):
    cases = [({"hf_model": saved(name)[0], "cache_gib": 0, **flags}, static) for name, flags, static in layouts]
    by_rank = anyshard.spawn(converse_under_pressure, processes, cases)
    for number, (name, _, _) in enumerate(layouts):
        requests, completions, _ = by_rank[0][number]
        assert all(results[number][:2] == (requests, completions) for results in by_rank)
        assert sum(results[number][2] for results in by_rank) > 0
        assert_greedy(saved(name)[1], requests, completions)
        if name == "qwen3-moe":
            assert_routed(saved(name)[1], *by_rank[-1][number][:2])


@pytest.mark.slow
def test_so_do_recurrent_layers_whose_rows_are_sent_back(saved):
    folder, model = saved("qwen3.5")
    cases = [({"hf_model": folder, **flags}, static) for flags, static in [({"tp": 2}, True), ({"pp": 2}, False)]]
    for requests, completions, preempted in anyshard.spawn(converse_with_few_blocks, 2, cases)[0]:
        assert preempted > 0
        assert_greedy(model, requests, completions)


def converse_with_few_blocks(cases):
    """A small --cache-gib would leave the states room for only one row, which is never sent back."""
    with mock.patch.object(Budget, "capacity", return_value=Capacity(rows=3, blocks=5, snapshots=2)):
        return converse_under_pressure(cases)


def test_the_cache_stays_within_its_limit(saved, monkeypatch):
    sizes, run = [], decoding.Decoder.run
    monkeypatch.setattr(decoding.Decoder, "run", lambda d, *more: (run(d, *more), sizes.append(d.nbytes))[0])
    with Generator.from_flags({"hf_model": saved("llama")[0], **TIGHT}) as own:
        assert_greedy(saved("llama")[1], *converse(own))
    # Block 0 comes on top.
    assert max(sizes) == TIGHT["cache_gib"] * 2**30 * 7 / 6


@pytest.mark.parametrize(("name", "again"), [("llama", 0), ("qwen3.5", 5)])
def test_the_next_turn_computes_only_what_is_new(saved, fed, name, again):
    with Generator.from_flags({"hf_model": saved(name)[0]}) as own:
        session, first = own.session(GREEDY), Request(list(range(35)), 0, 5)
        session.submit(first)
        reply = drain(session)[0]
        session.submit(Request(list(range(60, 100)), 0, 2))
        drain(session)
        fed.clear()
        session.submit(second := Request([*first.tokens, *reply.tokens, 50, 51], 0, 2))
        assert_greedy(saved(name)[1], [second], [drain(session)[2]])
    # Recurrent states are kept at the end of a prompt, so the reply is read again.
    assert fed == [3 + again, 1]


def test_later_turns_go_to_the_replica_that_has_their_start():
    from anyshard.inference.replicas import ReplicatedSession, _prefix_hashes

    session = ReplicatedSession(None, mock.Mock(**{"batch.size": 3, "host.size": 1}), None, GREEDY, None)
    prompts = [[8, 1], [1, 2, 3, 4], [7, 1], [8, 1], [7, 1], [1, 2, 3, 5]]
    session._rows = {ticket: mock.Mock(ticket=ticket, tokens=tokens) for ticket, tokens in enumerate(prompts)}
    session._homes = {list(_prefix_hashes([1, 2, 3]))[-1]: [2, 2]}
    assert session._share_out() == {1: 2, 5: 2, 2: 0, 4: 0, 0: 1, 3: 1}


def test_a_release_frees_the_cache_and_changes_no_token(saved):
    folder, model = saved("qwen3-next")
    with Generator.from_flags({"hf_model": folder}) as own:
        assert_greedy(model, *converse(own, release=True))
        session = own.session(GREEDY)
        session.submit(GROWING[0])
        session.advance()
        tensors = [weakref.ref(tensor) for tensor in session._replica.cache.tensors.values()]
        gc.disable()
        try:
            session.release()
            assert tensors and not any(tensor() is not None for tensor in tensors) and not session._replica.nbytes
        finally:
            gc.enable()


def test_requests_are_cancelled_and_new_weights_empty_the_cache(saved, fed):
    folder, model = saved("llama")
    with Generator.from_flags({"hf_model": folder, "max_batch_size": 2}) as own:
        session = own.session(GREEDY)
        assert [session.submit(request) for request in GROWING[:4]] == [0, 1, 2, 3] and session.advance().keys() == {2}
        for ticket in (0, 2, 3, 3):
            session.cancel(ticket)
        with pytest.raises(InputError, match="prompt 5 has no tokens"):
            session.submit(Request([]))
        (ticket, completion), *others = drain(session).items()
        assert (ticket, others, session.advance()) == (1, [], {})
        assert_greedy(model, GROWING[1:2], [completion])
        session.submit(GROWING[1])
        with own.updating(), pytest.raises(TrainingError, match="no whole set of weights"):
            session.advance()
        fed.clear()
        assert drain(session)[4].tokens == completion.tokens and fed[0] == len(GROWING[1].tokens)
        session.close()
        with pytest.raises(InputError, match="closed"):
            session.submit(GROWING[0])


@pytest.mark.parametrize(
    "name",
    ["mistral", "qwen3.5", *(pytest.param(n, marks=pytest.mark.slow) for n in ("bloom", "gemma2", "deepseek-dense"))],
)
def test_graphs_that_are_replayed_give_the_tokens_of_transformers(saved, name, monkeypatch, recwarn):
    recorder, (folder, model) = record_with(TapeRecorder(), monkeypatch), saved(name)
    with Generator.from_flags({"hf_model": folder, "max_batch_size": 4}) as own:
        own.generate([Request([1])], Sampling(1))
        recorder.tapes.clear()
        assert_greedy(model, *converse(own))
    assert sum(tape.replays for tape in recorder.tapes) > 20 and not recwarn.list


def test_tokens_drawn_ahead_of_the_host_are_those_of_one_pass_at_a_time(saved, monkeypatch):
    steps, next_step = [], Scheduler.next_step
    monkeypatch.setattr(Scheduler, "next_step", lambda *given: steps.append(next_step(*given)) or steps[-1])
    folder, model = saved("qwen3-moe")
    warm = Sampling(temperature=0.8, top_p=0.9, stop_ids=range(0, 131, 12), record_routing=True)
    requests = [Request(request.tokens, seed, 25) for seed, request in enumerate(GROWING)]
    with Generator.from_flags({"hf_model": folder}) as own:
        expected = own.generate(requests, warm)
        without_graphs_but_static(own)
        found = own.generate(requests, warm)
    assert [(c.tokens, c.finished_by) for c in found] == [(c.tokens, c.finished_by) for c in expected]
    assert max(step.repeats for step in steps if step) == 8 and "stop" in {c.finished_by for c in found}
    assert_routed(model, requests, found)


def refuse(tape, *_):
    raise RuntimeError("operation not permitted when stream is capturing\nand more")


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("replay", lambda tape: None, "differs from the plain pass; slower"),
        ("__enter__", refuse, r"cannot be captured \(RuntimeError: operation not permitted when stream is capturing\)"),
    ],
)
def test_faulty_graphs_are_left_out_with_a_warning(saved, monkeypatch, method, fault, message):
    record_with(TapeRecorder(), monkeypatch)
    monkeypatch.setattr(Tape, method, fault)
    with Generator.from_flags({"hf_model": saved("llama")[0]}) as own:
        with pytest.warns(RuntimeWarning, match=message) as warned:
            found = [own.generate(GROWING[2:3], GREEDY) for _ in range(2)]
        assert len(warned) == 1 and found[0] == found[1]
    assert_greedy(saved("llama")[1], GROWING[2:3], found[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bloom", "gemma2", "deepseek-v3", "gpt-oss", "qwen3-next"])
def test_so_do_the_triton_kernels(saved, name, monkeypatch):
    monkeypatch.setitem(decoding._PROMPT_TOKENS_PER_PASS, "cpu", 12)
    requests = [dataclasses.replace(request, max_new_tokens=4) for request in GROWING[:3]]
    with Generator.from_flags({"hf_model": saved(name)[0], "kernels": "triton"}) as own:
        assert not own._setup.kernels.warnings
        without_graphs_but_static(own)
        assert_greedy(saved(name)[1], requests, own.generate(requests, GREEDY))
