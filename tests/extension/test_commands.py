"""Extensions outside plain training: generation, RL, classes of transformers, and the other commands."""

import json

import pytest
import torch
import transformers

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from tests.support.alignment import REWARDS, run_rl
from tests.support.runs import as_argv, assert_same_steps, read_records, run, run_all

pytestmark = pytest.mark.slow
SQUARED = """
import torch
import anyshard


class Squared(anyshard.Layer):
    replaces, blocks = "mlp", (1,)
    splits = {"up.weight": 0, "down.weight": 1}

    def __init__(self, sizes):
        super().__init__()
        self.up = torch.nn.Linear(sizes.hidden_size, 21, bias=False)
        self.down = torch.nn.Linear(21, sizes.hidden_size, bias=False)

    def forward(self, x):
        return self.down(self.up(x).square())
"""


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    """A checkpoint with a user's layer, and the flag that names its file."""
    folder = tmp_path_factory.mktemp("squared")
    (folder / "squared.py").write_text(SQUARED)
    anyshard.train(flags | {"save": folder / "run"}, extensions=[folder / "squared.py"])
    return str(folder / "run"), ["--extension", str(folder / "squared.py")]


@pytest.mark.parametrize("layout", [[], ["--tp", "2"]])
def test_a_model_with_a_users_layer_generates_what_transformers_would(flags, trained, tmp_path, capfd, layout):
    (run_folder, extension), stored = trained, open_checkpoint(trained[0])
    anyshard.train(flags | {"save": tmp_path, "lr": 0, "train_iters": 1, "extension": extension[1]})
    model, start = transformers.AutoModelForCausalLM.from_pretrained(flags["hf_model"]), open_checkpoint(tmp_path)
    up, down = (start.read(f"layers.1.Squared.{name}.weight") for name in ("up", "down"))
    assert not torch.equal(up, stored.read("layers.1.Squared.up.weight")), f"{run_folder} has not trained the layer"
    model.model.layers[1].mlp.forward = lambda x: (x @ up.T).square() @ down.T
    prompt = transformers.AutoTokenizer.from_pretrained(flags["hf_model"]).encode("the thin")
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()
    capfd.readouterr()
    words = ["--load", str(tmp_path), "--prompt", "the thin", "--max-new-tokens", "6", "--temperature", "0", "--json"]
    assert main(["generate", *words, *extension, *layout]) == 0
    assert json.loads(capfd.readouterr().out)["tokens"] == expected


def test_the_checkpoint_commands(trained, tmp_path, capsys):
    folder, extension = trained
    assert main(["checkpoint", "inspect", folder]) == main(["checkpoint", "verify", folder]) == 0
    assert main(["checkpoint", "average", folder, folder, "--output", str(tmp_path / "mean")]) == 0
    assert main(["checkpoint", "diff", folder, str(tmp_path / "mean")]) == 0
    for form, message in (("hf", "Squared"), ("megatron-core", "which has extension layers")):
        capsys.readouterr()
        assert main(["checkpoint", "convert", folder, str(tmp_path / form), "--to", form, *extension]) == 2
        assert message in capsys.readouterr().err
    assert main(["generate", "--load", folder, "--prompt", "the"]) == 2
    assert "'Squared'; give the file" in capsys.readouterr().err


def test_the_planner_measures_a_users_layer(flags, trained, examples, tmp_path, capsys):
    own = as_argv({name: flags[name] for name in ("hf_model", "seq_length", "global_batch_size", "threads")})
    extensions = [*trained[1], "--extension", examples["gated_conv"], "--extension", examples["lion"]]
    assert main(["profile", *own, *extensions, "--nproc-per-node", "1", "--output", str(tmp_path / "p.json")]) == 0
    capsys.readouterr()
    assert main(["plan", "--profile-file", str(tmp_path / "p.json"), "--devices", "2", "--json", *extensions]) == 0
    assert json.loads(capsys.readouterr().out)


def test_rl_takes_a_term_a_rule_and_a_layer(flags, trained, examples):
    config = {name: flags[name] for name in ("data_path", "input_key", "quiet", "threads", "global_batch_size")}
    config |= {"load": trained[0], "reward_function": f"{REWARDS}:letters", "max_new_tokens": 5, "train_iters": 2}
    config |= {"samples_per_prompt": 3, "lr": 1e-3, "adam_eps": 1e-4}
    extended = config | {"extension": [trained[1][1], examples["confidence"], examples["polar"]]}
    alone, plain = run_rl(1, extended, config | {"extension": trained[1][1]})
    [split] = run_rl(2, extended | {"pp": 2, "generator_tp": 2})
    assert alone.column("Confidence/entropy") == pytest.approx(alone.column("entropy"), rel=1e-4)
    for key in ("reward", "entropy", "grad_norm"):
        assert split.column(key) == pytest.approx(alone.column(key), rel=1e-4), key
    assert alone.column("reward")[0] == plain.column("reward")[0]
    assert alone.column("grad_norm")[0] != pytest.approx(plain.column("grad_norm")[0], rel=1e-4), "no term in it"


def test_a_class_of_transformers_takes_terms_and_rules(flags, examples):
    jobs = [("confidence", "polar"), ("by_example", "lion")]
    configs = [flags | {"extension": [examples[name] for name in job]} for job in jobs]
    hosted = [c | {"model_impl": "transformers"} | layout for c, layout in zip(configs, [{"fsdp": True}, {"pp": 2}])]
    for ours, config in zip(run_all(2, hosted), configs):
        assert_same_steps(ours.steps, run(config).steps)


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 5), anyshard.CutPoint(), torch.nn.Linear(5, 1))


def squared_output(model, batch):
    return model(batch[0]).square().mean()


def test_a_task_takes_a_rule_and_callbacks_but_no_objective(examples, tmp_path, capfd):
    task = anyshard.Task(two_layers, torch.utils.data.TensorDataset(torch.eye(4)), loss=squared_output)
    config = {"train_iters": 2, "lr": 0.01, "lr_decay_style": "constant", "weight_decay": 0, "global_batch_size": 4}
    config |= {"pp": 2, "save": tmp_path, "save_interval": 1, "metrics_file": tmp_path / "run.jsonl"}
    anyshard.train(config, task, extensions=[examples["lion"], examples["spikes"]])
    assert "does not act on" not in capfd.readouterr().err
    first, second = (open_checkpoint(tmp_path, step).read("0.weight") for step in (1, 2))
    torch.testing.assert_close((second - first).abs(), torch.full((5, 4), 0.01))
    assert sum("mean_grad_norm" in record for record in read_records(tmp_path / "run.jsonl")) == 2
    with pytest.raises(anyshard.InputError, match="a task has its own model and loss"):
        anyshard.train(config | {"pp": 1, "save": None}, task, extensions=[examples["confidence"]])
