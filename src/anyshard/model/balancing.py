"""Keeping the experts evenly loaded, in ways that do not depend on the layout, and reporting their load.

A balancing loss over a set of tokens is E times the sum over the experts of f P: the share of the set's choices that an
expert got, times its mean probability. Given f, that is a mean over the tokens, and so a term like any other. Sets are
defined by the samples' places in the step. Where one reaches beyond a micro-batch, a survey counts f beforehand: a
forward pass over the whole step, without gradients.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.data.microbatch import MicroBatch
from anyshard.model.context import ForwardContext
from anyshard.model.routing import Routing, count_choices
from anyshard.state.param import Param

_REPORTED_AS = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
    "pooled_aux_loss": "pooled_load_balancing_loss",
    "z_loss": "router_z_loss",
}


class Balancer:
    """One for all the expert layers of a rank. It acts only between `begin` and `finish`."""

    def __init__(self, a: Architecture, mesh: Mesh) -> None:
        self._settings, self._experts, self._mesh = a.balancing, a.experts, mesh
        # Checkpoints of adapters do not hold the bias. A value model gets its adapters after its balancing.
        self._bias_rate = 0.0 if a.lora else a.balancing.bias_rate
        self._places = {layer: place for place, layer in enumerate(a.expert_layers)}
        self._count = a.experts.count if a.experts else 0
        self._on = [kind for kind in _REPORTED_AS if a.experts and getattr(a.balancing, kind)]
        self.names = [_REPORTED_AS[kind] for kind in self._on]
        self.layers: dict[int, Param | None] = {}
        """Each of this rank's expert layers enters itself, with its expert bias."""
        self._loads: Tensor | None = None
        self._seen: set[tuple[int, int]] = set()
        self._surveying = False
        self._surveyed: dict[str, Tensor] = {}
        """By kind of loss: the choices in [this rank's layers, or 1 if pooled, the step's sets, experts]."""
        self._sets: dict[tuple[str, int], tuple[Tensor, range]] = {}

    @property
    def surveying(self) -> bool:
        return self._surveying

    def begin(self, batches: Sequence[MicroBatch], granule: int, survey: Callable[[], None]) -> None:
        """All ranks call it together. granule: no micro-batch cuts a run of this many consecutive samples."""
        if not self._places:
            return
        mesh, samples = self._mesh, self._settings.samples
        self._loads, self._seen, self._sets, self._surveyed = None, set(), {}, {}
        shapes = {"global_aux_loss": (len(self.layers), 1)}
        if self._settings.pooled_aux_loss or (self._settings.aux_loss and granule % samples):
            own = sum(len(batch.rows_per_sample) for batch in batches if not batch.filler)
            speaks = mesh.at.tp == mesh.at.cp == mesh.at.pp == 0
            sets = -(-int(mesh.host.all_reduce(torch.tensor([own * speaks]))) // samples)
            shapes["pooled_aux_loss"] = 1, sets
            if granule % samples:
                shapes["aux_loss"] = len(self.layers), sets
        self._surveyed = {kind: self._zeros(*shapes[kind]) for kind in self._on if kind in shapes}
        if self._surveyed:
            self._surveying = True
            try:
                survey()
            finally:
                self._surveying = False
            for kind, counts in self._surveyed.items():
                if kind == "pooled_aux_loss":
                    mesh.world.all_reduce(counts.mul_(mesh.at.tp == 0))
                elif self.layers:
                    mesh.copies.all_reduce(counts)
        self._loads = self._zeros(len(self._places))

    def weights_of(self, module: nn.Module, layer: int, routing: Routing, context: ForwardContext) -> Tensor:
        """Take note of a layer's routing. Returns its weights, whose backward pass also starts that of the losses."""
        if context.whole.filler or (self._loads is None and not self._surveying):
            return routing.weights
        if self._surveying:
            self._survey(layer, routing, context)
            return routing.weights
        assert self._loads is not None
        # A pass that is computed again counts once.
        if (layer, id(context.whole)) not in self._seen and self._mesh.at.tp == 0 and not context.batch.filler:
            self._seen.add((layer, id(context.whole)))
            self._loads[self._places[layer]] += count_choices(routing.chosen, self._count)
        weights, layers = routing.weights, len(self._places)
        for kind, total in self._totals(layer, routing, context).items():
            # Reports show the mean over the layers, whose losses add up. Each tensor-parallel rank has a part.
            factor = getattr(self._settings, kind) * (1 if kind == "pooled_aux_loss" else layers)
            weights = context.add_loss(
                module, _REPORTED_AS[kind], total / (layers * self._mesh.tp.size), weights, factor
            )
        return weights

    def finish(self) -> Tensor:
        """-> [expert layers x experts]: the tokens that this rank has sent to each."""
        loads, self._loads = self._loads, None
        self._sets, self._surveyed = {}, {}
        return self._zeros(0).flatten() if loads is None else loads.flatten()

    def follow(self, tallies: Sequence[float], updated: bool) -> dict[str, float]:
        """tallies: those of `finish`, summed over all ranks. Move the expert biases, and return the loads to report."""
        if not self._places:
            return {}
        counts = np.array(tallies).reshape(len(self._places), self._count)
        mean = counts.mean(axis=1, keepdims=True)
        if updated and self._bias_rate:
            moves = torch.from_numpy(np.sign(mean - counts) * self._bias_rate).float()
            moves = moves.to(self._mesh.device, non_blocking=True)
            for layer, bias in self.layers.items():
                if bias and not bias.frozen:
                    bias.parameter.data += moves[self._places[layer]]
        loads = {layer: counts[at] / mean[at] for layer, at in self._places.items() if mean[at]}
        report = {"expert_load_max": max((float(load.max()) for load in loads.values()), default=1.0)}
        report |= {f"expert_load_max/{layer}": float(load.max()) for layer, load in loads.items()}
        return report | {f"expert_load_min/{layer}": float(load.min()) for layer, load in loads.items()}

    def _survey(self, layer: int, routing: Routing, context: ForwardContext) -> None:
        likeliest = self._likeliest(routing)
        for kind in self._surveyed:
            set_of_token, sets = self._sets_of(kind, context)
            self._surveyed_for(kind, layer, sets).add_(self._counted(likeliest, set_of_token, sets, context))

    def _totals(self, layer: int, routing: Routing, context: ForwardContext) -> dict[str, Tensor]:
        """Return each loss as a sum over this rank's tokens."""
        totals = {}
        if kinds := [kind for kind in self._on if kind != "z_loss"]:
            assert self._experts is not None
            probabilities, likeliest = routing.scores, self._likeliest(routing)
            if self._experts.scores != "softmax":
                probabilities = probabilities / (probabilities.sum(dim=1, keepdim=True) + 1e-20)
            for kind in kinds:
                set_of_token, sets = self._sets_of(kind, context)
                if kind in self._surveyed:
                    counts = self._surveyed_for(kind, layer, sets)
                else:
                    counts = self._mesh.cp.all_reduce(self._counted(likeliest, set_of_token, sets, context))
                balanced = self._count * (self._experts.top_k if kind == "pooled_aux_loss" else 1)
                shares = counts * (balanced / counts.sum(dim=1, keepdim=True).clamp(min=1))
                totals[kind] = (probabilities * (shares[set_of_token] if len(sets) > 1 else shares)).sum()
        if self._settings.z_loss:
            totals["z_loss"] = routing.logits.logsumexp(dim=1).square().sum()
        return totals

    def _likeliest(self, routing: Routing) -> Tensor:
        """-> [tokens, k]: the choices that the losses count, which take no heed of groups or the expert bias."""
        assert self._experts is not None
        if self._experts.bias or self._experts.groups > 1:
            return routing.logits.detach().topk(self._experts.top_k, dim=1).indices
        return routing.chosen

    def _counted(self, chosen: Tensor, set_of_token: Tensor, sets: range, context: ForwardContext) -> Tensor:
        """-> [sets, experts]"""
        if context.batch.filler:
            return self._zeros(len(sets))
        return count_choices(chosen + set_of_token[:, None] * self._count, len(sets) * self._count).view(len(sets), -1)

    def _surveyed_for(self, kind: str, layer: int, sets: range) -> Tensor:
        place = 0 if kind == "pooled_aux_loss" else list(self.layers).index(layer)
        return self._surveyed[kind][place, sets.start : sets.stop]

    def _sets_of(self, kind: str, context: ForwardContext) -> tuple[Tensor, range]:
        """Return [own tokens]: which of the micro-batch's sets each is in; and those sets' numbers in the step."""
        whole = context.whole
        if (kind, id(whole)) not in self._sets:
            of_row = np.arange(sum(whole.rows_per_sample))
            if kind == "global_aux_loss":
                of_row *= 0
            elif kind != "seq_aux_loss":
                samples = whole.first_sample + np.arange(len(whole.rows_per_sample))
                of_row = np.repeat(samples // self._settings.samples, whole.rows_per_sample)
            start, device = self._mesh.cp.spans(len(whole.tokens))[self._mesh.cp.rank].start, self._mesh.device
            places = torch.arange(context.tokens, device=device) + (0 if context.batch.filler else start)
            set_of_row = torch.from_numpy(of_row - of_row[0]).to(device, non_blocking=True)
            sets = range(of_row[0], of_row[-1] + 1)
            self._sets[kind, id(whole)] = set_of_row[torch.bucketize(places, whole.last_tokens)], sets
        return self._sets[kind, id(whole)]

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(*shape, self._count, dtype=torch.int64, device=self._mesh.device)
