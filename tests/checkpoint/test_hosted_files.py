"""The files of models whose layers are those of transformers. That library is the oracle in both directions."""

import dataclasses
import json
import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from anyshard import InputError
from anyshard.checkpoint.average import averaged
from anyshard.checkpoint.compare import compare_weights
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.hosted.lazy import Lazy, as_lazy
from anyshard.checkpoint.huggingface.write import write_huggingface
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.native.write import write_checkpoint
from anyshard.cli.main import main
from anyshard.config.hosted import Implementation
from anyshard.layout.boxes import Box
from anyshard.model.hosted.anatomy import anatomy_of
from tests.checkpoint.test_expert_files import random_box
from tests.checkpoint.test_huggingface import edit_config, edit_tensors
from tests.checkpoint.test_quantized import RELEASES, save_release
from tests.support.hosted import VOCAB_SIZE, auto_class, decoder_types, saved, tiny_config, tiny_model

HOSTED, NATIVE = Implementation("transformers"), Implementation("native")
TOKENS = torch.arange(3, 15)[None]
slow = pytest.mark.slow


def loaded(folder, kind=None):
    kind = kind or auto_class(transformers.AutoConfig.from_pretrained(folder))
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def assert_same_tensors(tensors, expected):
    assert tensors.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(tensors[name], expected[name])] == []


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return saved("minimax_m2", tmp_path_factory.mktemp("hosted") / "model")


@pytest.fixture
def mixture(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "model")


@pytest.mark.parametrize(
    "operation",
    [
        lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1),
        lambda a, b: torch.chunk(torch.cat([a, b], -1), 3, -1)[1].transpose(0, 2).contiguous(),
        lambda a, b: a.reshape(4, 3, 2, 5).transpose(1, 2).reshape(a.shape),
        lambda a, b: torch.split(a, [1, 3])[0].squeeze(0)[1:5],
        lambda a, b: torch.cat([a[:, [0, 3]].flatten(0, 1), b.new_zeros(2, 5), b[::2, 0]]),
    ],
)
def test_any_box_of_a_lazy_result_is_that_of_the_real_one(operation):
    a, b = torch.arange(240.0).view(2, 4, 6, 5)
    expected, lazy, draw = operation(a, b), operation(as_lazy(a), as_lazy(b)), random.Random(0)
    assert lazy.shape == expected.shape
    for box in (Box.whole(expected.shape), *(random_box(draw, expected.shape) for _ in range(20))):
        assert torch.equal(lazy.read(box), expected[box.within(Box.whole(expected.shape))])


def test_a_box_of_stacked_and_interleaved_experts_reads_no_other_expert():
    asked = []
    experts = [Lazy((6, 5), torch.float32, lambda box, out, own=own: asked.append(own)) for own in range(4)]
    torch.stack(experts).reshape(4, 3, 2, 5).transpose(1, 2).reshape(4, 6, 5).read(Box((2, 1, 0), (1, 2, 5)))
    assert asked == [2]


# The slow ones fuse, split, transpose, interleave or rename in ways of their own, or lie in a wrapper.
_CONVERTED = "qwen3_5_moe llama4 gemma3 mllama fuyu inkling2_loop_text jamba hrm_text kimi_linear gpt_neox"


@pytest.mark.parametrize("name", ["minimax_m2", *(pytest.param(name, marks=slow) for name in _CONVERTED.split())])
def test_shards_are_read_by_boxes_and_written_back_as_they_were(tmp_path, name):
    if name not in decoder_types():
        pytest.skip(f"this transformers has no {name}")
    model, draw = tiny_model(name), random.Random(1)
    model.save_pretrained(tmp_path / "in", max_shard_size="60KB")
    checkpoint = open_checkpoint(tmp_path / "in", implementation=HOSTED)
    assert not checkpoint.notes
    if not checkpoint.carried_names:
        for logical, weight in anatomy_of(checkpoint.architecture.hosted).weights.items():
            box, expected = random_box(draw, weight.shape), model.state_dict()[weight.paths[0]]
            assert torch.equal(checkpoint.read(logical, box), expected[box.within(Box.whole(weight.shape))]), logical
    write_checkpoint(checkpoint, tmp_path / "own")
    write_huggingface(open_checkpoint(tmp_path / "own"), tmp_path / "out", max_shard_bytes=50_000)
    ours, theirs = (
        {key: tensor for file in (tmp_path / side).glob("*.safetensors") for key, tensor in load_file(file).items()}
        for side in ("out", "in")
    )
    assert_same_tensors(ours, theirs)
    assert_same_tensors(loaded(tmp_path / "out").state_dict(), model.state_dict())


def test_files_that_do_not_fit_the_config_are_refused_by_name(mixture):
    whole, expert = load_file(mixture / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.{}.w2.weight"
    for change, message in (
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({expert.format(1): None, expert.format(4): whole[expert.format(1)]}, "lacks the same tensor for the number 1"),
        ({expert.format(3): None}, r"down_proj has shape \[3, 32, 40\], but config.json calls for \[4,"),
        ({expert.format(3): torch.ones(3, 3)}, "cannot be made into model.layers.1.mlp.experts.down_proj"),
        ({"model.norm.weight": torch.ones(32, dtype=torch.int8)}, "model.norm.weight is quantized"),
    ):
        changed = {key: tensor.clone() for key, tensor in (whole | change).items() if tensor is not None}
        edit_tensors(mixture, lambda _, changed=changed: changed)
        with pytest.raises(InputError, match=message):
            open_checkpoint(mixture)


def test_a_tensor_that_the_class_has_no_place_for_is_named_and_carried(mixture, tmp_path):
    edit_tensors(
        mixture, lambda tensors: tensors | {"draft.weight": torch.ones(3), "model.rotary_emb.inv_freq": torch.ones(4)}
    )
    checkpoint = open_checkpoint(mixture)
    assert "1 tensors, such as draft.weight" in checkpoint.notes[0]
    write_huggingface(checkpoint, tmp_path / "out", torch.bfloat16)
    written = load_file(tmp_path / "out" / "model.safetensors")
    exact = {name.rpartition(".")[2] for name, tensor in written.items() if tensor.dtype == torch.float32}
    assert torch.equal(written["draft.weight"], torch.ones(3)) and exact == {"weight", "e_score_correction_bias"}
    assert written["model.norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama9"}, "llama9 is neither built in nor known to transformers"),
        ({"model_type": "t5"}, "no causal language model of the type t5"),
        ({"model_type": "minimax_m2", "num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"model_type": "minimax_m2", "hidden_size": "wide"}, "cannot build this minimax_m2 model.*hidden_size"),
        ({"model_type": "minimax_m2", "architectures": ["MiniMaxM2ForTokenClassification"]}, "no causal language"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"model_type": "own", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "add --trust-remote-code"),
        pytest.param({"model_type": "bart"}, "an encoder-decoder", marks=slow),
        pytest.param({"model_type": "roberta"}, "is an encoder,", marks=slow),
    ],
)
def test_a_config_that_no_class_can_follow_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path)


@slow
def test_a_wrapper_that_drops_the_scale_of_its_text_models_logits_is_refused(tmp_path):
    text = tiny_config("cohere2", logit_scale=0.25).to_dict()
    tower = {"model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.AyaVisionConfig(text_config=text, vision_config=tower | {"num_hidden_layers": 1})
    model = transformers.AyaVisionForConditionalGeneration(config).eval()
    unscaled = model.lm_head(model.model(input_ids=TOKENS).last_hidden_state)
    if not torch.equal(model(input_ids=TOKENS).logits, unscaled):
        pytest.skip("this transformers applies the scale")
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="scales its logits otherwise"):
        open_checkpoint(tmp_path)


def test_auto_takes_the_class_only_for_a_setting_that_is_not_built_in(tmp_path):
    assert open_checkpoint(saved("llama", tmp_path)).architecture.hosted is None
    edit_config(tmp_path, hidden_act="mish")
    checkpoint = open_checkpoint(tmp_path)
    assert (
        checkpoint.architecture.hosted.config["hidden_act"] == "mish" and "hidden_act is 'mish'" in checkpoint.notes[0]
    )
    with pytest.raises(InputError, match=r"hidden_act is 'mish'.*Without --model-impl native"):
        open_checkpoint(tmp_path, implementation=NATIVE)


@slow
@pytest.mark.parametrize("name", ["mixtral", "gpt2", "gemma3"])
def test_the_implementations_convert_compare_and_average(tmp_path, name):
    first, second = saved(name, tmp_path / "first"), saved(name, tmp_path / "second", seed=1)
    for source, target, how in ((first, "hosted", "transformers"), (tmp_path / "hosted", "back", "native")):
        assert (
            main(["checkpoint", "convert", str(source), str(tmp_path / target), "--to=anyshard", "--model-impl", how])
            == 0
        )
    native, hosted, back = map(open_checkpoint, (first, tmp_path / "hosted", tmp_path / "back"))
    assert hosted.architecture.hosted and back.architecture == native.architecture
    assert compare_weights(native, back) == compare_weights(native, hosted) == []
    assert compare_weights(open_checkpoint(second), hosted)
    write_huggingface(averaged([hosted, open_checkpoint(second)], [1, 1]), tmp_path / "mean")
    a, b, mean = (loaded(folder).state_dict() for folder in (first, second, tmp_path / "mean"))
    torch.testing.assert_close(mean, {key: (a[key] + b[key]) / 2 for key in a})


def test_the_commands_describe_and_refuse(mixture, tmp_path, capsys):
    assert main(["checkpoint", "verify", str(mixture)]) == main(["checkpoint", "inspect", str(mixture)]) == 0
    assert "MiniMaxM2ForCausalLM" in capsys.readouterr().out
    assert main(["checkpoint", "convert", str(mixture), str(tmp_path / "out"), "--to", "megatron-core"]) == 2
    assert "Megatron has no equal" in capsys.readouterr().err
    other = shutil.copytree(mixture, tmp_path / "other")
    edit_config(other, rms_norm_eps=0.5)
    with pytest.raises(InputError, match=r"rms_norm_eps is 1e-06 against 0.5"):
        averaged([open_checkpoint(mixture), open_checkpoint(other)], [1, 1])


@slow
def test_a_head_that_is_no_copy_of_the_embedding_is_untied(tmp_path):
    expected = tiny_model("cohere", tie_word_embeddings=False)
    expected.save_pretrained(tmp_path / "in")
    edit_config(tmp_path / "in", tie_word_embeddings=True)
    write_huggingface(open_checkpoint(tmp_path / "in"), tmp_path / "out")
    assert_same_tensors(loaded(tmp_path / "out").state_dict(), expected.state_dict())
    edit_tensors(
        tmp_path / "in", lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 0}
    )
    assert open_checkpoint(tmp_path / "in").architecture.tied


@slow
@pytest.mark.parametrize("name", ["phi", "fuyu"])
def test_a_grown_vocabulary_loads_and_keeps_the_old_logits(tmp_path, name):
    checkpoint = open_checkpoint(saved(name, tmp_path / "in"))
    grown = dataclasses.replace(checkpoint.architecture, vocab_size=VOCAB_SIZE + 5)
    write_huggingface(Initializer(0).extend(checkpoint, grown), tmp_path / "out")
    old, new = (loaded(tmp_path / side)(input_ids=TOKENS).logits for side in ("in", "out"))
    assert new.shape[-1] == VOCAB_SIZE + 5
    torch.testing.assert_close(new[..., :VOCAB_SIZE], old)


@slow
def test_a_reward_model_is_read_and_written(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    (model := kind.from_config(tiny_config("stablelm", num_labels=1))).save_pretrained(tmp_path / "in")
    checkpoint = open_checkpoint(tmp_path / "in")
    assert (checkpoint.architecture.score_head, checkpoint.architecture.lm_head) == ("linear", False)
    write_huggingface(checkpoint, tmp_path / "out")
    assert_same_tensors(loaded(tmp_path / "out", kind).state_dict(), model.state_dict())


@slow
@pytest.mark.parametrize("kind", RELEASES)
def test_a_quantized_release_expands_as_for_the_built_in_family(tmp_path, kind):
    save_release(kind, tmp_path)
    assert compare_weights(open_checkpoint(tmp_path, implementation=HOSTED), open_checkpoint(tmp_path)) == []


@pytest.mark.parametrize("name", ["minimax_m2", *(pytest.param(n, marks=slow) for n in ("gpt2", "mamba2", "apertus"))])
def test_a_config_alone_starts_from_the_values_of_its_class(tmp_path, name):
    (config := tiny_config(name)).save_pretrained(tmp_path)
    a = open_checkpoint(tmp_path, implementation=HOSTED).architecture
    new, again, other = (Initializer(seed).new_model(a) for seed in (1, 1, 2))
    state, draw = transformers.AutoModelForCausalLM.from_config(config).state_dict(), random.Random(2)
    weights = anatomy_of(a.hosted).weights
    values = {logical: new.read(logical) for logical in weights}
    for logical in reversed(weights):
        box, expected = random_box(draw, weights[logical].shape), state[weights[logical].paths[0]]
        assert torch.equal(again.read(logical, box), values[logical][box.within(Box.whole(expected.shape))])
        if expected.min() == expected.max():
            assert torch.equal(values[logical], expected), logical
        elif expected.numel() > 500:
            assert float(values[logical].std()) == pytest.approx(float(expected.std()), rel=0.2), logical
            assert not torch.equal(other.read(logical), values[logical])
