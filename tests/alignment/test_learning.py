"""The learner on made-up trajectories of several turns, against TRL, the papers' formulas and one process."""

import copy
import dataclasses
import types
from collections import defaultdict

import numpy as np
import pytest
import torch

import anyshard
from anyshard.alignment.algorithm import load_algorithm
from anyshard.alignment.figures import describe
from anyshard.cli.main import main
from tests.support.alignment import (
    PLAIN_SGD,
    QUESTIONS,
    REWARDS,
    assert_same_gradients,
    run_rl,
    save_chat_model,
    train_with_trl,
    trl_settings,
    write_records,
)
from tests.support.models import save_tiny_model
from tests.support.runs import as_argv, join_boxes
from tests.support.trajectories import (
    MOST_NEW_TOKENS,
    TEMPERATURE,
    distributions,
    drawn_by,
    joined,
    learn,
    learn_each,
    log_probs,
    made_up,
)

LR = 0.01


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`older` is near the policy, as the weights of a few steps ago are."""
    folder = tmp_path_factory.mktemp("learning")
    policy, other = save_chat_model(folder / "policy"), save_chat_model(folder / "other", seed=1)
    older, noise = copy.deepcopy(policy), torch.Generator().manual_seed(0)
    for parameter in older.parameters():
        parameter.data += 0.004 * torch.randn(parameter.shape, generator=noise)
    return types.SimpleNamespace(folder=folder, policy=policy, other=other, older=older)


@pytest.fixture(scope="module")
def flags(models):
    prompts = write_records(models.folder / "prompts.jsonl", [{"prompt": question} for question in QUESTIONS])
    flags = {"hf_model": models.folder / "policy", "data_path": prompts, "reward_function": f"{REWARDS}:letters"}
    flags |= {"global_batch_size": 4, "samples_per_prompt": 3, "max_new_tokens": MOST_NEW_TOKENS, "train_iters": 1}
    return PLAIN_SGD | flags | {"temperature": TEMPERATURE, "lr": LR, "quiet": True, "threads": 1}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def left_out(trajectory):
    return dataclasses.replace(trajectory, left_out=True, reward=77.0)


def grpo_trainer(models, tmp_path, drawn, updates, rewards=(), **settings):
    """TRL's trainer, whose every step draws `drawn`."""
    import datasets
    import trl

    def replay(prompts, trainer):
        ids, masks = zip(*map(joined, drawn))
        sampled = [np.zeros(len(mask)) for mask in masks]
        for values, mask, each in zip(sampled, masks, drawn):
            values[np.array(mask) > 0] = each.log_probs
        return {
            "prompt_ids": [each.prompt.ids for each in drawn],
            "completion_ids": list(ids),
            "logprobs": [values.tolist() for values in sampled],
            "env_mask": [[m * (not each.left_out) for m in mask] for mask, each in zip(masks, drawn)],
        }

    def reward(**kwargs):
        return [None if each.left_out else each.reward for each in drawn]

    settings = trl_settings(tmp_path, learning_rate=LR, max_steps=updates, per_device_train_batch_size=12, **settings)
    settings |= {"use_bias_correction_kl": False, "model_init_kwargs": {"dtype": torch.float32}}
    args = trl.GRPOConfig(num_generations=3, num_iterations=updates, temperature=TEMPERATURE, **settings)
    data, path = datasets.Dataset.from_list([{"prompt": "a"}] * 4), str(models.folder / "policy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
        return trl.GRPOTrainer(path, [reward, *rewards], args=args, train_dataset=data, rollout_func=replay)


def assert_like_trl(ours, theirs, keys):
    (record, held, architecture), logs = ours, train_with_trl(theirs)
    for own, key in keys.items():
        assert record[own] == pytest.approx(np.mean([log[key] for log in logs]), rel=1e-3, abs=1e-6), own
    assert_same_gradients(held, architecture, theirs.model, rel=1e-3)


FIGURES = {"loss": "loss", "entropy": "entropy", "clip_fraction": "clip_ratio/region_mean", "grad_norm": "grad_norm"}
GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
SAME_AS_TRL = {
    "dapo": ({"algorithm": "dapo"}, {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28}),
    "gspo": ({"algorithm": "gspo"}, GSPO | {"epsilon": 3e-4, "epsilon_high": 4e-4}),
    "gspo-kl": (
        {"algorithm": "gspo", "clip_ratio": 0.2, "clip_ratio_high": 0.05, "kl_coef": 0.3},
        GSPO | {"epsilon": 0.2, "epsilon_high": 0.05, "beta": 0.3},
    ),
    "dr-grpo": (
        {"algorithm": "dr-grpo", "clip_ratio": 0.05},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "max_completion_length": MOST_NEW_TOKENS, "epsilon": 0.05},
    ),
    "entropy": ({"kl_coef": 0.3, "entropy_coef": 0.5}, {"beta": 0.3, "entropy_coef": 0.5}),
}


@pytest.mark.parametrize("name", ["dapo", "gspo", "dr-grpo", *slow("gspo-kl", "entropy")])
def test_two_updates_on_several_turns_match_trl(models, flags, tmp_path, name):
    (own, settings), drawn = SAME_AS_TRL[name], [drawn_by(models.policy, each) for each in made_up(4, 3)]
    if name == "dapo":
        drawn = [left_out(each) if number in (1, 9, 10) else each for number, each in enumerate(drawn)]
    ours = learn(flags | own | {"rollout_epochs": 2, "micro_batch_size": 5}, drawn)
    assert ours[0]["logprob_gap"] < 1e-4 and ours[0]["clip_fraction"] > 0
    assert_like_trl(ours, grpo_trainer(models, tmp_path, drawn, 2, **settings), FIGURES)


def test_overlong_replies_are_penalised_and_masked_as_in_trl(models, flags, tmp_path):
    from trl.rewards import get_soft_overlong_punishment

    drawn = []
    for each in made_up(4, 3, most_turns=1):
        # TRL tells a reply that stopped by its last id.
        (turn,) = each.turns
        turn = dataclasses.replace(turn, tokens=[*turn.tokens[:-1], 0]) if turn.stopped else turn
        drawn.append(drawn_by(models.policy, dataclasses.replace(each, turns=[turn])))
    assert 0 < describe(drawn)["truncated_fraction"] < 1
    own = {"algorithm": "dapo", "overlong_buffer": 3, "overlong_penalty": 0.5, "mask_truncated": True}
    punishment = [get_soft_overlong_punishment(MOST_NEW_TOKENS, 3)]
    theirs = grpo_trainer(
        models, tmp_path, drawn, 1, punishment, reward_weights=[1, 0.5], mask_truncated_completions=True
    )
    assert_like_trl(learn(flags | own, drawn), theirs, FIGURES)


@pytest.mark.parametrize("updates", [1, *slow(2)])
def test_a_lag_is_corrected_as_trl_truncates_the_weights_of_tokens(models, flags, tmp_path, updates):
    drawn = [drawn_by(models.older, each) for each in made_up(4, 3)]
    flags = flags | {"kl_coef": 0, "rollout_epochs": updates, "importance_cap": 1.3, "rollout_lag": 2}
    ours = learn(flags, drawn, lag=2)
    correction = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 1.3}
    theirs = grpo_trainer(models, tmp_path, drawn, updates, **correction)
    plain = theirs._compute_loss

    def corrected(model, inputs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(theirs, "use_vllm", True)
            return plain(model, inputs)

    theirs._compute_loss = corrected
    assert ours[0]["lag"] == 2 and 0.05 < ours[0]["importance_capped"] < 0.5
    keys = {
        "importance_weight": "sampling/importance_sampling_ratio/mean",
        "importance_capped": "sampling/frac_modified_importance_sampling_ratio",
        "logprob_gap": "sampling/sampling_logp_difference/max",
    }
    assert_like_trl(ours, theirs, keys | {key: FIGURES[key] for key in ("grad_norm", "clip_fraction")})


def test_without_the_correction_the_ratio_is_taken_against_the_draws(models, flags):
    drawn, policy = [drawn_by(models.older, each) for each in made_up(4, 3)], copy.deepcopy(models.policy)
    record, *gradients = learn(flags | {"algorithm": "dr-grpo", "importance_correction": "never"}, drawn, lag=1)
    rewards, loss = torch.tensor([each.reward for each in drawn]).view(4, 3), 0
    for each, advantage in zip(drawn, (rewards - rewards.mean(1, keepdim=True)).flatten()):
        ratio = (log_probs(policy, each) - torch.tensor(each.log_probs)).exp()
        loss -= torch.min(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).sum() / (12 * MOST_NEW_TOKENS)
    loss.backward()
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-4) and "importance_weight" not in record
    assert_same_gradients(*gradients, policy, rel=1e-3)


def test_rloo_matches_trl(models, flags, tmp_path):
    import datasets
    import trl

    drawn = [drawn_by(models.policy, each) for each in made_up(4, 3, most_turns=1)]
    ours = learn(flags | {"algorithm": "rloo", "rollout_epochs": 2, "reference_model": models.folder / "other"}, drawn)
    settings = trl_settings(tmp_path, learning_rate=LR, max_steps=2, per_device_train_batch_size=12)
    settings |= {"model_init_kwargs": {"dtype": torch.float32}}
    args = trl.RLOOConfig(num_generations=3, num_iterations=2, temperature=TEMPERATURE, **settings)

    def reward(**kwargs):
        return [each.reward for each in drawn]

    data = datasets.Dataset.from_list([{"prompt": "a"}] * 4)
    theirs = trl.RLOOTrainer(str(models.folder / "policy"), reward, args=args, train_dataset=data)
    theirs.ref_model.load_state_dict(models.other.state_dict())
    theirs._generate = lambda prompts: ([t.prompt.ids for t in drawn], [t.tokens for t in drawn], [""] * 12)
    assert ours[0]["clip_fraction"] > 0
    assert_like_trl(ours, theirs, FIGURES)


def test_distillation_has_the_gradient_of_trl_s_loss_on_drawn_tokens(models, flags, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.iw_opd import IWOPDTrainer

    drawn, policy = [drawn_by(models.policy, each) for each in made_up(4, 3)], copy.deepcopy(models.policy)
    own = {"algorithm": "distill", "teacher_model": models.folder / "other", "reward_function": None}
    record, *gradients = learn(flags | own, drawn)
    student, tokens = torch.cat([distributions(policy, each) for each in drawn]), [t for e in drawn for t in e.tokens]
    teacher, tokens = torch.cat([log_probs(models.other, each) for each in drawn]).detach(), torch.tensor([tokens])
    # With a gamma of 0 all tokens weigh the same, which is plain on-policy distillation.
    theirs = IWOPDTrainer.__new__(IWOPDTrainer)
    vars(theirs).update(temperature=1, iw_opd_gamma=0, iw_opd_epsilon=1e-8, model=policy)
    theirs._metrics = defaultdict(lambda: defaultdict(list))
    theirs._compute_iw_opd_loss(student[None], tokens, tokens, teacher[None], None, tokens.numel()).backward()
    assert_same_gradients(*gradients, policy, rel=1e-3)
    divergence = (student.gather(1, tokens.T)[:, 0] - teacher).mean().item()
    assert [record["loss"], record["divergence"]] == pytest.approx([divergence] * 2, rel=1e-4)


@pytest.mark.parametrize("algorithm", ["rloo", "online-dpo", *slow("gspo", "dr-grpo", "ppo")])
def test_a_step_with_trajectories_left_out_is_the_step_without_them(models, flags, algorithm):
    kept, flags = [drawn_by(models.older, each) for each in made_up(3, 2)], flags | {"algorithm": algorithm}
    failed = dataclasses.replace(left_out(kept[0]), turns=[], ending="error")
    more = [failed, *kept[:2], kept[2], left_out(kept[3]), kept[3], failed, failed, failed, *kept[4:], failed]
    (record, held, _), expected = learn(flags, more, 1), learn(flags | {"samples_per_prompt": 2}, kept, 1)
    assert record == pytest.approx(expected[0], rel=1e-4, abs=1e-6) and record["grad_norm"] > 1e-3
    torch.testing.assert_close(join_boxes(held), join_boxes(expected[1]), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["gspo", "ppo"])
def test_a_step_in_which_all_is_masked_has_no_gradient(models, flags, algorithm):
    drawn = [dataclasses.replace(drawn_by(models.policy, each), ending="context") for each in made_up(2, 3)]
    record = learn(flags | {"algorithm": algorithm, "mask_truncated": True, "minibatches": 2}, drawn, 1)[0]
    assert (record["loss"], record["grad_norm"], record["kl"], "skipped" in record) == (0, 0, 0, False)


def test_prepare_sees_entropy_truncation_and_the_policy_of_the_step_s_start(models, flags, tmp_path):
    (tmp_path / "own.py").write_text(f"""
import torch, anyshard
class Own(anyshard.Algorithm):
    prepare_needs = ("entropy", "old_log_probs")
    metrics = ("entropy",)
    def prepare(self, rollouts):
        torch.save({{k: v for k, v in vars(rollouts).items() if k != "targets"}}, "{tmp_path}/seen")
        return {{}}
    def loss(self, log_probs, rollouts):
        return {{"loss": log_probs.sum(), "entropy": 2 * rollouts.entropy.sum()}}
""")
    drawn = [drawn_by(models.older, each) for each in made_up(2, 3)]
    record = learn(flags | {"algorithm": tmp_path / "own.py"}, [*drawn[:5], left_out(drawn[5])], lag=1)[0]
    seen, of_policy = torch.load(tmp_path / "seen"), torch.cat([distributions(models.policy, t) for t in drawn[:5]])
    expected = {
        "entropy": -(of_policy.exp() * of_policy).sum(1),
        "old_log_probs": torch.cat([log_probs(models.policy, each) for each in drawn[:5]]),
        "drawn_log_probs": torch.tensor([value for each in drawn[:5] for value in each.log_probs]),
    }
    torch.testing.assert_close({key: seen[key][seen["mask"] > 0] for key in expected}, expected, rtol=1e-4, atol=1e-4)
    assert seen["truncated"].tolist() == [any(len(turn.tokens) == 5 for turn in each.turns) for each in drawn]
    assert seen["has_reward"].tolist() == [1, 1, 1, 1, 1, 0]
    assert seen["rewards"][5].item() == pytest.approx((drawn[3].reward + drawn[4].reward) / 2)
    assert record["entropy"] == pytest.approx(2 * record["policy_entropy"])


def test_only_dapo_drops_a_group_of_equal_rewards():
    dapo, grpo = (load_algorithm(anyshard.RlConfig.from_dict({"algorithm": name})) for name in ("dapo", "grpo"))
    assert [dapo.keeps(rewards) for rewards in ([1, 0, 1], [1, 1, 1], [0], [])] == [True, False, False, False]
    assert grpo.keeps([1, 1, 1])


@pytest.fixture(scope="module")
def routed(models, flags):
    """A mixture, and trajectories whose experts are not those that it would choose, with transformers' gradient."""
    model, drawn = save_chat_model(models.folder / "mixture", "mixtral", num_hidden_layers=2), []
    draw, forced = np.random.default_rng(0), {}

    def overrule(gate, inputs, output):
        chosen = torch.from_numpy(forced[gate]).long()
        scores = output[0].softmax(-1).gather(1, chosen)
        return output[0], scores / scores.sum(1, keepdim=True), chosen

    gates, loss = [layer.mlp.gate for layer in model.model.layers], 0
    for gate in gates:
        gate.register_forward_hook(overrule)
    trajectories = made_up(3, 3)
    rewards = torch.tensor([each.reward for each in trajectories]).view(3, 3)
    for each, advantage in zip(trajectories, (rewards - rewards.mean(1, keepdim=True)).flatten()):
        shape = len(each.prompt.ids) + len(joined(each)[0]) - 1, 2, 5
        routing = draw.random(shape).argsort(-1)[..., : model.config.num_experts_per_tok].astype("<i2")
        # The prompts' common start is routed alike, and so is computed once.
        routing[:2] = np.arange(routing.shape[2])
        forced.update(zip(gates, routing.swapaxes(0, 1)))
        loss -= advantage * log_probs(model, each).sum() / (9 * MOST_NEW_TOKENS)
        first, *rest = drawn_by(model, each).turns
        drawn.append(dataclasses.replace(each, turns=[dataclasses.replace(first, routing=routing.tobytes()), *rest]))
    loss.backward()
    return flags | {"hf_model": models.folder / "mixture", "algorithm": "dr-grpo", "replay_routing": True}, drawn, model


def test_replayed_routing_gives_the_gradient_of_transformers_with_the_same_experts(routed):
    flags, drawn, model = routed
    record, held, _ = learn(flags, drawn)
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    assert record["logprob_gap"] < 1e-4 and record["grad_norm"] == pytest.approx(norm, rel=1e-4)
    expected = model.model.layers[0].mlp.gate.weight.grad
    torch.testing.assert_close(join_boxes(held)["layers.0.router.weight"], expected, rtol=1e-3, atol=1e-6)
    assert learn(flags | {"replay_routing": False}, drawn)[0]["logprob_gap"] > 1e-2


@pytest.mark.slow
def test_no_layout_changes_what_is_learned_from_replayed_routing_a_lag_or_a_teacher(models, flags, routed):
    replaying, with_routing, _ = routed
    lagged = [drawn_by(models.older, each) for each in made_up(3, 3)]
    lagged[4], with_routing = left_out(lagged[4]), [left_out(with_routing[0]), *with_routing[1:]]
    distill = flags | {"algorithm": "distill", "teacher_model": models.folder / "other", "entropy_coef": 0.1}
    cases = [
        (replaying, with_routing, 0, {"cp": 2, "ep": 2, "recompute_granularity": "full"}),
        (replaying | {"algorithm": "online-dpo"}, with_routing, 1, {"pp": 2, "micro_batch_size": 1}),
        (replaying | {"algorithm": "ppo"}, with_routing, 1, {"tp": 2, "sequence_parallel": True, "value_pp": 2}),
        (distill | {"minibatches": 2}, lagged, 1, {"cp": 2, "teacher_pp": 2}),
        (distill, lagged, 1, {"zero_stage": 3, "teacher_tp": 2}),
    ]
    by_rank = anyshard.spawn(learn_each, 2, [(config | layout, drawn, lag) for config, drawn, lag, layout in cases])
    for (first, second), (record, held) in zip(zip(*by_rank), learn_each(case[:3] for case in cases)):
        assert first[0] == pytest.approx(record, rel=1e-4, abs=1e-5)
        torch.testing.assert_close(join_boxes(first[1] + second[1]), join_boxes(held), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_distillation_needs_no_reward_draws_near_its_teacher_and_resumes(models, flags, tmp_path):
    config = flags | {"algorithm": "distill", "teacher_model": models.folder / "other", "reward_function": None}
    config |= {"optimizer": "adam", "sgd_momentum": None, "train_iters": 80, "samples_per_prompt": 8}
    config |= {"temperature": 1, "valid_data_path": flags["data_path"], "no_reference": True, "save": tmp_path}
    config = {name: value for name, value in config.items() if value is not None}
    first, second = run_rl(1, config | {"exit_interval": 70}, config)
    assert second.validations[-1]["valid_loss"] < 0.7 * first.validations[0]["valid_loss"]
    assert np.mean(second.column("divergence")) < 0.7 * np.mean(first.column("divergence")[:3])
    assert not list((tmp_path / "iter_0000080/teacher").glob("*.safetensors"))


def test_flags_that_would_do_nothing_are_refused(models, flags, tmp_path, capsys):
    save_tiny_model("llama", tmp_path)
    distill = {"algorithm": "distill", "teacher_model": models.folder / "other"}
    cases = [
        ({"algorithm": "distill", "reward_function": None}, "needs both --algorithm distill and --teacher-model"),
        ({"teacher_tp": 2}, "needs both"),
        (distill | {"algorithm": "gspo"}, "gspo has no use for --teacher-model"),
        (distill | {"distill_loss": "forward-kl"}, "by the reverse KL"),
        (distill | {"teacher_model": tmp_path}, "has 131 token ids"),
        ({"replay_routing": True}, "this model has none"),
        ({"overlong_buffer": 6}, "longer than a reply's 5 tokens"),
        ({"overlong_penalty": 2}, "no effect without --overlong-buffer"),
        ({"importance_correction": "never", "importance_cap": 3}, "--importance-cap has no effect"),
        ({"importance_cap": 3}, "no effect without --rollout-lag"),
        ({"max_sampling_rounds": 3}, "grpo keeps every prompt"),
        ({"algorithm": "online-dpo", "clip_ratio_high": 0.3}, "no ratio to clip"),
    ]
    for changes, message in cases:
        assert main(["rl", *as_argv(flags | changes)]) == 2, changes
        assert message in capsys.readouterr().err
