"""Each algorithm's losses and gradients against TRL, or against the paper's formulas on a transformers model."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

import anyshard
from anyshard.alignment.algorithms.ppo import Ppo
from tests.support.alignment import (
    PLAIN_SGD,
    QUESTIONS,
    REWARDS,
    assert_same_gradients,
    save_chat_model,
    train_with_trl,
    trl_settings,
    write_records,
)
from tests.support.insides import gradient_boxes
from tests.support.tokenizers import write_tokenizer

TEMPERATURE, LR = 0.7, 0.05


@pytest.fixture
def flags(tmp_path):
    prompts = write_records(tmp_path / "prompts.jsonl", [{"prompt": question} for question in QUESTIONS[:4]])
    return PLAIN_SGD | {
        "hf_model": tmp_path / "policy",
        "data_path": prompts,
        "reward_function": f"{REWARDS}:letters",
        "global_batch_size": 4,
        "samples_per_prompt": 3,
        "max_new_tokens": 6,
        "temperature": TEMPERATURE,
        "train_iters": 2,
        "lr": LR,
        "quiet": True,
        "threads": 1,
    }


class Watched(anyshard.RlTrainer):
    """Takes the run's steps, and keeps what each one drew."""

    def __init__(self, config):
        super().__init__(config)
        self.seen, learn = [], self._recipe._learner.learn

        def watch(run, drawn, *args, **kwargs):
            self.seen.append((drawn, [each.reward for each in drawn]))
            return learn(run, drawn, *args, **kwargs)

        self._recipe._learner.learn = watch
        with self:
            self.records = [self.step() for _ in range(config["train_iters"])]


def assert_gradients(engine, model):
    held = [(name, box, tensor.numpy()) for name, box, tensor in gradient_boxes(engine)]
    assert_same_gradients(held, engine.architecture, model, rel=1e-3)


def log_probs(model, drawn):
    logits = model(torch.tensor([drawn.prompt.ids + drawn.tokens])).logits[0, len(drawn.prompt.ids) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(drawn.tokens)), drawn.tokens]


def descend(model, loss, lr=LR):
    model.zero_grad()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr).step()
    return loss.item()


def test_grpo_matches_trl(flags, tmp_path, monkeypatch):
    import datasets
    import trl

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    save_chat_model(flags["hf_model"])
    ours = Watched(flags | {"rollout_epochs": 2, "kl_coef": 0.3, "micro_batch_size": 5})
    assert all(record["clip_fraction"] > 0 for record in ours.records)
    draws, rewards = (iter(column) for column in zip(*ours.seen))

    def replay(prompts, trainer):
        drawn = next(draws)
        ids = {"prompt_ids": [each.prompt.ids for each in drawn], "completion_ids": [each.tokens for each in drawn]}
        return ids | {"logprobs": None}

    def reward(**kwargs):
        return next(rewards)

    settings = trl_settings(tmp_path, learning_rate=LR, max_steps=4, per_device_train_batch_size=12)
    # TRL's other default weighs the paper's KL term by the probability ratio.
    settings |= {"beta": 0.3, "use_bias_correction_kl": False, "model_init_kwargs": {"dtype": torch.float32}}
    args = trl.GRPOConfig(num_generations=3, num_iterations=2, temperature=TEMPERATURE, **settings)
    data = datasets.Dataset.from_list([{"prompt": "a"}] * 8)
    theirs = trl.GRPOTrainer(str(flags["hf_model"]), reward, args=args, train_dataset=data, rollout_func=replay)
    logs = train_with_trl(theirs)
    expected = [(first["loss"] + second["loss"]) / 2 for first, second in zip(logs[::2], logs[1::2])]
    assert [record["loss"] for record in ours.records] == pytest.approx(expected, rel=1e-3)
    assert ours.records[1]["kl"] == pytest.approx(logs[2]["kl"], rel=1e-3)
    assert_gradients(ours._run.engine, theirs.model)


def test_ppo_matches_the_paper(flags, tmp_path):
    policy = save_chat_model(flags["hf_model"])
    critic = save_chat_model(tmp_path / "scorer", head="SequenceClassification", seed=1, num_labels=1)
    reference, scorer = copy.deepcopy(policy), copy.deepcopy(critic)
    changes = {"algorithm": "ppo", "reward_function": None, "reward_model": tmp_path / "scorer", "rollout_epochs": 2}
    ours = Watched(flags | changes | {"kl_coef": 0.3, "gamma": 0.9, "gae_lambda": 0.8, "value_lr": 0.004})

    def values(drawn):
        hidden = critic.model(torch.tensor([drawn.prompt.ids + drawn.tokens])).last_hidden_state
        return critic.score(hidden)[0, len(drawn.prompt.ids) - 1 : -1, 0]

    @torch.no_grad()
    def estimate(drawn):
        old, value = log_probs(policy, drawn), values(drawn)
        rewards = -0.3 * (old - log_probs(reference, drawn))
        ended = [*drawn.tokens[:-1], 0] if drawn.stopped else drawn.tokens
        rewards[-1] += scorer(torch.tensor([drawn.prompt.ids + ended])).logits.item()
        deltas = rewards + 0.9 * F.pad(value[1:], (0, 1)) - value
        sums = [sum((0.9 * 0.8) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
        return old, value, torch.stack(sums)

    for (batch, _), record in zip(ours.seen, ours.records):
        old, old_values, advantages = (torch.cat(column) for column in zip(*map(estimate, batch)))
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
        losses, value_losses = [], []
        for _ in range(2):
            ratio = (torch.cat([log_probs(policy, drawn) for drawn in batch]) - old).exp()
            losses.append(descend(policy, -torch.min(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).mean()))
            new = torch.cat([values(drawn) for drawn in batch])
            clipped = old_values + (new - old_values).clip(-0.2, 0.2)
            error = torch.max((new - returns) ** 2, (clipped - returns) ** 2)
            value_losses.append(descend(critic, error.mean() / 2, 0.004))
        assert ((new - old_values).abs() > 0.2).any()
        assert record["clip_fraction"] > 0
        assert record["loss"] == pytest.approx(sum(losses) / 2, rel=1e-3)
        assert record["value_loss"] == pytest.approx(sum(value_losses) / 2, rel=1e-4)
    assert_gradients(ours._run.engine, policy)
    assert_gradients(ours._recipe._learner._critic.engine, critic)


def test_advantage_estimation_gives_a_worked_example_whatever_the_padding():
    values, mask = torch.tensor([[0.5, 0.2, 0.4, 0.0]]), torch.tensor([[1.0, 1, 1, 0]])
    rollouts = anyshard.Rollouts(mask, 0 * mask, 0 * mask, values, torch.ones(1))
    returns = Ppo(anyshard.RlConfig()).prepare(rollouts)["returns"]
    assert returns[0].tolist() == pytest.approx([0.9315, 0.97, 1.0, 0.0])


def test_online_dpo_matches_the_paper_and_passes_over_ties(flags, tmp_path):
    policy = save_chat_model(flags["hf_model"])
    reference = copy.deepcopy(policy)
    (tmp_path / "ranks.py").write_text("def ranks(*_):\n    return [1, 1, 1,  0, 2, 1,  3, 3, 0,  5, 4, 5]\n")
    ours = Watched(
        flags | {"algorithm": "online-dpo", "dpo_beta": 0.3, "reward_function": f"{tmp_path}/ranks.py:ranks"}
    )
    for (batch, rewards), record in zip(ours.seen, ours.records):
        gains = [(log_probs(policy, drawn) - log_probs(reference, drawn).detach()).sum() for drawn in batch]
        by_prompt = []
        for start in (3, 6, 9):
            pairs = [(a, b) for a, b in itertools.permutations(range(start, start + 3), 2) if rewards[a] > rewards[b]]
            by_prompt.append(sum(-F.logsigmoid(0.3 * (gains[a] - gains[b])) for a, b in pairs) / len(pairs))
        assert record["loss"] == pytest.approx(descend(policy, sum(by_prompt) / 3), rel=1e-4)
    assert_gradients(ours._run.engine, policy)


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_a_reward_model_scores_chats_as_transformers_does(flags, tmp_path, own_tokenizer):
    from transformers import AutoTokenizer

    save_chat_model(flags["hf_model"])
    scorer = save_chat_model(tmp_path / "scorer", head="SequenceClassification", num_labels=1, pad_token_id=0)
    if own_tokenizer:
        template = "{% for m in messages %}{{ m.role + ': ' + m.content + '<|endoftext|>' }}{% endfor %}"
        write_tokenizer(tmp_path / "scorer", chat_template=template + "{{ 'assistant: ' * add_generation_prompt }}")
    changes = {"reward_function": None, "reward_model": tmp_path / "scorer", "apply_chat_template": True}
    batch, rewards = Watched(flags | changes | {"train_iters": 1, "max_new_tokens": 2, "samples_per_prompt": 8}).seen[0]
    tokenizer, compared = AutoTokenizer.from_pretrained(tmp_path / "scorer"), 0
    # Random bytes are no text, and some letters would merge with the template's.
    for drawn, reward in zip(batch, rewards):
        if drawn.text.isascii() and not set(drawn.text) & set("athn\n"):
            chat = [*drawn.prompt.chat, {"role": "assistant", "content": drawn.text}]
            ids = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)["input_ids"]
            assert reward == pytest.approx(scorer(ids).logits.item(), abs=1e-4)
            compared += 1
    assert compared >= 4
