"""What is wrong in a user's file, or missing at a resume, is named before the first step."""

from pathlib import Path

import pytest

import anyshard

# An example of the manual, a change to it, and what the message must say.
SPOILED = [
    ("lion", ("import anyshard", "import anyshard\n1 / 0"), "ZeroDivisionError: division by zero (line 2)"),
    ("lion", ("class Lion", "class Lion:: "), "SyntaxError"),
    ("lion", ("(anyshard.UpdateRule)", ""), "has no subclass of anyshard.Objective"),
    ("lion", ('("momentum",)', '"momentum"'), "Lion.state is 'momentum'"),
    ("lion", ("self, gradient,", "self, grad,"), "Lion.direction takes `grad`"),
    ("lion", ("self, gradient,", "gradient,"), "lacks `self`"),
    ("lion", ("return direction", "return gradient / gradient.norm()"), "does not work element by element"),
    ("confidence", ('"sure"', '"tokens"'), "the run reports tokens already"),
    ("confidence", ("-0.1", "None"), "Confidence.coefficients"),
    ("confidence", (": entropy,", ": entropy - entropy.mean(),"), "the micro-batch size would change the run"),
    ("gated_conv", ('"attention"', '"ffn"'), 'set it to "attention" or "mlp"'),
    ("gated_conv", ("slice(0, None, 2)", "(7,)"), "the model has the blocks 0 to 2"),
    ("gated_conv", ("sizes.hidden_size", "sizes.width"), "AttributeError"),
    ("gated_conv", ("(0, 0, 2, 0)", "(0, 0, 1, 1)"), "lets a token see later ones"),
    ("gated_conv", ("self.value(x)", "nn.functional.dropout(self.value(x))"), "draws random numbers"),
    ("gated_conv", ("self.value(x)", "self.value(x - x.mean(0))"), "mixes the examples of a batch"),
    ("gated_conv", ('"attention"', '"mlp"'), "Set mixes_tokens = True"),
    ("gated_conv", ('"taps": 1, ', ""), "fails on half of its `splits`"),
    ("gated_conv", ("self.out = nn.Linear(width, width, bias=False)", "self.out = nn.Linear(width, width)"), "add up"),
]


@pytest.mark.parametrize(("name", "change", "message"), SPOILED, ids=[case[2][:30] for case in SPOILED])
def test_a_spoiled_example_is_refused_by_a_dry_run(flags, examples, tmp_path, name, change, message):
    code = Path(examples[name]).read_text()
    assert change[0] in code
    (tmp_path / "mine.py").write_text(code.replace(*change))
    with pytest.raises(anyshard.InputError) as refusal:
        anyshard.train(flags | {"extension": str(tmp_path / "mine.py"), "dry_run": True})
    assert message in str(refusal.value)


def test_a_resume_names_the_class_that_it_lacks(flags, examples, tmp_path):
    files = {"Confidence": examples["confidence"], "Lion": examples["lion"], "GatedConv": examples["gated_conv"]}
    config = flags | {"save": tmp_path, "exit_interval": 1}
    anyshard.train(config, extensions=list(files.values()))
    for name in files:
        with pytest.raises(anyshard.InputError, match=f"'{name}'; give the file that defines that class"):
            anyshard.train(config, extensions=[file for other, file in files.items() if other != name])
