import contextlib
from dataclasses import dataclass
from typing import Literal

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from anyshard.config.fields import Section, dashed, flag, flatten, settings_of
from anyshard.config.flags import from_argv, from_values
from anyshard.config.megatron.reading import ACCEPTED
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError


@dataclass(frozen=True)
class Example(Section):
    row_count: int = flag(1, "", aliases=("rows",), low=0)
    rate: float | None = flag(None, "")
    label: str = flag("", "")
    sizes: tuple[int, ...] = flag((), "")
    style: Literal["plain", "very-bold"] = flag("plain", "")
    fast: bool = flag(False, "")


VALUES = st.fixed_dictionaries(
    {
        "row_count": st.integers(0, 2**70),
        "rate": st.floats(allow_nan=False, allow_infinity=False),
        "label": st.text().filter(lambda text: not text.startswith("--")),
        "sizes": st.lists(st.integers(-(2**70), 2**70), min_size=1).map(tuple),
        "style": st.sampled_from(["plain", "very-bold"]),
        "fast": st.booleans(),
    }
)
NAMES = st.sampled_from(sorted({setting.name for setting in settings_of(TrainConfig)} - {"deepspeed_config"}))
FOREIGN_NAMES = st.sampled_from(sorted(set(ACCEPTED) - {"deepspeed_config"}))
SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=4) | st.just("9" * 5000)


@given(VALUES, st.booleans(), st.booleans())
def test_values_survive_the_command_line(values, underscores, equals):
    argv = []
    for name, value in values.items():
        spelling = f"--{name}" if underscores else dashed(name)
        words = list(map(str, value)) if isinstance(value, tuple) else [str(value)]
        argv += [f"{spelling}={','.join(words)}"] if equals else [spelling, *words]
    assert flatten(from_argv(Example, argv)) == values


@given(VALUES)
def test_values_survive_a_yaml_file(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("yaml") / "flags.yaml"
    path.write_text(yaml.safe_dump(values))
    assert flatten(from_argv(Example, ["--config", str(path)])) == values


@given(st.dictionaries(NAMES | FOREIGN_NAMES, SCALARS | st.lists(SCALARS, max_size=3), max_size=4))
def test_any_values_give_a_config_or_an_input_error(values):
    with contextlib.suppress(InputError):
        config = TrainConfig.from_dict(values)
        assert config.replace() == config


@given(st.lists(st.tuples(NAMES | FOREIGN_NAMES, st.lists(SCALARS.map(str), max_size=2)), max_size=4))
def test_any_words_give_a_config_or_an_input_error(flags):
    with contextlib.suppress(InputError):
        config = TrainConfig.from_argv([word for name, words in flags for word in (dashed(name), *words)])
        assert config.replace() == config


def test_the_line_overrides_the_file_which_overrides_the_defaults(tmp_path):
    (tmp_path / "flags.yaml").write_text("rows: 2\nrate: 5e-5\n")
    argv = ["--row-count", "4", "--rows", "3", "--config", str(tmp_path / "flags.yaml")]
    assert from_argv(Example, argv, {"rate": 1, "label": "x"}) == Example(3, 5e-5, "x")


def test_unknown_flags_are_handed_back_or_get_a_suggestion():
    unknown = []
    assert from_argv(Example, ["first", "--mine", "1", "2", "--fast"], unknown=unknown).fast
    assert unknown == ["first", "--mine", "1", "2"]
    with pytest.raises(InputError, match="unknown flag --row-cont; did you mean --row-count"):
        from_argv(Example, ["--row-cont", "1"])


@pytest.mark.parametrize(
    "values", [{"rows": 1.5}, {"rows": -1}, {"rows": True}, {"rate": "nan"}, {"style": "x"}, {"fast": 2}, {"label": []}]
)
def test_a_bad_value_is_refused(values):
    with pytest.raises(InputError, match=r"^--\S+ is "):
        from_values(Example, values)


def test_flag_names_are_unique():
    names = [name for setting in settings_of(TrainConfig) for name in (setting.name, *setting.aliases)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        ("", True),
        ("--position-embedding-type alibi", False),
        ("--use-post-ln --apply-residual-connection-post-layernorm", False),
    ],
)
def test_the_embeddings_norm_stands_where_bigscience_or_bert_has_it(flags, first):
    shape = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --embed-layernorm"
    model = TrainConfig.from_argv(f"{shape} {flags}".split()).model
    assert model.new_architecture(16, 8).norm_before_positions == first
