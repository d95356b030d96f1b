"""What the readers of all formats share: the model that a checkpoint describes, and the pieces found so far."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.megatron import arguments, variants
from anyshard.checkpoint.megatron.archive import StoredTensor, damaged
from anyshard.checkpoint.megatron.names import TIED_HEAD, Naming, Parameter, grouping_of, style_of
from anyshard.checkpoint.megatron.run_state import data_parallel_size, read_progress, read_settings
from anyshard.checkpoint.megatron.shards import Sharding
from anyshard.checkpoint.megatron.unknown import unknown_arguments
from anyshard.checkpoint.stored import Checkpoint, Piece, by_name
from anyshard.checkpoint.views import View
from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import STATE_KINDS
from anyshard.errors import InputError
from anyshard.layout.grid import Layout
from anyshard.layout.specs import state_name
from anyshard.model.tensors import model_tensors
from anyshard.store.paths import AnyPath

MASTER = "master"
STORED_STATE_NAMES = {"momentum": "momentum_buffer"}
ASSETS = "tokenizer"
"""The folder of an export that holds the source's tokenizer and generation settings."""
_HALF_PRECISION = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class UnreadableStateError(Exception):
    """There is optimizer state, but not in a layout that is known. The weights can still be read."""


class StoredModel:
    """Collects a checkpoint's tensors as pieces."""

    def __init__(
        self,
        path: AnyPath,
        saved: Mapping[str, Any],
        core: bool,
        shapes: Mapping[str, tuple[int, ...]],
        vocab_size: int,
    ) -> None:
        """`saved` is the top-level dict of the file at `path`; `shapes` has those of the first and last stage."""
        self.path, self.saved = path, saved
        self.args, dialect = arguments.read_args(saved, path)
        # Projects built on Megatron-Core add arguments of their own, which may look like a fork's.
        self.dialect = "nvidia" if core else dialect
        arguments.check_supported(self.args, path, core)
        if "output_layer.weight" in shapes or "language_model.output_layer.weight" in shapes:
            # Converters store few arguments. Even if this is a tied head's copy, reading it changes no logit.
            self.args.setdefault("untie_embeddings_and_output_weights", True)
        self.record = arguments.read_record(self.args, path)
        try:
            described = variants.describe(self.args, self.dialect, core, vocab_size, arguments.heads_of(shapes))
            if self.record.get("version") == 1:  # An export of a model that was trained with the norm last.
                described = dataclasses.replace(described, norm_before_positions=False)
            self.architecture = Architecture.from_json(described.to_json() | self.record.get("architecture", {}))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        self.tp, self.pp = arguments.parallel_sizes(self.args)
        self.release = path_is_release(path) or saved.get("iteration") == "release"
        self.naming = Naming(self.architecture, style_of(self.args, self.dialect, core), grouping_of(self.args))
        version = float(saved.get("checkpoint_version", 3 if core else 0))
        self.sharding = Sharding.of(self.architecture, self.args, self.dialect, vocab_size, version)
        if (self.architecture.num_layers, self.architecture.num_heads) != (described.num_layers, described.num_heads):
            raise damaged(path, f"its argument {arguments.RECORD} contradicts the others")
        if (experts := self.architecture.experts) and experts.count % self.sharding.ep:
            raise damaged(path, f"its {experts.count} experts cannot lie on {self.sharding.ep} ranks")
        self.optimizer = str(self.args.get("optimizer", "adam")).replace("adamw", "adam").replace("dist_muon", "muon")
        self.steps: int | None = None
        """Set once optimizer state has been found."""
        self.unreadable: str | None = None
        self.pieces: dict[str | None, list[Piece]] = {}

    @property
    def states(self) -> tuple[str, ...]:
        if self.optimizer not in STATE_KINDS:
            raise UnreadableStateError(f"it is the state of the optimizer {self.optimizer:.40}")
        return STATE_KINDS[self.optimizer]

    def parse(self, key: str, path: AnyPath, first_layer: int = 0, ep_rank: int = 0) -> Parameter:
        parameter = self.naming.parse(key, first_layer, self.sharding.experts_of(ep_rank).start)
        if parameter is None:
            raise InputError(
                f"{path} has the tensor {key:.200}, for which the model that its arguments describe has no place. "
                "GPT models, with or without experts, and BERT models are supported."
            )
        return parameter

    def add_weight(self, parameter: Parameter, tp_rank: int, key: str, tensor: Any, path: AnyPath) -> None:
        shard = self.sharding.shard(parameter, tp_rank)
        if not (isinstance(tensor, StoredTensor) and tensor.dtype.is_floating_point):
            raise damaged(path, f"its {key} is no tensor of 16, 32 or 64-bit floats")
        if tensor.shape != shard.stored_shape:
            raise damaged(path, f"its {key} has the shape {list(tensor.shape)}, not {list(shard.stored_shape)}")
        self.add(parameter, shard.view(), tensor.load, tensor.dtype)

    def add(
        self, parameter: Parameter, view: View, load: Callable[[], Tensor], dtype: torch.dtype, state: str | None = None
    ) -> None:
        if state and not dtype.is_floating_point:
            raise UnreadableStateError(f"its {state} values are stored as {dtype}")
        if parameter.role != TIED_HEAD:
            self.pieces.setdefault(state, []).extend(view.pieces(load, dtype, None if state == MASTER else state))

    def read_optimizer(self, read: Callable[[], None]) -> None:
        """Run a reader of optimizer state, and note why if it gives up."""
        if self.release or self.unreadable:
            return
        try:
            read()
        except UnreadableStateError as error:
            self.unreadable = str(error)

    def weights(self, folder: AnyPath) -> dict[str, list[Piece]]:
        """Return the weights' pieces, which must be complete by now."""
        weights = self._by_name(None)
        if missing := _first_incomplete(model_tensors(self.architecture), weights, None):
            raise damaged(folder, f"it lacks all or part of the tensor {missing}")
        return weights

    def _by_name(self, state: str | None) -> dict[str, list[Piece]]:
        """In the order of their boxes, a reader passes over hundreds of experts' pieces fastest."""
        return by_name(sorted(self.pieces.get(state, []), key=lambda piece: piece.box.offset))

    def checkpoint(self, format: str, folder: AnyPath, split: list[int] | None = None) -> Checkpoint:
        specs, weights, masters = model_tensors(self.architecture), self.weights(folder), self._by_name(MASTER)
        self.read_optimizer(lambda: self._check_states(specs, masters))
        has_state = self.steps is not None and not self.unreadable
        pieces = weights if self.unreadable else weights | masters
        if has_state:
            for state in self.states:
                pieces |= self._by_name(state)
        progress = None if self.release else read_progress(self.saved, self.args, self.record)
        if progress and has_state:
            steps = self.steps or progress.iteration
            progress = dataclasses.replace(progress, optimizer=self.optimizer, optimizer_steps=steps)
        stored = weights[next(iter(specs))][0].dtype
        half = stored if stored in _HALF_PRECISION.values() else _HALF_PRECISION.get(str(self.args.get("params_dtype")))
        return Checkpoint(
            format=format,
            path=folder,
            architecture=self.architecture,
            pieces={name: pieces[name] for name in specs} | pieces,
            progress=progress,
            layout=Layout(self.tp, self.pp, data_parallel_size(self.args), tuple(split or ()), ep=self.sharding.ep),
            compute_dtype=half if half != pieces[next(iter(specs))][0].dtype else None,
            assets={name: _read_asset(asset_path(folder, name)) for name in self.record.get("assets", ())},
            settings=read_settings(self.args, self.dialect, self.record),
            unreadable_state=self.unreadable,
            unknown_arguments=unknown_arguments(self.args),
            unmatched_arguments=variants.unmatched_arguments(self.args),
            unmatched_updates=variants.unmatched_updates(self.args),
        )

    def _check_states(self, specs: Mapping[str, Any], masters: dict[str, list[Piece]]) -> None:
        if missing := _first_incomplete({name: specs[name] for name in masters if name in specs}, masters, None):
            raise UnreadableStateError(f"it lacks part of the master weights of {missing}")
        if self.steps is None:
            return
        found = {state: self._by_name(state) for state in self.states}
        for name, spec in specs.items():
            states = self.states if spec.role != "buffer" else ()
            if self.optimizer == "muon" and states:
                states = muon_states(state_name("momentum", name) in found["momentum"])
            for state in states:
                if missing := _first_incomplete({name: spec}, found[state], state):
                    raise UnreadableStateError(f"it lacks all or part of {missing}")


def muon_states(is_muon: bool) -> tuple[str, ...]:
    """Return the state of a tensor in a run with Muon, which leaves some to Adam."""
    return ("momentum",) if is_muon else STATE_KINDS["adam"]


def path_is_release(path: AnyPath) -> bool:
    return "release" in (path.parent.name, path.parent.parent.name if path.parent.name.startswith("mp_rank") else "")


def asset_path(folder: AnyPath, name: str) -> AnyPath:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"the checkpoint lists a file {name!r:.200}, which lies outside its folder.")
    return folder / ASSETS / name


def _read_asset(path: AnyPath) -> bytes:
    if not path.is_file():
        raise damaged(path.parent, f"{path.name} is missing")
    return path.read_bytes()


def _first_incomplete(specs: Mapping[str, Any], pieces: Mapping[str, list[Piece]], state: str | None) -> str | None:
    for weight, spec in specs.items():
        name = state_name(state, weight) if state else weight
        if sum(box.numel for box in {piece.box for piece in pieces.get(name, ())}) < torch.Size(spec.shape).numel():
            return name
    return None
