"""What a PEFT folder changes of its base beside the adapters: whole tensors, the vocabulary, the tie and the heads."""

import dataclasses
from functools import partial
from typing import cast

import torch
from torch import Tensor

from anyshard.checkpoint.huggingface.family import Rows
from anyshard.checkpoint.huggingface.peft.adapters import check_shapes
from anyshard.checkpoint.huggingface.peft.config import PeftConfig
from anyshard.checkpoint.huggingface.peft.contents import Contents, Pair, computed, row_blocks, values_of
from anyshard.checkpoint.huggingface.peft.names import EMBEDDING, HEAD, Names
from anyshard.checkpoint.huggingface.tensors import Stored
from anyshard.checkpoint.stored import Checkpoint, Piece, by_name
from anyshard.errors import InputError
from anyshard.layout.boxes import Box

_CHECK_THE_BASE = "check that the base is the right one."


class Changes:
    def __init__(self, base: Checkpoint, config: PeftConfig, names: Names, contents: Contents) -> None:
        self._base, self._config, self._names, self._file = base, config, names, contents.file
        self._whole, self._rows = dict(contents.whole), contents.token_rows
        self.architecture = base.transformer
        self.pieces: dict[str, list[Piece]] = {}
        """They replace the base's."""
        self.trained: set[str] = set()
        self.tokens: tuple[int, ...] = ()

    def apply(self, to_merge: dict[str, tuple[Pair, float]]) -> None:
        self._take_classifier()
        tables = self._take_tables(to_merge)
        self._take_token_rows(tables)
        self._take_the_rest()
        changed = dataclasses.replace(self._base, pieces={**self._base.pieces, **self.pieces})
        for module, (pair, scale) in to_merge.items():
            if module not in (EMBEDDING, HEAD):
                self._replace(f"{module}.weight", _with_term(_stored(changed, f"{module}.weight"), pair, scale))

    def _take_classifier(self) -> None:
        """Such a head takes the place of the base's."""
        for head in ("score", "classifier"):
            module = self._names.outer.get(head)
            if f"{module}.weight" not in self._whole:
                continue
            a, labels = self.architecture, self._whole[f"{module}.weight"][1].shape[0]
            if head == "classifier":
                a = dataclasses.replace(a, num_labels=labels, pooler=True, sentence_head=False, head_transform=None)
            elif labels == 1:
                a = dataclasses.replace(a, score_head="linear")
            else:
                raise InputError(f"{self._file} gives a decoder {labels} classes; anyshard has only one score a token.")
            self.architecture = dataclasses.replace(a, lm_head=False)
            for kind in ("weight", "bias"):
                if f"{module}.{kind}" in self._whole:
                    self._replace(f"{head}.{kind}", self._whole.pop(f"{module}.{kind}")[1])

    def _take_tables(self, to_merge: dict[str, tuple[Pair, float]]) -> dict[str, Stored]:
        """PEFT trains a copy of each module that it saves, and so unties the two, unless it is told not to."""
        a, config = self.architecture, self._config
        kinds = (EMBEDDING, HEAD) if a.lm_head else (EMBEDDING,)
        keys = {kind: f"{self._names.outer[kind]}.weight" for kind in kinds}
        saved = {kind: self._whole.pop(key) for kind, key in keys.items() if key in self._whole}
        copies = [kind for kind, (written, _) in saved.items() if config.saves(written)]
        old = {kind: _stored(self._base, f"{EMBEDDING if a.tied else kind}.weight") for kind in kinds}
        shared = [tensor for kind, (_, tensor) in saved.items() if kind not in copies or config.ensure_weight_tying]
        fallback = dict.fromkeys(kinds, shared[0]) if a.tied and shared else old
        tables = {kind: saved[kind][1] if kind in saved else fallback[kind] for kind in kinds}
        shapes = {table.shape for table in tables.values()}
        if len(shapes) > 1 or shapes.pop()[1:] != old[EMBEDDING].shape[1:]:
            found = " and ".join(f"{kind} {list(table.shape)}" for kind, table in tables.items())
            raise InputError(f"with {self._file}, the model would have the {found}; {_CHECK_THE_BASE}")
        for kind in kinds:
            if kind in to_merge:
                tables[kind] = _with_term(tables[kind], *to_merge[kind])
        tied = a.tied and (HEAD not in tables or _are_equal(tables[EMBEDDING], tables[HEAD]))
        if tied and len(copies) == 1 and len(kinds) == 2 and not config.ensure_weight_tying:
            tied = False
        if a.tied and not tied and a.hosted:
            hosted = dataclasses.replace(a.hosted, config={**a.hosted.config, "tie_word_embeddings": False})
            a = dataclasses.replace(a, hosted=hosted)
        if tied:
            tables.pop(HEAD, None)
        for kind, table in tables.items():
            if table is not old[kind] or f"{kind}.weight" not in self._base.pieces:
                self._replace(f"{kind}.weight", table)
        self.trained |= {f"{EMBEDDING if tied else kind}.weight" for kind in copies}
        self.architecture = dataclasses.replace(a, tied=tied, vocab_size=tables[EMBEDDING].shape[0])
        return tables

    def _take_token_rows(self, tables: dict[str, Stored]) -> None:
        """PEFT stores the rows themselves, and anyshard what is added to the table's."""
        given: dict[str, tuple[list[int], Stored]] = {}
        for module, (written, rows) in self._rows.items():
            kind = next((kind for kind in (EMBEDDING, HEAD) if self._names.outer[kind] == module), None)
            ids, (size, width) = self._config.token_ids(written), tables[EMBEDDING].shape
            if kind is None or rows.shape != (len(ids), width) or max(ids) >= size:
                raise InputError(
                    f"{self._file}: the {list(rows.shape)} token rows of {written} do not fit trainable_token_indices "
                    f"and a table of {size} x {width}; {_CHECK_THE_BASE}"
                )
            given[kind] = ids, rows
        if self._base.transformer.tied and given:
            given = dict.fromkeys((EMBEDDING, HEAD), next(iter(given.values())))
        self.tokens = tokens = tuple(sorted({token for ids, _ in given.values() for token in ids}))

        def added(kind: str) -> Tensor:
            table = tables[kind]
            values = torch.zeros(len(tokens), table.shape[1])
            if kind in given:
                ids, rows = given[kind]
                old = torch.cat([table.read(Box((token, 0), (1, table.shape[1]))) for token in ids])
                values[[tokens.index(token) for token in ids]] = values_of(rows) - old
            return values

        for kind, table in tables.items() if tokens else ():
            name, box = f"{kind}.lora_rows", Box.whole((len(tokens), table.shape[1]))
            self.pieces[name] = [computed(name, box, partial(added, kind))]

    def _take_the_rest(self) -> None:
        pieces = []
        for name, (written, tensor) in self._whole.items():
            view = self._names.tensors.get(name)
            if view is None or view.shape != tensor.shape:
                problem = f"is {list(view.shape)} in" if view else "is no part of"
                raise InputError(
                    f"{self._file} has {written} {list(tensor.shape)}, which {problem} the base's text model; "
                    f"{_CHECK_THE_BASE}"
                )
            for part in cast(tuple[Rows, ...], view.parts):
                pieces.append(Piece(part.name, part.box, tensor.dtype, partial(part.copy_from, tensor.copy_to)))
                if self._config.saves(written) or (self._config.bias != "none" and "bias" in written):
                    self.trained.add(part.name)
        self.pieces |= by_name(pieces)

    def _replace(self, name: str, tensor: Stored) -> None:
        self.pieces[name] = [Piece(name, Box.whole(tensor.shape), tensor.dtype, tensor.copy_to)]


def _stored(source: Checkpoint, name: str) -> Stored:
    return Stored(source.path, source.shape(name), source.dtype(name), partial(source.read_into, name))


def _with_term(matrix: Stored, pair: Pair, scale: float) -> Stored:
    """Return the matrix with an adapter merged in."""
    rank, (outputs, inputs) = pair.down.shape[0], matrix.shape[::-1] if pair.of_table else matrix.shape
    check_shapes(pair, (rank, inputs), (outputs, rank))

    def copy_to(box: Box, out: Tensor) -> None:
        down, up = values_of(pair.down).double(), values_of(pair.up).double()
        left, right = (down.T, up.T) if pair.of_table else (up, down)
        for start in range(0, box.size[0], 4096):
            part = box.narrow(0, box.along(0)[start : start + 4096])
            rows, columns = part.within(Box.whole(matrix.shape))
            # In float64, so that the rounded sum does not depend on how the reader cuts its boxes.
            total = matrix.read(part).double().addmm_(left[rows], right[:, columns], alpha=scale)
            out[part.within(box)].copy_(total.float())

    return Stored(pair.down.file, matrix.shape, torch.float32, copy_to)


def _are_equal(first: Stored, second: Stored) -> bool:
    blocks = () if first is second else row_blocks(first)
    return all(torch.equal(first.read(block).float(), second.read(block).float()) for block in blocks)
