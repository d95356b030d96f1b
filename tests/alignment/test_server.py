"""Whole runs that draw from a stand-in for vLLM. The stand-in runs transformers, so `logprob_gap` is a real check."""

import pytest
import torch

import anyshard
from anyshard.alignment.server import carriers, nccl
from anyshard.errors import TrainingError
from tests.support.alignment import REWARDS, save_chat_model
from tests.support.fake_nccl import FakeNccl
from tests.support.lagging import assert_same_run, lagging_flags, orders_of, records_of, steps_of
from tests.support.vllm_server import StandIn


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return lagging_flags(tmp_path_factory.mktemp("server")) | {"train_iters": 3, "global_batch_size": 2}


@pytest.fixture
def flags(policy, server, tmp_path):
    return policy | {"rollout_server": server.url, "rollout_server_folder": tmp_path / "weights"}


def assert_on_policy(steps):
    assert len(steps) > 1
    assert all(step["grad_norm"] > 0 and step["logprob_gap"] < 1e-4 for step in steps)


def test_turns_are_drawn_from_the_weights_of_each_step_at_its_temperature(flags, server, monkeypatch):
    monkeypatch.setattr(carriers, "BUCKET_BYTES", 60_000)
    server.settings["logprobs_mode"] = "processed_logprobs"
    steps = steps_of(flags | {"rollout_lag": 0, "temperature": 0.7, "rollout_server": f"{server.url}/v1/"})
    assert_on_policy(steps)
    assert max(step["turns"] for step in steps) > 1
    assert not list(flags["rollout_server_folder"].iterdir())
    assert not server.paused


def test_a_run_with_a_lag_resumes_on_its_path_with_a_new_server(flags, policy, tmp_path):
    expected = steps_of(flags)
    assert [step["lag"] for step in expected] == [0, 1, 1]
    assert expected[0]["logprob_gap"] < 1e-4 < expected[1]["logprob_gap"]
    config = flags | {"save": tmp_path / "run"}
    first = steps_of(config | {"exit_interval": 1})
    with StandIn(policy["hf_model"]) as other:
        assert_same_run(first + steps_of(config | {"rollout_server": other.url, "generator_batch_size": 1}), expected)


@pytest.fixture
def by_nccl(flags, server, monkeypatch):
    server.nccl = FakeNccl()
    monkeypatch.setattr(nccl, "load_library", lambda on_cpu: server.nccl)
    monkeypatch.setattr(carriers, "BUCKET_BYTES", 60_000)
    return flags | {"rollout_server_folder": None, "rollout_lag": 0, "train_iters": 2}


def test_merged_adapters_go_by_nccl_to_a_server_that_was_left_in_an_update(by_nccl, server):
    server.incoming, server.paused = {}, True
    assert_on_policy(steps_of(by_nccl | {"lora_rank": 2, "lr": 2e-2, "top_k": 30, "top_p": 0.9}))
    assert server.paths.count("/init_weight_transfer_engine") == 1
    assert server.paths.count("/update_weights") > server.paths.count("/finish_weight_update")
    assert server.nccl.aborted.is_set() and not server.joined


def test_a_broadcast_that_nobody_receives_is_aborted_and_the_step_can_be_tried_again(by_nccl, server):
    def refuse(path):
        if path == "/update_weights":
            server.incoming = None

    with anyshard.RlTrainer(by_nccl) as trainer:
        server.before = refuse
        with pytest.raises(TrainingError, match="update_weights with status 500"):
            trainer.step()
        assert server.nccl.aborted.is_set() and server.paused
        server.before = lambda path: None
        assert trainer.step()["logprob_gap"] < 1e-4
    server.nccl.result = 5
    server.before = lambda path: "init" in path and server.stopped.wait()
    with pytest.raises(TrainingError, match=r"ncclCommInitRank fails \(invalid usage\)"):
        anyshard.RlTrainer(by_nccl)


@pytest.mark.slow
def test_weights_of_16_bits_go_by_nccl_as_they_are(by_nccl, server):
    with anyshard.RlTrainer(by_nccl | {"bf16": True}) as trainer:
        trainer.step()
        anyshard.stream_weights(trainer.live_model, (sent := {}).update)
        trainer.step()
    held = server.model.state_dict()
    assert all(t.dtype == torch.bfloat16 and torch.equal(t.float(), held[name].float()) for name, t in sent.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [("gpt2", {}), ("qwen3-moe", {}), ("qwen2", {"model_impl": "transformers"}), ("llama", {"algorithm": "dapo"})],
)
def test_other_families_and_dynamic_sampling(flags, tmp_path, family, more):
    save_chat_model(tmp_path / "model", family, max_position_embeddings=256)
    with StandIn(tmp_path / "model") as server:
        config = flags | {"hf_model": tmp_path / "model", "rollout_server": server.url, "rollout_lag": 0}
        assert_on_policy(steps_of(config | {"train_iters": 2} | more))


@pytest.mark.slow
def test_stop_strings_and_greedy_validation_give_what_the_generator_does(flags):
    config = flags | {"valid_data_path": flags["data_path"], "eval_temperature": 0, "max_new_tokens": 12}
    results = []
    for change in ({}, {"stop_strings": ["e", "t", "a", "n"]}):
        for place in ({}, {"rollout_server": None, "rollout_server_folder": None}):
            with anyshard.RlTrainer(config | change | place) as trainer:
                results.append(trainer.evaluate())
    assert results[0] == results[1] != results[2] == results[3]


def records_of_each(configs):
    return [records_of(config) for config in configs]


@pytest.mark.slow
def test_the_trainer_s_layout_does_not_show(flags, tmp_path):
    save_chat_model(tmp_path / "scorer", head="SequenceClassification", seed=1, num_labels=1, num_hidden_layers=2)
    flags |= {"valid_data_path": flags["data_path"], "eval_interval": 2, "eval_iters": 1}
    single = {"environment": None, "max_turns": None, "reward_function": f"{REWARDS}:letters"}
    cases = [
        (flags, {"tp": 2, "pp": 2}),
        (flags | {"lora_rank": 2, "lr": 2e-2, "rollout_lag": 2}, {"fsdp": True, "cp": 2}),
        (flags | {"algorithm": "ppo", "reward_model": tmp_path / "scorer", "ema_decay": 0.5}, {"pp": 2}),
        ({key: value for key, value in (flags | single).items() if value} | {"rollout_lag": 0}, {"zero_stage": 3}),
    ]
    expected = records_of_each([config for config, _ in cases])
    orders_of(flags).write_text("dawdle")
    by_layout = anyshard.spawn(records_of_each, 4, [config | layout for config, layout in cases])[0]
    orders_of(flags).unlink()
    for (config, _), got, alone in zip(cases, by_layout, expected, strict=True):
        steps = ([record for record in each if "loss" in record] for each in (got, alone))
        assert_same_run(*steps, scored_by_a_model="reward_model" in config)
        ours, theirs = ([record["valid_reward"] for record in each if "valid_loss" in record] for each in (got, alone))
        assert ours == pytest.approx(theirs, abs=1e-5)
    assert_on_policy([record for record in by_layout[-1] if "loss" in record])
