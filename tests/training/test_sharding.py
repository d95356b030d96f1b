"""ZeRO stages 2 and 3 give the one-process run, and hold little more than a rank's share."""

import weakref

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.state.streaming import StreamedBucket
from tests.support import insides
from tests.support.alignment import QUESTIONS, REWARDS, run_rl, save_chat_model, write_records
from tests.support.runs import AWKWARD, GPT2, assert_identical, assert_same_steps, join_boxes, run_all

SHORT = {"train_iters": 3, "split": "90,10", "eval_iters": 1, "adam_eps": 1e-5}
MODELS = {
    "awkward": AWKWARD | SHORT,
    "gpt2": GPT2 | SHORT | {"optimizer": "lamb", "untie_embeddings_and_output_weights": True, "global_batch_size": 2},
    "lora": AWKWARD | SHORT | {"lora_rank": 2, "use_post_ln": True, "apply_residual_connection_post_layernorm": True},
}
STREAMED, FULL = {"keep_gathered": False, "micro_batch_size": 1}, {"recompute_granularity": "full"}
CASES = {
    3: [
        ("awkward", {"zero_stage": 2, "micro_batch_size": 1}),
        ("awkward", {"fsdp": True, "micro_batch_size": 2, "recompute_num_layers": 2} | FULL),
        ("gpt2", {"fsdp": True}),
        ("lora", {"fsdp": True, "keep_gathered": True, "micro_batch_size": 1}),
    ],
    4: [
        ("awkward", {"fsdp": True, "shard_size": 2, "micro_batch_size": 1}),
        ("gpt2", {"use_distributed_optimizer": True, "shard_size": 3}),
        ("awkward", {"fsdp": True, "pp": 2, "pipeline_schedule": "zero-bubble"} | STREAMED),
        ("awkward", {"zero_stage": 2, "pp": 2, "pipeline_schedule": "zero-bubble", "micro_batch_size": 1}),
        ("awkward", {"fsdp": True, "pp": 2, "pipeline_schedule": "interleaved"} | STREAMED | FULL),
        ("lora", {"fsdp": True, "pp": 2, "pipeline_schedule": "varuna"} | STREAMED),
        ("gpt2", {"fsdp": True, "tp": 2, "sequence_parallel": True, "recompute_granularity": "selective"}),
    ],
    6: [("awkward", {"fsdp": True, "tp": 3, "micro_batch_size": 2})],
}


@pytest.fixture(scope="module")
def alone():
    return dict(zip(MODELS, run_all(1, list(MODELS.values()))))


@pytest.mark.parametrize("processes", CASES)
def test_sharding_gives_the_one_process_run(alone, processes):
    cases = CASES[processes]
    for (name, layout), got in zip(cases, run_all(processes, [MODELS[name] | layout for name, layout in cases])):
        expected, close = alone[name], {"msg": lambda text, layout=layout: f"{layout}: {text}"}
        assert_same_steps(got.steps, expected.steps)
        torch.testing.assert_close(got.validations, expected.validations, rtol=1e-4, atol=0, **close)
        torch.testing.assert_close(got.tensors(), expected.tensors(), rtol=1e-3, atol=1e-4, **close)
        if name != "gpt2":
            gradients = (join_boxes(each.gradients) for each in (got, expected))
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5, **close)


def test_in_16_bits_a_resumed_run_is_identical_and_stage_3_follows_stage_0(tmp_path):
    flags = MODELS["awkward"] | {"bf16": True, "micro_batch_size": 2}
    sharded, saving = flags | {"fsdp": True}, {"save": tmp_path / "run", "async_save": True}
    exports = [{"export_hf": tmp_path / name} for name in ("plain", "sharded")]
    configs = [flags | exports[0], sharded | exports[1], sharded | saving | {"exit_interval": 1}, sharded | saving]
    plain, whole, _, resumed = run_all(2, configs)
    assert_same_steps(whole.steps, plain.steps, rel=0.01)
    assert_identical(resumed.tensors(), whole.tensors())
    exported = open_checkpoint(tmp_path / "sharded")
    for name in exported.pieces:
        assert torch.equal(exported.read(name), whole.tensors()[name].bfloat16()), name


def watch_memory(flags):
    """Return the most streamed elements that a rank held whole at once: weights, and gradients."""
    with anyshard.Trainer(flags) as trainer:
        buckets = [b for b in insides.engine_of(trainer).parameters.buckets if isinstance(b, StreamedBucket)]
        most = [0, 0]

        def note(*_):
            weights = sum(b.weights.untyped_storage().nbytes() for b in buckets) // 4
            most[:] = max(most[0], weights), max(most[1], sum(b.size for b in buckets if b.is_open))

        for bucket in buckets:
            for param in bucket.params:
                param.on_gradient = note
        for block in insides.engine_of(trainer).staged.stages[0].blocks:
            block.register_forward_hook(note)
        trainer.step()
        left = sum(b.weights.untyped_storage().nbytes() + b.is_open for b in buckets)
        return [count / buckets[1].size for count in most], left


@pytest.mark.parametrize(("overlap", "blocks"), [(True, 2), (False, 1)])
def test_a_rank_holds_two_blocks_of_weights_and_none_between_steps(overlap, blocks):
    flags = AWKWARD | {"num_layers": 8, "vocab_size": 20, "fsdp": True, "micro_batch_size": 1}
    for (weights, gradients), left in anyshard.spawn(watch_memory, 2, flags | {"overlap_param_gather": overlap}):
        assert (weights, gradients, left) == (blocks, 1, 0)


def watch_gradients(flags):
    """Return the most bytes of whole gradients that a rank held, summed or not, and the sizes of its buckets."""
    with anyshard.Trainer(flags) as trainer:
        buckets = [b for b in insides.engine_of(trainer).parameters.buckets if isinstance(b, StreamedBucket)]
        alive, totals = weakref.WeakSet(), []

        def note(param):
            alive.add(param.buffer.untyped_storage())
            totals.append(sum(storage.nbytes() for storage in alive))

        for param in (param for bucket in buckets for param in bucket.params):
            param.on_gradient = lambda param=param: note(param)
        trainer.step()
        return max(totals), [4 * bucket.size for bucket in buckets]


@pytest.mark.parametrize("overlap", [True, False])
def test_the_embeddings_whole_gradient_is_gone_when_the_next_micro_batch_reaches_the_head(overlap):
    flags = AWKWARD | {"num_layers": 2, "vocab_size": 1000, "untie_embeddings_and_output_weights": True}
    flags |= {"zero_stage": 2, "overlap_grad_reduce": overlap} | STREAMED
    for most, (head, block, *_) in anyshard.spawn(watch_gradients, 2, flags):
        assert most == head + overlap * block


def change_stages(flags):
    with anyshard.Trainer(flags | {"fsdp": True}) as trainer:
        steps, stages, streamed = [], [], {}
        for layout in ({"zero_stage": 2}, {"tp": 2, "use_distributed_optimizer": True}, {"tp": 1, "fsdp": True}):
            steps.append(trainer.step())
            trainer.relayout(**layout)
            stages.append(insides.engine_of(trainer).mesh.dense.zero)
        anyshard.stream_weights(trainer.live_model, streamed.update)
        return steps, stages, {name: tensor.numpy() for name, tensor in streamed.items()}


def test_a_run_changes_its_stage_in_memory_and_streams_whole_weights(alone):
    steps, stages, streamed = anyshard.spawn(change_stages, 2, MODELS["awkward"])[0]
    assert_same_steps(steps, alone["awkward"].steps)
    expected = alone["awkward"].tensors()["layers.3.down.weight"]
    torch.testing.assert_close(
        torch.from_numpy(streamed["model.layers.3.mlp.down_proj.weight"]), expected, rtol=0, atol=1e-4
    )
    assert stages == [2, 0, 3]


def test_dpo_and_ppo_shard_all_their_models(tmp_path):
    save_chat_model(tmp_path / "policy")
    save_chat_model(tmp_path / "judge", head="SequenceClassification", num_labels=1, pad_token_id=1)
    records = [{"prompt": question, "chosen": "yes", "rejected": "no, " + question} for question in QUESTIONS]
    flags = {"hf_model": tmp_path / "policy", "data_path": write_records(tmp_path / "data.jsonl", records)}
    flags |= {"global_batch_size": 3, "train_iters": 2, "lr": 1e-3, "quiet": True, "threads": 1, "seq_length": 40}
    sharded, drawn = {"fsdp": True, "micro_batch_size": 1}, {"max_new_tokens": 4, "input_key": "prompt"}
    assert_same_steps(run_all(2, [flags | sharded])[0].steps, run_all(1, [flags])[0].steps)
    configs = [
        flags | drawn | {"algorithm": "ppo", "reward_model": tmp_path / "judge"},
        flags | drawn | {"algorithm": "online-dpo", "reward_function": f"{REWARDS}:letters", "lora_rank": 2},
    ]
    for got, expected in zip(run_rl(2, *(config | sharded for config in configs)), run_rl(1, *configs)):
        # PPO's loss is zero but for rounding, since its advantages are whitened.
        assert got.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)
        assert got.column("reward") == pytest.approx(expected.column("reward"), abs=1e-4)


def test_a_setting_that_the_ranks_do_not_allow_is_named_and_the_run_goes_on(capfd):
    run_all(1, [AWKWARD | {"train_iters": 1, "use_torch_fsdp2": True}])
    assert "ZeRO stage 3 has no effect with one replica" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("line", "stage", "dialect"),
    [
        ("--zero-stage 1", 1, "bigscience"),
        ("--zero-stage 2", 2, "nvidia"),
        ("--fsdp", 3, "nvidia"),
        ("--use-torch-fsdp2", 3, "nvidia"),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", 2, "nvidia"),
        ("--data-parallel-sharding-strategy optim_grads", 0, "nvidia"),
    ],
)
def test_each_spelling_gives_its_stage(line, stage, dialect):
    config = anyshard.TrainConfig.from_argv(line.split())
    assert (config.parallel.zero, config.run.dialect) == (stage, dialect)
