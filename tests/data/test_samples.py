import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.config.data import DataConfig, TokenizerConfig
from anyshard.data.files.indexed import Corpus
from anyshard.data.prompts import read_prompts
from anyshard.data.samples.examples import ExampleMaker, fit
from anyshard.data.samples.rows import Recipe
from anyshard.data.text.sources import Source
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.errors import InputError
from tests.support.tokenizers import write_bert_tokenizer


def scored(tokenizer, row):
    return tokenizer.decode(row.labels[row.loss_weights > 0])


def text_of(tokenizer, row):
    return tokenizer.decode(row.tokens[row.segment_ids > 0])


def test_two_packed_pairs_score_only_their_targets(jsonl, opened, null):
    path = jsonl([{"prompt": "1 2 3", "completion": "200"}, {"prompt": "4 5", "completion": "6"}])
    row = opened(path, 12, null, prefixlm=True).train[0].rows[0]
    assert row.tokens[:8].tolist() == [1, 2, 3, 200, 4, 5, 6, 200]
    assert row.loss_weights.tolist() == [0, 0, 1, 0, 0, 1, 1, 0, 0, 0, 0, 0]
    assert row.segment_ids.tolist() == [1] * 4 + [2] * 4 + [0] * 4
    assert row.position_ids[:8].tolist() == [0, 1, 2, 3] * 2
    assert row.prefix.tolist() == [1, 1, 1, 0, 1, 1] + [0] * 6


def test_rows_agree_with_megatron_deepspeed(shared, indexed, opened):
    expected = json.loads((shared / "fixtures/datasets/multitask-packing/expected.json").read_text())
    settings = {"eos_token": "2", "pad_token": "3", "anyshard": {"version": 1, "null_size": 200}}
    tokenizer = load_tokenizer(TokenizerConfig(), {"tokenizer_config.json": json.dumps(settings).encode()})
    config = DataConfig(prefixlm=True, norm_target_loss=True)
    for case in expected["cases"]:
        maker = ExampleMaker(Recipe(config, tokenizer, "sft", case["seq_length"], 0, None, False))
        for place, numbers in enumerate(case["rows"]):
            row = maker.row(
                [[np.array(case["examples"][n][side]) for side in ("inputs", "targets")] for n in numbers], "", True
            )
            assert [row.tokens.tolist(), row.labels.tolist()] == [case["tokens"][place], case["labels"][place]]
            np.testing.assert_allclose(row.loss_weights, case["loss_weights_one_per_example"][place], atol=1e-6)
            same = (row.segment_ids[:, None] == row.segment_ids) & (row.segment_ids > 0)
            causal = np.tri(len(same), dtype=bool)
            assert (same & causal).tolist() == case["attention_causal"][place]
            assert (same & (causal | (row.prefix > 0))).tolist() == case["attention_prefix_lm"][place]
    case = expected["shuffled"]
    for side in ("inputs", "targets"):
        prefix = indexed(f"p_{side}_document", [example[side] for example in case["examples"]])
    data = opened(
        prefix.removesuffix("_targets_document"), 16, tokenizer, order="megatron", split="1", seed=42, train_samples=12
    )
    assert [data.train[n].rows[0].tokens.tolist() for n in range(12)] == [row[:-1] for row in case["packed_tokens"]]


def test_long_examples_follow_the_rule_and_are_counted(jsonl, opened, null):
    long = {"prompt": " ".join(map(str, range(40))), "completion": "77 78"}
    data = opened(jsonl([long]), 16, null)
    assert data.train[0].rows[0].labels.tolist() == [*range(27, 40), 77, 78, 200]
    assert "1 cut and 0 dropped" in data.notes[0]
    with pytest.raises(InputError, match="no example is left"):
        opened(jsonl([long]), 16, null, truncate="end")
    assert "0 cut and 1 dropped" in opened(jsonl([long, {**long, "prompt": "1"}]), 16, null, truncate="end").notes[0]


@pytest.mark.parametrize("order", ["anyshard", "megatron"])
def test_epfllms_roles_weigh_the_labels(indexed, opened, order):
    indexed("p-role", [[0, 1, 2, 2, 1, 2]])
    prefix = indexed("p-text", [[1, 2, 3, 4, 5, 6]]).removesuffix("-text")
    row = opened(prefix, 7, scalar_loss_mask=0.5, order=order, split="1", train_samples=3).train[2].rows[0]
    assert row.loss_weights.tolist() == [0.5, 1, 1, 0.5, 1, 0, 0]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"prompt": [{"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "A"}]},
    ],
)
def test_every_convention_gives_the_same_chat(jsonl, opened, tiny, record):
    path = jsonl([record])
    row = opened(path).train[0].rows[0]
    assert text_of(tiny, row) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    assert scored(tiny, row) == "A<|im_end|>"
    [prompt] = read_prompts(DataConfig(data_path=path), tiny)
    assert (prompt.text, tiny.decode(prompt.ids)) == ("Q", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n")


def test_document_masks(indexed, opened, null):
    flags = {"eod_mask_loss": True, "reset_attention_mask": True, "reset_position_ids": True}
    row = opened(indexed("a", [[1, 200], [2, 3, 200], [4, 5]]), 6, null, **flags).train[0].rows[0]
    assert row.loss_weights.tolist() == [1, 0, 1, 1, 0, 1]
    assert row.segment_ids.tolist() == [1, 1, 2, 2, 2, 3]
    assert row.position_ids.tolist() == [0, 1, 0, 1, 2, 0]


def test_prefix_lm_draws_every_length_and_reweights(indexed, opened):
    flags = {"loss_on_targets_only": True, "reweight_loss_based_on_position_frequency": True}
    data = opened(indexed("a", [range(1, 6)]), 4, objective="prefix-lm", **flags)
    rows = [data.train[number].rows[0] for number in range(40)]
    assert {row.prefix.sum() for row in rows} == {1, 2, 3, 4}
    for row in rows:
        np.testing.assert_allclose(
            row.loss_weights, [1.6, 1.2, 0.8, 0.4] * (np.arange(4) >= row.prefix.sum() - 1), 1e-6
        )


def test_span_corruption_has_the_known_sizes_and_loses_no_token(indexed, opened, tokenizer_folder):
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=str(tokenizer_folder), vocab_extra_ids=23), {})
    path = indexed("a", [range(1000, 1465)])
    row = opened(path, 512, tokenizer, noise_density=0.15, mean_noise_span_length=3).train[0].rows[0]
    inputs, targets = row.tokens[:418], row.labels[row.loss_weights > 0]
    spans = {span[0]: span[1:] for span in np.split(targets[:-1], np.flatnonzero(targets[:-1] < 1000))[1:]}
    assert (len(targets), inputs[-1], list(spans)) == (95, tokenizer.eos_id, tokenizer.sentinel_ids)
    assert [token for kept in inputs[:-1] for token in spans.get(kept, [kept])] == list(range(1000, 1465))


@pytest.fixture
def bert(tmp_path):
    return load_tokenizer(TokenizerConfig(vocab_file=str(write_bert_tokenizer(tmp_path / "bert") / "vocab.txt")), {})


def test_masked_samples(jsonl, opened, bert):
    data = opened(jsonl([{"text": "A b c d e f g h i. J k l m n o p q."}]), 24, bert, encoder=True, short_seq_prob=0)
    samples = [data.train[number] for number in range(100)]
    halves, masked = ["a b c d e f g h i.", "j k l m n o p q."], 0
    for sample in samples:
        row, chosen = sample.rows[0], sample.rows[0].loss_weights > 0
        first, second = halves[::-1] if sample.fields["sentence_label"] else halves
        assert bert.decode(row.labels[:22]) == f"[CLS] {first} [SEP] {second} [SEP]"
        assert (row.tokens == row.labels)[~chosen].all() and chosen.sum() == 3 and row.prefix.sum() == 22
        assert row.extras["token_types"].sum() == 10 + sample.fields["sentence_label"]
        masked += (row.tokens == bert.id_for("mask")).sum()
    assert 0.7 < masked / 300 < 0.9 and 30 < sum(sample.fields["sentence_label"] for sample in samples) < 70


def test_classification_and_multiple_choice(jsonl, opened, bert):
    records = [{"premise": "a b c d e", "hypothesis": "f", "label": label} for label in ("yes", "no")]
    data = opened(jsonl(records), 7, bert, encoder=True, whole=True)
    assert (data.num_labels, [sample.fields["label"] for sample in data.valid[""]]) == (2, [1, 0])
    assert text_of(bert, data.valid[""][0].rows[0]) == "[CLS] a b c [SEP] f [SEP]"
    data = opened(jsonl([{"question": "q", "choices": ["x", "y", "z"], "label": "C"}]), 8, bert, encoder=True)
    assert [text_of(bert, row) for row in data.train[0].rows] == [f"[CLS] q [SEP] {c} [SEP]" for c in "xyz"]
    assert (data.num_labels, data.train[0].fields) == (1, {"label": 2})


def test_preferences_share_their_prompt_even_when_cut(jsonl, opened, tiny):
    for record in (
        {"prompt": "012345", "chosen": " x", "rejected": " yy"},
        {"chosen": "012345 x", "rejected": "012345 yy"},
    ):
        rows = opened(jsonl([record]), 8).train[0].rows
        assert [text_of(tiny, row) for row in rows] == ["2345 x<|endoftext|>", "2345 yy<|endoftext|>"]
        assert [scored(tiny, row) for row in rows] == [" x<|endoftext|>", " yy<|endoftext|>"]
    turns = [{"role": role, "content": "c"} for role in ("user", "assistant", "user")]
    record = {key: [*turns, {"role": "assistant", "content": key}] for key in ("chosen", "rejected")}
    assert [scored(tiny, row) for row in opened(jsonl([record])).train[0].rows] == [
        f"{key}<|im_end|>" for key in record
    ]


def test_naming_a_chats_prompt_keeps_its_completion(jsonl, opened, tiny):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "1234")]
    row = opened(jsonl([{"prompt": turns[:3], "completion": turns[3:]}]), input_key="prompt").train[0].rows[0]
    assert scored(tiny, row) == "4<|im_end|>"


@pytest.mark.parametrize(("template", "text"), [("{instruction}|{input}=", "Add|1 2=3"), ("{input}=", "Add\n\n1 2=3")])
def test_a_template_holds_each_of_alpacas_keys_once(jsonl, opened, tiny, template, text):
    path = jsonl([{"instruction": "Add", "input": "1 2", "output": "3"}])
    assert text_of(tiny, opened(path, prompt_template=template).train[0].rows[0]) == text + "<|endoftext|>"


@given(st.lists(st.lists(st.integers(1, 9), min_size=2, max_size=7), min_size=2, max_size=5), st.integers(2, 20))
def test_packing_reserves_the_room_that_a_cut_chat_takes(chats, length):
    lengths = np.concatenate(chats)
    boundaries = np.cumsum([0, *map(len, chats)])
    corpus = Corpus("", np.arange(lengths.sum()), lengths, 2 * (lengths.cumsum() - lengths), boundaries, 2)
    source, span = Source("", "examples", corpus), range(1, len(chats))
    maker = ExampleMaker(Recipe(DataConfig(), None, "sft", length, 0, None, False))
    taken = [np.count_nonzero(maker.sample(source, [number]).rows[0].segment_ids) for number in span]
    assert np.minimum(fit(source, span, maker)[0], length).tolist() == taken
