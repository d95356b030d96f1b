import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.cli.main import main
from anyshard.data.mixture.megatron_order import GreedyMixture
from anyshard.data.mixture.order import EvenMixture, permuted
from anyshard.data.samples.packing import pack
from anyshard.errors import InputError


def firsts(samples, numbers):
    return [int(samples[number].rows[0].tokens[0]) for number in numbers]


@given(st.integers(1, 200), st.integers(0, 2**40), st.integers(0, 5))
def test_each_epoch_is_a_permutation(size, seed, epoch):
    assert sorted(permuted(index, size, seed, epoch) for index in range(size)) == list(range(size))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6))
def test_a_blend_deals_exact_shares_and_counts_them(weights):
    mixture, seen = EvenMixture(weights), [0] * len(weights)
    for number in range(sum(weights)):
        assert mixture.counts(number) == seen
        source, before = mixture.locate(number)
        assert before == seen[source]
        seen[source] += 1
    assert seen == weights


@pytest.mark.parametrize("weights", [[1, 1, 1], [0.7, 0.3], [5, 0.001, 3, 0.02, 2]])
def test_megatrons_blend_in_parallel_chunks_equals_the_plain_loop(weights):
    fractions = np.array(weights) / np.sum(weights)
    mixture, counts = GreedyMixture(weights, renormalize=False), np.zeros(len(weights))
    for number in range(20000):
        source = int((fractions * max(number, 1) - counts).argmax())
        if number % 97 == 0:
            assert mixture.locate(number) == (source, counts[source])
        counts[source] += 1


@given(st.lists(st.integers(0, 20), max_size=60))
def test_packing_equals_best_fit_decreasing(lengths):
    members, starts = pack(np.array(lengths, np.int64), 20)
    assert sorted(members) == [number for number, length in enumerate(lengths) if length]
    rooms = []
    for length in sorted(filter(None, lengths), reverse=True):
        room = min((room for room in rooms if room >= length), default=20)
        rooms.remove(room) if room < 20 else None
        rooms.append(room - length)
    assert sorted(20 - sum(lengths[n] for n in members[a:b]) for a, b in pairwise(starts)) == sorted(rooms)


def test_megatron_cores_samples_are_reproduced(shared, monkeypatch, capsys):
    monkeypatch.chdir(shared / "fixtures/datasets/sample-order")
    with open("expected.json") as file:
        cases = json.load(file)
    for case in cases:
        for name in ("train", "valid"):
            flags = ["--data-order", "megatron", "--set", name, "--samples", str(len(case[name])), "--json"]
            assert main(["data", "show", *case["arguments"], *flags]) == 0
            rows = map(json.loads, capsys.readouterr().out.splitlines())
            assert [row["tokens"] + row["labels"][-1:] for row in rows] == case[name], case["name"]


def test_epochs_hold_every_sample_once_in_a_new_order(indexed, opened):
    data = opened(indexed("a", [range(41)]), 4)
    first, second = firsts(data.train, range(10)), firsts(data.train, range(10, 20))
    assert sorted(first) == sorted(second) == list(range(0, 40, 4))
    assert first != second


def test_one_document_is_split_by_tokens_and_validation_scores_each_once(indexed, opened):
    data = opened(indexed("a", [range(100)]), 8, split="80,20")
    rows = [sample.rows[0] for sample in data.valid[""]]
    assert [label for row in rows for label in row.labels[row.loss_weights > 0]] == list(range(81, 100))
    assert max(data.train[number].rows[0].labels.max() for number in range(9)) < 80


def test_a_changed_blend_continues_each_source(indexed, opened):
    paths = [indexed(name, [range(base, base + 401)]) for name, base in (("a", 0), ("b", 1000), ("c", 2000))]
    blends = [[3, paths[0], 1, paths[1]], [1, paths[2], 2, paths[1]], [1, paths[1], 1, paths[0], 1, paths[2]]]
    seen, position = [], None
    for stage, blend in enumerate(blends):
        data = opened(blend, 4, consumed_samples=30 * stage, position=position)
        seen += firsts(data.train, range(30 * stage, 30 * stage + 30))
        middle = 30 * stage + 7
        again = opened(blend, 4, consumed_samples=middle, position=data.position(middle))
        assert firsts(again.train, range(middle, middle + 23)) == seen[middle:]
        position = json.loads(json.dumps(data.position(30 * stage + 30)))
    assert Counter(token // 1000 for token in seen[:28]) == {0: 21, 1: 7}
    for number, path in enumerate(paths):
        own = [token for token in seen if token // 1000 == number]
        assert own == firsts(opened(path, 4).train, range(len(own)))


def test_a_position_of_version_1_resumes_and_changed_content_is_announced(indexed, opened):
    path = indexed("a", [range(41)])
    source = {"name": path, "content": "other", "weight": 1, "samples": 10, "start": 0, "consumed": 3}
    stored = {"version": 1, "order": "anyshard's, with seed 7", "origin": 0, "sources": [source], "resting": []}
    data = opened(path, 4, consumed_samples=3, position=stored)
    assert "changed since the checkpoint" in data.notes[0]
    assert firsts(data.train, range(3, 9)) == firsts(opened(path, 4).train, range(3, 9))


def test_weighted_split_paths_give_named_sets_of_their_own_range(indexed, opened):
    path = indexed("a", [[number] * 5 for number in range(10)])
    groups = [f"near: 1 0.6:0.8 {path}", f"far: 1 0.8:1 {path}"]
    data = opened((), 9, train_weighted_split_paths=f"t: 1 0:0.6 {path}", valid_weighted_split_paths=groups)
    assert {name: set(samples[0].rows[0].tokens) for name, samples in data.valid.items()} == {
        "near": {6, 7},
        "far": {8, 9},
    }


@pytest.mark.parametrize("order", ["anyshard", "megatron"])
def test_an_empty_split_is_refused(jsonl, opened, order):
    with pytest.raises(InputError, match=r"validation split of .* is empty"):
        opened(jsonl([{"prompt": "a", "completion": "b"}] * 3), split="99,1", order=order, valid_samples=4)


def test_megatron_gives_a_lone_weighted_path_its_spare_samples(indexed, opened):
    path = indexed("a", [[number] * 4 for number in range(11)])

    def samples(wanted, **paths):
        return firsts(opened(length=4, order="megatron", train_samples=wanted, **paths).train, range(10))

    # Ten samples take one epoch; with the surplus they are eleven, and take two.
    assert samples(10, data_path=[1, path], split="1") == samples(11, data_path=path, split="1")
    assert samples(10, train_data_path=[1, path]) == samples(10, data_path=path, split="1")
    assert len(opened([1, path], 4, order="megatron", train_samples=10, split="1").train.streams[0].pool) == 21
