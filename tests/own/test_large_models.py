"""Users' models that no rank holds whole: built on meta, sharded, and split by a map."""

import functools

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import anyshard
from anyshard import InputError, Task
from anyshard.model.split_modules.plan import Split
from anyshard.own.casts import casting_again
from anyshard.own.model import OwnModel
from tests.own.test_layouts import CONSTANT, TASKS, assert_same_run
from tests.support.runs import assert_same_steps
from tests.support.split_tasks import DECODER, HEAD, Decoder, convolution_task, decoder_on_meta, decoder_task
from tests.support.tasks import FLAGS, plain_training, run_tasks

SPLIT = {"decoder": (decoder_task, {"optimizer": "lamb"}), "convolutions": (convolution_task, {"optimizer": "sgd"})}
ALL = TASKS | SPLIT | {"muon": (decoder_task, {"optimizer": "muon"})}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
LAYOUTS = {
    "tp3": (3, {"tp": 3}),
    "fsdp": (3, {"fsdp": True, "micro_batch_size": 2}),
    "zero2": (3, {"zero_stage": 2, "micro_batch_size": 1}),
    "tp4": (4, {"tp": 4, **RECOMPUTED}),
    "tp2 pp2": (4, {"tp": 2, "pp": 2, "pipeline_schedule": "zero-bubble"}),
    "tp2 fsdp": (4, {"tp": 2, "fsdp": True, **RECOMPUTED}),
    "pp2 fsdp": (4, {"pp": 2, "fsdp": True, "pipeline_schedule": "varuna", "keep_gathered": False}),
    "pp2 fsdp interleaved": (4, {"pp": 2, "fsdp": True, "pipeline_schedule": "interleaved"}),
}
QUICK = [("decoder", "tp3"), ("convolutions", "tp3"), ("tied", "fsdp")]
SLOW = [
    (task, layout)
    for task in ALL
    for layout, (_, flags) in LAYOUTS.items()
    if (task, layout) not in QUICK and not ("tp" in flags and task in TASKS)
    if not (task == "convolutions" and "interleaved" in layout)
]


@functools.cache
def alone(task):
    return run_tasks(1, [ALL[task]])[0]


@functools.cache
def runs(quick, processes):
    cases = [(task, layout) for task, layout in (QUICK if quick else SLOW) if LAYOUTS[layout][0] == processes]
    return dict(zip(cases, run_tasks(processes, [(ALL[t][0], LAYOUTS[name][1] | ALL[t][1]) for t, name in cases])))


@pytest.mark.parametrize(("task", "layout"), QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW])
def test_the_layout_does_not_change_the_result(task, layout):
    assert_same_run(runs((task, layout) in QUICK, LAYOUTS[layout][0])[task, layout], alone(task))


def test_a_sharded_weight_is_not_left_in_the_module_without_its_memory():
    assert runs(True, 3)["tied", "fsdp"].gradients[0] & {"shared.weight", "shared.bias"} == {"shared.bias"}


@pytest.mark.slow
def test_a_split_model_from_safetensors_trains_as_in_plain_pytorch(tmp_path):
    theirs = Decoder(dropout=0.0)
    save_file({n: t for n, t in theirs.state_dict().items() if n != "embedding.weight"}, tmp_path / "w.safetensors")
    task = functools.partial(decoder_task, functools.partial(decoder_on_meta, 0.0), weights=tmp_path)
    (run,) = run_tasks(4, [(task, CONSTANT | {"tp": 2, "fsdp": True})])
    losses, norms = plain_training(theirs, decoder_task(), steps=4, batch_size=7, lr=0.01)
    assert run.column("loss") == pytest.approx(losses, rel=1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-3)


def moving(flags):
    with anyshard.TaskTrainer(FLAGS | flags, decoder_task()) as trainer:
        steps = [trainer.step()]
        for layout in ({"tp": 1, "fsdp": True}, {"tp": 3, "fsdp": False}):
            trainer.relayout(**layout)
            steps.append(trainer.step())
        trainer.save()
        return steps


@pytest.mark.slow
def test_a_split_run_changes_its_layout_and_resumes_under_another(tmp_path):
    flags = SPLIT["decoder"][1] | {"save": tmp_path}
    steps = anyshard.spawn(moving, 3, flags | {"tp": 3})[0]
    (last,) = run_tasks(2, [(decoder_task, flags | {"tp": 2})])
    assert_same_steps([*steps, *last.steps], alone("decoder").steps)
    torch.testing.assert_close(last.tensors(), alone("decoder").tensors(), rtol=1e-3, atol=2e-5)


@pytest.mark.slow
def test_16_bit_runs_are_the_same_with_and_without_sharding_and_close_when_split():
    half = SPLIT["decoder"][1] | {"bf16": True}
    plain, sharded, split = run_tasks(2, [(decoder_task, half | f) for f in ({}, {"fsdp": True}, {"tp": 2})])
    assert_same_steps(sharded.steps, plain.steps)
    assert split.column("loss") == pytest.approx(alone("decoder").column("loss"), rel=0.03)


def test_a_cast_of_a_weight_is_made_again_for_the_backward_pass():
    layer, x = nn.Linear(4, 3), torch.ones(2, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), casting_again([layer.weight]):
        y = layer(x)
    layer.weight.data.fill_(2)
    y.sum().backward()
    assert torch.equal(x.grad, torch.full((2, 4), 6.0))


def without(*patterns):
    return {pattern: split for pattern, split in DECODER.items() if pattern not in patterns}


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (without("*.heads"), "section 1 of the model fails .*name in the map each attribute"),
        (DECODER | {"*.experts.gate_up": Split(1, granule=2)}, "the result differs"),
        (without("*.experts"), "the result differs"),
        ({"*.upp": 0}, "'[*].upp' names no layer"),
        ({"*.up": 2}, "no dimension 2"),
        ({"*.up": Split(0, granule=HEAD)}, "13, which makes no granules of 4"),
        ({"*.up": 0, "blocks.0.u?": 1}, "in different ways"),
        ({"embedding": 0, "head": 1}, "are one tensor"),
    ],
)
def test_a_wrong_map_is_refused_at_the_start_under_any_layout(splits, message):
    with pytest.raises(InputError, match=message):
        OwnModel(decoder_task(tensor_parallel=splits), 0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x):
        x = self.first(x)
        return self.down(self.up(x) * self.gate(x)).square().mean()


def test_a_map_with_the_right_loss_and_a_wrong_gradient_is_refused():
    def model(splits):
        return OwnModel(Task(Gated, list(torch.eye(4)), tensor_parallel={"up": 0, "down": 1} | splits), 0)

    with pytest.raises(InputError, match=r"the gradient of first.\w+ differs.*Split\(None\)"):
        model({})
    mended = model({"gate": Split(None)})
    assert {name for name, spec in mended.tensors().items() if spec.partial} == {"gate.weight", "gate.bias"}
    with pytest.raises(InputError, match=r"--tp 7 is more than the 6 granules of up.weight"):
        mended.layout(anyshard.TrainConfig.from_dict({"tp": 7}).parallel, 7)


class Ruled(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.device("meta"):
            self.attention, self.norm = nn.MultiheadAttention(32, 2), nn.BatchNorm1d(32)
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
            self.token = nn.Parameter(torch.zeros(32))
        self.real = nn.Parameter(torch.full((32,), 7.0))

    def _init_weights(self, part):
        if type(part) is nn.Linear:
            nn.init.normal_(part.weight, std=2.0)

    def forward(self, x):
        return self.norm(self.second(self.first(x + self.token))).mul(self.real).mean()


def scale(model):
    model.token.fill_(3)
    model.second.weight.mul_(0.25)


def starting(seed=0, **options):
    notes = []
    source = OwnModel(Task(Ruled, list(torch.eye(32)), **options), seed).starting_weights(None, False, notes)
    return {name: source.read(name) for name in source.pieces}, notes


def test_a_model_on_meta_starts_from_its_own_rules():
    values, again, other = (starting(seed, init=scale)[0] for seed in (0, 0, 1))
    assert [float(values[f"{name}.weight"].std()) for name in ("first", "second")] == pytest.approx([2, 0.5], rel=0.1)
    assert not torch.equal(values["first.weight"], 4 * values["second.weight"])
    assert set(values["token"].tolist()) == {3} and set(values["real"].tolist()) == {7}
    assert values["norm.num_batches_tracked"] == 0 and values["norm.running_var"].eq(1).all()
    # Its parent overrides the rule of this layer.
    assert not values["attention.out_proj.bias"].any()
    torch.testing.assert_close(values, again, rtol=0, atol=0)
    assert not torch.equal(values["first.weight"], other["first.weight"])


def test_a_tensor_that_nothing_fills_is_refused():
    with pytest.raises(InputError, match="token is on the meta device, and nothing gives it values"):
        starting()
    with pytest.raises(InputError, match="a generator of its own"):
        starting(init=lambda model: model.token.normal_(generator=torch.Generator()))


def test_weights_come_from_shards_and_what_does_not_fit_is_named(tmp_path):
    token, first = torch.randn(32).bfloat16(), torch.randn(32, 32)
    save_file({"token": token, "extra": torch.ones(1)}, tmp_path / "a.safetensors")
    save_file({"first.weight": first, "real": torch.ones(5)}, tmp_path / "b.safetensors")
    values, (kept, unused) = starting(weights=tmp_path)
    assert torch.equal(values["token"], token.float()) and torch.equal(values["first.weight"], first)
    assert "real is [5] there, not [32]" in kept and unused.endswith(": extra.")
    torch.save({}, tmp_path / "old.pt")
    save_file({"module.token": token}, tmp_path / "prefixed.safetensors")
    save_file({"token": token.to(torch.int8)}, tmp_path / "small.safetensors")
    causes = {"old.pt": "save_file", "prefixed.safetensors": "like module.token", "small.safetensors": "quantised"}
    for name, message in (causes | {"absent": "do not exist", "": "several files"}).items():
        with pytest.raises(InputError, match=message):
            starting(weights=tmp_path / name)
