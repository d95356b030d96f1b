"""--z-loss-coeff: in the gradient and beside the loss, under every objective that has logits."""

import pytest
import torch
import torch.nn.functional as F

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from tests.support.alignment import PLAIN_SGD, QUESTIONS, assert_same_gradients, save_chat_model, write_records
from tests.support.runs import assert_same_steps, join_boxes, run, run_all

ANSWERS = [(question + ":", " yes" + " and" * (n % 3), " no") for n, question in enumerate(QUESTIONS)]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("z")
    save_chat_model(folder / "model")
    pairs = write_records(folder / "pairs.jsonl", [{"prompt": p, "completion": a} for p, a, _ in ANSWERS])
    ranked = write_records(folder / "ranked.jsonl", [dict(zip(("prompt", "chosen", "rejected"), a)) for a in ANSWERS])
    flags = PLAIN_SGD | {"hf_model": folder / "model", "seq_length": 40, "global_batch_size": 7, "micro_batch_size": 3}
    flags |= {"train_iters": 1, "lr": 1e-3, "quiet": True, "threads": 1, "z_loss_coeff": 0.05}
    sft = flags | {"data_path": pairs, "no_packing": True}
    return {
        "sft": sft,
        "mtp": sft | {"mtp_num_layers": 1},
        "simpo": flags | {"data_path": ranked, "objective": "simpo"},
    }


@pytest.mark.parametrize("job", ["sft", "simpo"])
def test_it_is_in_the_gradient_and_not_in_the_loss(jobs, job):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = jobs[job]["hf_model"]
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    log_sums, losses = [], []
    for prompt, *answers in ANSWERS:
        for answer in answers[: 1 if job == "sft" else 2]:
            before, after = tokenizer.encode(prompt), [*tokenizer.encode(answer), 0]
            logits = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1]
            log_sums.append(logits.logsumexp(dim=1))
            losses.append(F.cross_entropy(logits, torch.tensor(after), reduction="none"))
    loss, z_loss = torch.cat(losses).mean(), torch.cat(log_sums).square().mean()
    if job == "simpo":
        means = torch.stack([each.mean() for each in losses])
        loss = -F.logsigmoid(2 * (means[1::2] - means[::2]) - 1).mean()
    (loss + 0.05 * z_loss).backward()
    ours = run(jobs[job])
    assert [*ours.column("loss"), *ours.column("z_loss")] == pytest.approx([loss.item(), z_loss.item()], rel=1e-5)
    assert_same_gradients(ours.gradients, open_checkpoint(folder).architecture, model)


def test_prediction_depths_do_not_change_what_it_adds(jobs):
    runs = run_all(1, [jobs[job] | {"z_loss_coeff": size} for job in ("sft", "mtp") for size in (0, 0.05)])
    plain, with_z, deep, deep_with_z = (join_boxes(each.gradients) for each in runs)
    for name, gradient in deep.items():
        added = with_z[name] - plain[name] if name in plain else torch.zeros_like(gradient)
        torch.testing.assert_close(deep_with_z[name] - gradient, added, atol=1e-5, rtol=1e-3)


def test_a_model_without_logits_refuses_it(jobs):
    with pytest.raises(anyshard.InputError, match="which reward has none of"):
        anyshard.train(jobs["simpo"] | {"objective": "reward", "dry_run": True})


@pytest.mark.slow
def test_the_layout_does_not_matter(jobs):
    configs = [job | {"train_iters": 3} for job in jobs.values()]
    layouts = [{"tp": 2, "cp": 2}, {"pp": 2, "pipeline_schedule": "gpipe"}, {"fsdp": True}, {"ddp_bucket_size": 100}]
    got = run_all(4, [config | layout for layout in layouts for config in configs])
    for parallel, alone in zip(got, 4 * run_all(1, configs)):
        assert_same_steps(parallel.steps, alone.steps)
        assert parallel.column("z_loss") == pytest.approx(alone.column("z_loss"), rel=1e-4)
