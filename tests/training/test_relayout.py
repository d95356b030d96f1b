import gc
import json
import weakref

import pytest

import anyshard
from tests.support.models import save_tiny_model
from tests.support.runs import AWKWARD, assert_identical, assert_same_steps, join_boxes, read_records, run
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer

COURSE = [
    {"tp": 2, "pp": 2, "layer_split": (1, 4), "sequence_parallel": True},
    {"tp": 1, "pp": 1, "use_distributed_optimizer": True, "micro_batch_size": 1},
    {"pp": 2, "pipeline_schedule": "interleaved"},
    {"tp": 4, "pp": 1, "pipeline_schedule": "1f1b"},
]
SHORT = AWKWARD | {"train_iters": 5}


def state_of(trainer):
    trainer._run.engine.parameters.settle()
    flat = trainer._run.engine.parameters
    rounded = [(f"rounded/{name}", box, tensor) for name, box, tensor in flat.weights()]
    return [(name, box, tensor.float().numpy().copy()) for name, box, tensor in flat.owned() + rounded]


def take_courses(configs, course):
    results = []
    for config in configs:
        with anyshard.Trainer(config) as trainer:
            steps, states = [trainer.step()], []
            for flags in course:
                before = state_of(trainer)
                trainer.relayout(**flags)
                states.append((before, state_of(trainer)))
                steps.append(trainer.step())
            for flags, message in (({"tp": 3}, "multiple of 3"), ({"lr": 1}, "cannot change --lr")):
                with pytest.raises(anyshard.InputError, match=message):
                    trainer.relayout(**flags)
            with pytest.raises(anyshard.InputError, match="different layouts"):
                trainer.relayout(micro_batch_size=1 + trainer.live_model.mesh.rank)
            trainer.train()
        results.append((steps, states))
    return results


def assert_nothing_changed(by_rank):
    for moves in zip(*(states for _, states in by_rank)):
        assert_identical(*(join_boxes([held for move in moves for held in move[side]]) for side in (1, 0)))


@pytest.mark.slow
def test_muons_momentum_moves_with_the_experts():
    config = SHORT | {"optimizer": "muon", "num_experts": 5, "param_groups": "*.key.*:optimizer=adam"}
    course = [{"pp": 2, "zero_stage": 1}, {"pp": 1, "ep": 4}, {"tp": 2, "ep": 2, "fsdp": True}]
    (by_rank,) = zip(*anyshard.spawn(take_courses, 4, [config], course))
    assert_same_steps(by_rank[0][0], run(config).steps[:4])
    assert_nothing_changed(by_rank)


def test_a_run_goes_on_unchanged_through_four_layouts(tmp_path):
    metrics = tmp_path / "metrics.jsonl"
    configs = [SHORT | {"metrics_file": metrics}, SHORT | {"bf16": True, "optimizer": "lamb", "lora_rank": 2}]
    plain, mixed = zip(*anyshard.spawn(take_courses, 4, configs, COURSE))
    assert_same_steps(plain[0][0], run(SHORT).steps)
    assert_nothing_changed(plain)
    assert_nothing_changed(mixed)
    grids = [(1, 1, 4), (2, 2, 1), (1, 1, 4), (1, 2, 2), (4, 1, 1)]
    assert [(step["tp"], step["pp"], step["dp"]) for step in plain[0][0]] == grids
    events = [record for record in read_records(metrics) if record.get("event") == "relayout"]
    assert [(e["iteration"], (e["tp"], e["pp"], e["dp"])) for e in events] == list(enumerate(grids))[1:]


def test_the_reference_model_of_dpo_moves_too(tmp_path):
    save_tiny_model("llama", tmp_path / "model", vocab_size=VOCAB_SIZE)
    write_tokenizer(tmp_path / "model")
    pairs = [{"prompt": f"{n} is", "chosen": " good" * (n % 3 + 1), "rejected": f" bad {n}"} for n in range(12)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    dpo = {"hf_model": tmp_path / "model", "data_path": tmp_path / "pairs.jsonl", "objective": "dpo", "seq_length": 32}
    dpo |= {"global_batch_size": 3, "train_iters": 3, "lr": 1e-3, "quiet": True, "threads": 1}
    configs = [dpo | {"save": tmp_path / "run"}, dpo | {"lora_rank": 2}]
    results = anyshard.spawn(take_courses, 2, configs, [{"pp": 2}, {"pp": 1, "tp": 2}])[0]
    for config, (steps, _) in zip(configs, results):
        assert_same_steps(steps, run(config | {"save": None}).steps)
    assert (tmp_path / "run" / "iter_0000003").is_dir()


def test_a_callback_may_change_the_layout_and_the_checkpoint_resumes(tmp_path):
    def change(trainer, record):
        if "loss" in record and trainer.iteration == 2:
            trainer.relayout(micro_batch_size=2, recompute_granularity="full")

    config = SHORT | {"save": tmp_path, "save_interval": 1, "async_save": True, "eval_interval": 2}
    with anyshard.Trainer(config | {"exit_interval": 3}, [change]) as trainer:
        trainer.train()
        assert trainer.config.parallel.micro_batch_size == 2
    assert_same_steps(run(config).steps, run(SHORT).steps[3:])


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_the_old_layouts_memory_is_given_up_at_once(optimizer):
    with anyshard.Trainer(SHORT | {"bf16": True, "optimizer": optimizer}) as trainer:
        trainer.step()
        parameters = trainer._run.engine.parameters
        old = [weakref.ref(t) for b in parameters.trainable for t in (b.weights, b.own_gradients, b.master)]
        old += [weakref.ref(t) for own in parameters.optimizer_state.runs for t in own.tensors()]
        gc.disable()
        try:
            trainer.relayout(micro_batch_size=2)
            assert old and not any(buffer() is not None for buffer in old)
        finally:
            gc.enable()
