"""Every family against transformers, in loss and gradients, on the samples that the trainer itself feeds."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import anyshard
from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.run.plan import plan_data
from tests.support.models import CLASSIC, DECODERS, ENCODERS, VOCAB_SIZE, save_tiny_model
from tests.support.runs import assert_same_steps, join_boxes, run, run_all
from tests.support.tokenizers import write_bert_tokenizer, write_tokenizer

ONE_STEP = {"seq_length": 24, "global_batch_size": 5, "train_iters": 1, "lr": 0, "clip_grad": 0}
ONE_STEP |= {"quiet": True, "threads": 1}
SPLIT = {"tp": 2, "pp": 2, "micro_batch_size": 2}
RANDOM_TOKENS = {"tokenizer_type": "NullTokenizer", "vocab_size": VOCAB_SIZE - 1, "mock_data": True}
TEXTS = [f"{'a cat ' * (n % 3)}sat {n}. it was {n * n}. then {n % 7} left. so it goes." for n in range(12)]
# Task: the Auto class's ending, its settings, the records and the flags that read them.
TASKS = {
    "pretraining": ("PreTraining", {}, [{"text": text} for text in TEXTS], {"objective": "masked-lm"}),
    "masked-words": (
        "MaskedLM",
        {},
        [{"text": text} for text in TEXTS],
        {"objective": "masked-lm", "bert_no_binary_head": True},
    ),
    "classification": (
        "SequenceClassification",
        {"num_labels": 3},
        [{"a": text[:9], "b": text[9 : 12 + n], "y": n % 3} for n, text in enumerate(TEXTS)],
        {"objective": "classification", "input_key": "a", "second_input_key": "b", "target_key": "y"},
    ),
    "multiple-choice": (
        "MultipleChoice",
        {},
        [{"a": text[:9], "c": ["no", "yes", "so so"][: 2 + n % 2], "y": n % 2} for n, text in enumerate(TEXTS)],
        {"objective": "classification", "input_key": "a", "choices_key": "c", "target_key": "y"},
    ),
}
ENCODER_CASES = [f"{name} {task}" for name in ENCODERS for task in TASKS]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def prepare(case, folder):
    """Return a transformers model and the flags of one step on it."""
    flags = ONE_STEP | {"hf_model": str(folder)}
    if case in DECODERS:
        return save_tiny_model(case, folder), flags | RANDOM_TOKENS
    name, task = case.split()
    head, settings, records, reading = TASKS[task]
    model = save_tiny_model(name, write_bert_tokenizer(folder), head, **settings)
    return model, flags | reading | {"data_path": write_records(folder / "data.jsonl", records)}


def first_samples(flags, count=None):
    train = plan_data(TrainConfig.from_dict(flags))[1].train
    return [train[number] for number in range(count or flags["global_batch_size"])]


def stacked(rows, name):
    return torch.from_numpy(np.stack([row.extras.get(name, getattr(row, name, 0 * row.tokens)) for row in rows])).long()


def token_metrics(logits, rows):
    scored = stacked(rows, "loss_weights") != 0
    return (
        F.cross_entropy(logits[scored], stacked(rows, "labels")[scored]),
        logits[scored],
        stacked(rows, "labels")[scored],
    )


def reference(model, samples):
    """Return transformers' loss on a batch, and its accuracy."""

    def encode(rows, shape=lambda tensor: tensor):
        mask, types = stacked(rows, "segment_ids") != 0, stacked(rows, "token_types")
        return model(shape(stacked(rows, "tokens")), attention_mask=shape(mask), token_type_ids=shape(types))

    kind, rows = type(model).__name__, [row for sample in samples for row in sample.rows]
    if "Bert" not in kind:
        return token_metrics(model(stacked(rows, "tokens")).logits, rows)[0], None
    if kind.endswith(("PreTraining", "MaskedLM")):
        output = encode(rows)
        loss, logits, labels = token_metrics(output[0], rows)
        if kind.endswith("PreTraining"):
            loss = loss + F.cross_entropy(output[1], torch.tensor([s.fields["sentence_label"] for s in samples]))
        return loss, (logits.argmax(1) == labels).float().mean().item()
    shape = (lambda tensor: tensor[None]) if kind.endswith("MultipleChoice") else (lambda tensor: tensor)
    pairs = [(encode(sample.rows, shape).logits[0], sample.fields["label"]) for sample in samples]
    loss = sum(-logits.log_softmax(0)[label] for logits, label in pairs) / len(pairs)
    return loss, sum(int(logits.argmax()) == label for logits, label in pairs) / len(pairs)


def reference_step(model, flags, folder):
    """Return transformers' loss, its accuracy, and its gradients as a checkpoint."""
    loss, accuracy = reference(model, first_samples(flags))
    loss.backward()
    # Stored in the weights' places, the gradients are read under the logical names.
    for parameter in model.parameters():
        parameter.data, parameter.grad = parameter.grad.float(), None
    model.save_pretrained(folder)
    return loss.item(), accuracy, open_huggingface(str(folder))


def assert_matches_transformers(model, flags, result, folder):
    loss, accuracy, expected = reference_step(model, flags, folder)
    (step,), gradients = result.steps, join_boxes(result.gradients)
    norm = torch.stack([expected.read(name).double().norm() for name in expected.pieces]).norm().item()
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss, norm), rel=1e-4)
    assert step.get("accuracy") == pytest.approx(accuracy)
    assert set(gradients) == set(expected.pieces)
    for name, gradient in gradients.items():
        wanted = expected.read(name)
        # A key's bias has no gradient but rounding, hence the share of the whole norm.
        assert (gradient - wanted).norm() <= 1e-4 * (wanted.norm() + norm / 100), name


@pytest.fixture(scope="module")
def split_runs(tmp_path_factory):
    cases = {case: prepare(case, tmp_path_factory.mktemp("model")) for case in (*CLASSIC, *ENCODER_CASES)}
    configs = [flags | SPLIT | {"sequence_parallel": n % 2 == 1} for n, (_, flags) in enumerate(cases.values())]
    return {case: (*cases[case], result) for case, result in zip(cases, run_all(4, configs))}


@pytest.mark.parametrize("case", [*CLASSIC, *ENCODER_CASES])
def test_a_family_matches_transformers_at_tp2_pp2(split_runs, tmp_path, case):
    assert_matches_transformers(*split_runs[case], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_real_weights_match_transformers_at_tp2_pp2(tmp_path, name):
    flags = ONE_STEP | {"hf_model": name, "attention_dropout": 0, "hidden_dropout": 0}
    flags["data_path"] = write_records(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
    auto = transformers.AutoModelForPreTraining if "bert" in name else transformers.AutoModelForCausalLM
    (loss, _, exact), (_, _, rounded) = (
        reference_step(auto.from_pretrained(name, dtype=dtype), flags, tmp_path / str(dtype))
        for dtype in (torch.float64, torch.float32)
    )
    result = run(flags | SPLIT)
    gradients = join_boxes(result.gradients)

    def error(read):
        pairs = [((read(key) - exact.read(key)).norm(), exact.read(key).norm()) for key in exact.pieces]
        return torch.div(*torch.tensor(pairs).norm(dim=0)).item()

    # Trained decoders have huge activations, so float32 alone can cost more than 1e-4. Float64 is the judge.
    ours, theirs = error(gradients.__getitem__), error(rounded.read)
    print(f"{name}: gradients are {ours:.1e} from float64's; transformers' own in float32 are {theirs:.1e}")
    assert result.steps[0]["loss"] == pytest.approx(loss, rel=1e-4)
    assert ours <= max(1e-4, 2 * theirs)


@pytest.mark.parametrize("name", ["llama3", "llama-biased"])
def test_scaled_rotary_positions_match_on_256_tokens(tmp_path, name):
    model = save_tiny_model(name, tmp_path / "in", max_position_embeddings=256)
    flags = ONE_STEP | RANDOM_TOKENS | {"hf_model": str(tmp_path / "in"), "seq_length": 256, "global_batch_size": 1}
    assert_matches_transformers(model, flags, run(flags), tmp_path / "gradients")


def exported_loss(folder, flags, step):
    """Return transformers' loss of an export on the batch that a step takes."""
    size, config = flags["global_batch_size"], transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder)
    return model, reference(model, first_samples(flags, step * size)[-size:])[0].item()


def test_a_tied_model_from_a_config_alone_stays_tied(tmp_path):
    save_tiny_model("llama", tmp_path / "in")
    (tmp_path / "in" / "model.safetensors").unlink()
    flags = ONE_STEP | RANDOM_TOKENS | {"hf_model": str(tmp_path / "in"), "lr": 0.01, "lr_decay_style": "constant"}
    whole = run(flags | {"train_iters": 4})
    split = run(flags | {"train_iters": 3, "pp": 2, "export_hf": str(tmp_path / "out")})
    assert_same_steps(split.steps, whole.steps[:3])
    model, loss = exported_loss(tmp_path / "out", flags | {"train_iters": 4}, step=4)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, split.tensors()["embedding.weight"])
    assert loss == pytest.approx(whole.steps[3]["loss"], rel=1e-4)


def test_added_tokens_the_template_and_the_stop_ids_reach_the_export(tmp_path):
    source = write_tokenizer(tmp_path / "in")
    before = transformers.AutoTokenizer.from_pretrained(source)
    save_tiny_model("llama3", source, vocab_size=len(before))
    transformers.GenerationConfig(eos_token_id=[0, 2]).save_pretrained(source)
    chat = [{"role": "user", "content": "<ask>2+2"}, {"role": "assistant", "content": "4<done>"}]
    flags = ONE_STEP | {"hf_model": str(source), "seq_length": 48, "train_iters": 3, "lr": 0.01}
    flags |= {"add_tokens": ["<ask>", "<done>"], "data_path": write_records(tmp_path / "d.jsonl", [{"messages": chat}])}
    assert_same_steps(run(flags | {"tp": 2, "export_hf": str(tmp_path / "out")}).steps, run(flags).steps)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert len(model.lm_head.weight) == len(model.model.embed_tokens.weight) == len(before) + 2
    assert model.generation_config.eos_token_id == [0, 2]
    before.add_tokens(["<ask>", "<done>"], special_tokens=True)
    after = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)


@pytest.mark.parametrize("task", ["pretraining", "masked-words"])
def test_a_new_bert_is_megatrons_and_exports(tmp_path, task):
    _, _, records, reading = TASKS[task]
    flags = ONE_STEP | reading | {"num_layers": 2, "hidden_size": 24, "num_attention_heads": 3, "init_method_std": 0.2}
    flags |= {"tokenizer_type": "BertWordPieceLowerCase", "vocab_file": write_bert_tokenizer(tmp_path) / "vocab.txt"}
    flags |= {"data_path": write_records(tmp_path / "data.jsonl", records), "objective": None}
    flags |= {"no_bias_gelu_fusion": True, "attention_dropout": 0, "hidden_dropout": 0}
    (step,) = run(flags | {"export_hf": str(tmp_path / "out")}).steps
    model, loss = exported_loss(tmp_path / "out", flags, step=1)
    assert type(model).__name__ == "MegatronBertFor" + TASKS[task][0]
    assert loss == pytest.approx(step["loss"], rel=1e-4)


def test_a_pretrained_bert_learns_named_classes(tmp_path):
    save_tiny_model("bert", write_bert_tokenizer(tmp_path / "in"))
    records = [{"a": f"{n} {word}", "y": word} for n in range(6) for word in ("good", "bad", "fair")]
    reading = {"input_key": "a", "target_key": "y", "data_path": write_records(tmp_path / "data.jsonl", records)}
    flags = ONE_STEP | reading | {"hf_model": str(tmp_path / "in"), "train_iters": 40, "lr": 3e-3}
    run(flags | {"global_batch_size": 9, "export_hf": str(tmp_path / "out")})
    assert anyshard.evaluate(reading | {"hf_model": str(tmp_path / "out"), "quiet": True})["accuracy"] == 1
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    assert [answer["label"] for answer in classify([record["a"] for record in records])] == [r["y"] for r in records]


def test_an_objective_for_the_other_kind_of_model_is_refused(tmp_path):
    for name, objective, message in (("gpt2", "masked-lm", "needs an encoder"), ("bert", "causal", "an encoder sees")):
        save_tiny_model(name, write_bert_tokenizer(tmp_path / name))
        data = write_records(tmp_path / "data.jsonl", TASKS["pretraining"][2])
        with pytest.raises(InputError, match=message):
            run(ONE_STEP | {"hf_model": str(tmp_path / name), "objective": objective, "data_path": data})
