import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.config.layer_pattern import read_layer_pattern
from anyshard.config.layers import Balancing, Experts
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError

BASE = "--num-layers 4 --hidden-size 8 --ffn-hidden-size 12 --num-attention-heads 2 --max-position-embeddings 8"


def model_of(line, stored=None):
    config = TrainConfig.from_argv(f"{BASE} {line}".split())
    a = config.model.adapt_architecture(stored, "there", False) if stored else config.model.new_architecture(10, 8)
    a = config.model.experts.with_balancing(a, config.parallel.micro_batch_size)
    return a, config.model.experts.without_effect(a)


@pytest.mark.parametrize(
    ("line", "experts", "layers"),
    [
        ("--num-experts 8", Experts(8, 2, 12), [0, 1, 2, 3]),
        ("--num-experts 8 --moe-layer-freq 3 --moe-router-pre-softmax", Experts(8, 2, 12, normalized=False), [0, 3]),
        (
            "--num-experts 8 --moe-router-topk 1 --moe-router-score-function sigmoid --moe-layer-freq ([0]*3+[1])",
            Experts(8, 1, 12, "sigmoid", normalized=False),
            [3],
        ),
        (
            "--num-experts 16 --moe-router-topk 5 --moe-router-num-groups 4 --moe-router-group-topk 2",
            Experts(16, 5, 12, groups=4, top_groups=2, group_best=2),
            [0, 1, 2, 3],
        ),
        ("--num-experts 1", None, []),
    ],
)
def test_the_flags_mean_what_they_do_in_megatron(line, experts, layers):
    a, warnings = model_of(line)
    assert (a.experts, a.expert_layers, warnings) == (experts, layers, [])
    assert model_of(line, a)[0] == model_of("", a)[0] == a


def test_the_size_of_a_set_comes_from_the_first_line_and_then_stays():
    a, _ = model_of("--num-experts 4 --moe-aux-loss-coeff 0.1 --micro-batch-size 4")
    assert a.balancing == Balancing(aux_loss=0.1, samples=4)
    assert model_of("--moe-aux-loss-coeff 0.2 --micro-batch-size 1", a)[0].balancing == Balancing(0.2, samples=4)
    assert model_of("--moe-aux-loss-samples 2", a)[0].balancing == Balancing(0.1, samples=2)
    assert model_of("--moe-router-load-balancing-type none", a)[0].balancing == Balancing()
    assert model_of("--num-experts 4 --moe-aux-loss-coeff 0.1")[0].balancing.samples == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--moe-router-topk 5", "cannot choose 5 of 4 experts"),
        ("--moe-router-topk 1", "add --moe-router-pre-softmax"),
        ("--moe-router-enable-expert-bias", "needs --moe-router-score-function sigmoid"),
        ("--moe-router-num-groups 3 --moe-router-group-topk 1", "of 3 equal groups"),
        ("--moe-router-num-groups 2", "needs --moe-router-group-topk"),
        ("--moe-shared-expert-gate", "needs --moe-shared-expert-intermediate-size"),
        ("--moe-layer-freq [0,1]", "has 2 entries; give one for each of the model's 4"),
        ("--moe-layer-freq [0]*4", "gives no layer experts"),
        ("--moe-layer-freq __import__('os')", "give a number from 1"),
        ("--moe-router-load-balancing-type sinkhorn", "the layout would change the result"),
        ("--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 1", "one for each of the 2"),
        ("--moe-router-score-function sigmoid --moe-router-enable-expert-bias --lora-rank 2", "LoRA freezes"),
    ],
)
def test_what_cannot_be_is_refused_with_the_fix(line, message):
    with pytest.raises(InputError, match=message):
        model_of(f"--num-experts 4 {line}")


def test_flags_that_do_nothing_or_contradict_the_stored_model_are_named():
    assert "--moe-router-topk has no effect" in model_of("--moe-router-topk 4")[1][0]
    a, warnings = model_of("--num-experts 4 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-samples 2")
    assert [warning.split()[0] for warning in warnings] == [
        "--moe-aux-loss-samples",
        "--moe-router-load-balancing-type",
    ]
    with pytest.raises(InputError, match=r"--moe-router-topk asks for 3, but it has 2; --moe-layer-freq asks"):
        model_of("--moe-router-topk 3 --moe-layer-freq 2", a)


LISTS = st.recursive(
    st.lists(st.integers(0, 1), min_size=1, max_size=3).map(lambda items: (str(items), items)),
    lambda inner: (
        st.tuples(inner, inner).map(lambda pair: (f"({pair[0][0]} + {pair[1][0]})", pair[0][1] + pair[1][1]))
        | st.tuples(inner, st.integers(1, 4)).map(lambda pair: (f"{pair[1]}*{pair[0][0]}", pair[0][1] * pair[1]))
    ),
    max_leaves=4,
)


@given(LISTS)
def test_a_pattern_is_read_as_python_would(case):
    assert read_layer_pattern("--flag", case[0]) == case[1]


def test_a_pattern_cannot_grow_without_bound():
    assert len(read_layer_pattern("--flag", "[1]*999999999*999999999")) < 30_000
