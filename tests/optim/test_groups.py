"""Groups of tensors train as torch.optim's parameter groups do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anyshard
from anyshard.config.param_groups import parse_group
from anyshard.run.param_groups import list_names
from tests.support.runs import AWKWARD
from tests.support.updates import assert_same_change, recorded_course, replay, trained_copies

LR, DECAY = 0.01, 0.2
SMALL = AWKWARD | {"num_layers": 2, "train_iters": 3, "lr": LR, "lr_decay_style": "constant", "weight_decay": DECAY}
SMALL |= {"qk_layernorm": True, "ffn_hidden_size": 35}
# The keys and the gate lie within the parameters that they share with their neighbours, and end off any alignment.
GROUPS = [
    "layers.1.key.weight,embedding.*:lr-mult=3,weight-decay=0.5",
    "*.key.*,*.gate.*:lr_mult=0.25,wd-mult=2",
    "*.mlp_norm.*:wd-mult=1",
    "layers.0.down.weight:lr-mult=0",
    "@gain:lr-mult=2",
]


def rates_of(name):
    if name in ("layers.1.key.weight", "embedding.weight"):
        return 3 * LR, 0.5
    if name.endswith((".key.weight", ".gate.weight")):
        return LR / 4, 2 * DECAY
    if "norm" in name:
        return LR if "mlp" in name else 2 * LR, DECAY * any(part in name for part in ("mlp", "query", "key"))
    return LR * (name != "layers.0.down.weight"), DECAY


class Lamb(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            (weight,), number = group["params"], group.get("number", 0) + 1
            mean = 0.9 * group.get("mean", 0) + 0.1 * weight.grad
            square = 0.999 * group.get("square", 0) + 0.001 * weight.grad**2
            group.update(number=number, mean=mean, square=square)
            step = mean / (1 - 0.9**number) / ((square / (1 - 0.999**number)).sqrt() + 1e-8)
            step += group["weight_decay"] * weight
            weight -= group["lr"] * (weight.norm() / step.norm() if group["weight_decay"] else 1) * step


@pytest.mark.parametrize(
    ("flags", "make"),
    [
        ({"apply_wd_to_qk_layernorm": True}, torch.optim.AdamW),
        ({"apply_wd_to_qk_layernorm": True, "bf16": True, "optimizer_cpu_offload": True}, torch.optim.AdamW),
        (
            {"optimizer": "sgd", "no_weight_decay_cond_type": "apply_wd_to_qk_layernorm"},
            lambda groups: torch.optim.SGD(groups, momentum=0.9),
        ),
        ({"optimizer": "lamb", "apply_wd_to_qk_layernorm": True}, lambda groups: Lamb(groups, {})),
    ],
)
def test_each_group_has_its_own_rate_and_decay(flags, make):
    course = recorded_course(SMALL | flags | {"param_groups": GROUPS})
    weights = trained_copies(course)
    groups = [
        {"params": [w], "lr": rates_of(name)[0], "weight_decay": rates_of(name)[1]} for name, w in weights.items()
    ]
    assert_same_change(course, replay(course, weights, [make(groups)]), rel=1e-4)


def test_the_summary_says_which_tensors_each_took(capsys):
    anyshard.Trainer(SMALL | {"param_groups": GROUPS[:2], "optimizer": "muon", "quiet": False}).close()
    lines = [line[8:] for line in capsys.readouterr().err.splitlines()]
    matrices = "query.weight, key.weight, value.weight, attention_output.weight, gate.weight, up.weight, down.weight"
    assert f"Muon for layers.0-1.{{{matrices}}}" in lines
    assert f"{GROUPS[0]} takes embedding.weight, layers.1.key.weight ({131 * 24 + 8 * 24:,} parameters)" in lines
    assert f"{GROUPS[1]} takes layers.0.key.weight, layers.0-1.gate.weight (1,872 parameters)" in lines


def test_names_are_listed_in_short():
    names = ["head", *(f"layers.{n}.{part}" for n in (0, 1, 2, 5) for part in "ab"), "3.weight", "x.7.y"]
    assert list_names(names) == "head, layers.0-2,5.{a, b}, 3.weight, x.7.y"
    assert list_names(names, most=2) == "head, layers.0-2,5.a and 6 more"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"param_groups": "*.up.*,q_proj:lr-mult=2"},
            r"'q_proj', which matches no .*@gain.*layers.0-1.\{.*query.weight",
        ),
        ({"param_groups": "*.up.weight:lr-mult=2", "lora_rank": 2}, r"no tensor that trains.*up.lora_a"),
        ({"param_groups": ["layers.*:lr-mult=2", "*.up.*:wd-mult=0"]}, "earlier groups take all of its tensors"),
        ({"param_groups": "@gain:optimizer=adam", "optimizer": "sgd"}, "sgd cannot be mixed with adam"),
        ({"param_groups": "embedding.*"}, "write PATTERN"),
        ({"param_groups": "*:lr=1e-3"}, "can set lr-mult, wd-mult, weight-decay and optimizer, but not 'lr'"),
        ({"param_groups": "*:lr-mult=nan"}, "a number of 0 or more"),
        ({"param_groups": "*:lr-mult=1,lr_mult=2"}, "give lr-mult once"),
        ({"param_groups": "*:wd-mult=1,weight-decay=0"}, "exclude each other"),
        ({"param_groups": "*:optimizer=muon"}, "write optimizer=adam"),
    ],
)
def test_bad_groups_are_refused(flags, message):
    with pytest.raises(anyshard.InputError, match=message):
        anyshard.Trainer(SMALL | flags)


@given(st.lists(st.sampled_from(["*", "[", ":", ",", "=", "lr-mult", "wd-mult", "2", "-", "e999", " ", "*:lr-mult="])))
def test_any_text_is_a_group_with_sound_numbers_or_is_refused(words):
    try:
        group = parse_group("".join(words))
    except anyshard.InputError:
        return
    assert all(group.patterns) and 0 <= group.lr_mult < float("inf") and group.matches("a", "gain") in (True, False)
