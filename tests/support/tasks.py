"""Small models of users' own, and running them on real processes."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import anyshard
from anyshard import CutPoint, Task
from anyshard.own.ghosts import Ghost
from tests.support import insides
from tests.support.runs import finished_run, on_ranks

FLAGS = {"global_batch_size": 7, "train_iters": 4, "lr": 0.01, "quiet": True, "threads": 1, "eval_interval": 2}


class Words(torch.utils.data.Dataset):
    """Rows of unequal lengths, of which some have nothing to score."""

    def __init__(self, count=23):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tokens = torch.randint(1, 11, (3 + index % 5,), generator=torch.Generator().manual_seed(index))
        return tokens, torch.where(torch.arange(len(tokens)) < index % 4, tokens.roll(-1), -100)


def pad(samples):
    tokens, labels = (
        nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)
        for rows, value in zip(zip(*samples), (0, -100))
    )
    return {"tokens": tokens, "labels": labels}


def scored(batch):
    return (batch["labels"] >= 0).sum()


class Tied(nn.Module):
    """Weights shared by the ends and by three sections, a frozen and an idle one, and a cut that carries all types."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.head.weight = self.embedding.weight
        self.rnn, self.shared = nn.LSTM(6, 6, batch_first=True), nn.Linear(6, 6)
        self.frozen, self.idle = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6).requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offsets", torch.linspace(0, 1, 9), persistent=False)
        self.cut = CutPoint()

    def forward(self, tokens, labels):
        lengths = (tokens > 0).sum(1)
        first = self.embedding(tokens) + self.offsets[: tokens.shape[1], None]
        packed = nn.utils.rnn.pack_padded_sequence(first, lengths, batch_first=True, enforce_sorted=False)
        x = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]
        kept = {"first": first, "largest": x.argmax(-1), "sign": x[..., 0] > 0}
        for _ in range(3):
            x, kept = self.cut(x, kept)
            x = self.shared(x.tanh_()) + x
        x, kept = self.cut(self.frozen(x), kept)
        x = x * self.gain + kept["first"] + F.one_hot(kept["largest"], 6) * kept["sign"][..., None]
        logits = self.head(x.to(next(self.parameters()).dtype))
        right = (logits.argmax(-1) == labels).sum() / (labels >= 0).sum()
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "accuracy": right, "logits": logits}


def tied_task(**changes):
    options = {"valid_dataset": Words(9), "collate": pad, "loss_weight": scored, "shuffle": False} | changes
    return Task(options.pop("model", Tied), Words(), **options)


class Augmented(torch.utils.data.Dataset):
    """Draws from every global generator, as augmentations do."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.randn(5, 8) + index / 10 + random.random() + float(np.random.rand())


class Noisy(nn.Module):
    """Dropout of several kinds, noise that the first and last section both need, and a draw for the whole batch."""

    def __init__(self):
        super().__init__()
        self.first, self.cut = nn.Linear(8, 8), CutPoint()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 12, dropout=0.3) for _ in range(2))
        self.last = nn.Linear(8, 8)

    def forward(self, clean):
        x = F.dropout(self.first(clean), 0.2, self.training)
        noise = torch.randn_like(clean) * torch.rand(len(clean), 1, 1)
        x = (x + noise).transpose(0, 1)
        for layer in self.layers:
            x = layer(self.cut(x)) * (1 + torch.rand(()))
        return F.mse_loss(self.last(F.dropout1d(self.cut(x).transpose(0, 1), 0.3, self.training)), noise)


def noisy_task(**changes):
    return Task(Noisy, Augmented(), valid_dataset=Augmented(), **changes)


def normed():
    blocks = [(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU(inplace=True), CutPoint()) for _ in range(3)]
    return nn.Sequential(*(part for block in blocks for part in block), nn.Linear(4, 3))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def normed_task(model=normed):
    points = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(points, points[:, :3].argmax(1))
    return Task(model, dataset, valid_dataset=dataset, loss=classify, shuffle=False)


def train_tasks(cases, folder):
    """Train one (make_task, flags) after another on this rank. A Run's `gradients` are the names that stayed real."""
    runs = []
    for number, (make_task, flags) in enumerate(cases):
        records = []
        with anyshard.TaskTrainer(FLAGS | flags, make_task(), [lambda _, r, to=records: to.append(r)]) as trainer:
            trainer.train()
            parameters = insides.plan_of(trainer).model.runner.module.named_parameters()
            real = {name for name, parameter in parameters if not isinstance(parameter, Ghost)}
            runs.append(replace(finished_run(trainer, records, Path(folder, str(number))), gradients=[real]))
    return runs


def run_tasks(processes, cases):
    return on_ranks(processes, train_tasks, cases)


def plain_training(model, task, steps, batch_size, lr, micro_batch_size=None):
    """Return the losses and gradient norms of AdamW in plain PyTorch, at a constant rate and with clipping."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == d], "weight_decay": 0.01 * d} for d in (True, False)]
    optimizer, losses, norms = torch.optim.AdamW(groups, lr), [], []
    for step in range(steps):
        samples = [task.dataset[n % len(task.dataset)] for n in range(step * batch_size, (step + 1) * batch_size)]
        size, total = micro_batch_size or batch_size, 0.0
        for start in range(0, batch_size, size):
            result = task.loss(model, task.collate(part := samples[start : start + size]))
            loss = (result["loss"] if isinstance(result, dict) else result) * len(part) / batch_size
            loss.backward()
            total += loss.item()
        losses.append(total)
        norms.append(float(nn.utils.clip_grad_norm_(trained, 1.0)))
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms
