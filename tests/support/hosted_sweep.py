"""One training step of a type of transformers on two ranks, held to transformers itself from the files to the export.

The step is plain SGD, so the difference between the export and the original is the gradient.
"""

import json
import random
import shutil
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import anyshard
from tests.support import insides
from tests.support.hosted import VOCAB_SIZE, auto_class, tiny_config, tiny_model

END, LR, TOLERANCE = VOCAB_SIZE - 1, 4.0, 1e-3
_draw = random.Random(0)
# They pack into two rows, and all but one are longer than a sliding window.
PAIRS = [
    tuple([_draw.randrange(3, 120) for _ in range(length)] for length in lengths)
    for lengths in ((5, 9), (3, 6), (2, 2), (7, 6), (4, 4), (1, 5))
]
FLAGS = {
    "model_impl": "transformers",
    "tokenizer_type": "NullTokenizer",
    "vocab_size": VOCAB_SIZE - 1,
    "input_key": "prompt",
    "target_key": "answer",
    "seq_length": 32,
    "global_batch_size": 2,
    "train_iters": 1,
    "optimizer": "sgd",
    "lr": LR,
    "lr_decay_style": "constant",
    "weight_decay": 0.0,
    "clip_grad": 0.0,
    "quiet": True,
    "threads": 1,
    "device": "cpu",
}


def write_pairs(folder):
    records = ({"prompt": " ".join(map(str, p)), "answer": " ".join(map(str, a))} for p, a in PAIRS)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"data_path": [folder / "pairs.jsonl"], "data_cache_path": folder / "cache"}


def expected_loss(model):
    """Return the loss, and leave its gradient in the model. Each pair runs alone."""
    total = 0
    for prompt, answer in PAIRS:
        logits = model.train()(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits
        labels = torch.tensor([*answer, END])
        total = total + torch.nn.functional.cross_entropy(logits[0, len(prompt) - 1 :], labels, reduction="sum")
    loss = total / sum(len(answer) + 1 for _, answer in PAIRS)
    loss.backward()
    return loss.item()


def compare(model, export, loss):
    """Return the verdict on a step that had this loss and wrote this export."""
    trained, info = auto_class(model.config).from_pretrained(export, output_loading_info=True)
    if problems := {kind: sorted(map(str, names))[:3] for kind, names in info.items() if names}:
        return {"verdict": "wrong", "detail": f"the export loads with {problems}"}
    before = {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
    expected, after = expected_loss(model), trained.state_dict()
    gradients = {name: p.grad for name, p in model.named_parameters(remove_duplicate=False) if p.grad is not None}
    # A gradient that is zero in exact arithmetic, as of a key's bias, is all rounding.
    floor = 1e-3 * max(gradient.abs().max() for gradient in gradients.values() if gradient.numel())
    errors = {}
    for name, tensor in before.items():
        if name in gradients and tensor.numel():
            found = (tensor - after[name]) / LR
            errors[name] = float((found - gradients[name]).abs().max() / gradients[name].abs().max().clamp(min=floor))
        elif not torch.equal(tensor, after[name]):
            errors[name] = float("inf")
    worst = max(errors, key=lambda name: errors[name] if errors[name] == errors[name] else float("inf"))
    figures = {"loss_error": abs(loss / expected - 1), "gradient_error": errors[worst]}
    if figures["loss_error"] < 1e-5 and errors[worst] < TOLERANCE:
        return {"verdict": "matches", **figures}
    return {"verdict": "wrong", "detail": f"loss {loss:.6f} against {expected:.6f}; worst {worst}", **figures}


def check_each(types, folder, flags):
    """Run on every rank. Each verdict goes to `folder/<type>.json`; a type that ends the ranks is left as crashed."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    first = not dist.is_initialized() or dist.get_rank() == 0
    for name in types:
        work, model = Path(folder, "work"), None

        def report(verdict, name=name):
            Path(folder, f"{name}.json").write_text(json.dumps(verdict))

        if first:
            report({"verdict": "crashed", "detail": "its ranks ended"})
            shutil.rmtree(work, ignore_errors=True)
            try:
                (model := tiny_model(name)).save_pretrained(work / "model")
            except ImportError:
                # It needs a package that is not installed, which anyshard has to say too.
                tiny_config(name).save_pretrained(work / "model")
        _barrier()
        try:
            verdict = _step(work, flags, model)
        except anyshard.InputError as error:
            verdict = {"verdict": "refused", "detail": str(error).removeprefix(f"{work}/model/config.json: ")}
        except Exception:
            report({"verdict": "crashed", "detail": traceback.format_exc(-4)})
            raise
        if first:
            report(verdict)
        _barrier()


def _step(work, flags, model):
    records = []
    config = FLAGS | flags | {"hf_model": work / "model", "export_hf": work / "export"}
    with anyshard.Trainer(config, [lambda _, record: records.append(record)]) as trainer:
        trainer.train()
        remarks = dict(insides.plan_of(trainer).model.remarks())
    (step,) = (record for record in records if "loss" in record)
    return model and compare(model, work / "export", step["loss"]) | remarks


def _barrier():
    if dist.is_initialized():
        dist.barrier()


def verdicts(folder):
    return {path.stem: json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))}
