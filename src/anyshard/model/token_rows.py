"""Under LoRA, the trainable additions to the frozen vocabulary rows of new tokens."""

import torch
from torch import Tensor

from anyshard.model.builder import StageBuilder
from anyshard.state.param import Param


class TokenRows:
    def __init__(self, param: Param, tokens: tuple[int, ...], own: range) -> None:
        """param: [tokens, h], whole on every tensor-parallel rank. own: the ids of this rank's rows of the table."""
        self.param, self._own = param, own
        self._places = {token - own.start: place for place, token in enumerate(tokens) if token in own}
        self._by_block: dict[tuple[int, int], Tensor | None] = {}
        table = torch.full((len(own) + 2,), -1, device="cpu")
        table[[row + 1 for row in self._places]] = torch.tensor(list(self._places.values()), dtype=torch.long)
        self._table = table.to(param.parameter.device)

    def places_of(self, ids: Tensor) -> Tensor:
        """ids: [n] -> [n]: each one's row of the param, or -1 if it has none or belongs to another rank."""
        return self._table[(ids - self._own.start + 1).clamp(0, len(self._table) - 1)]

    def add_logits(self, logits: Tensor, hidden: Tensor, rows: slice) -> Tensor:
        """logits: [n, rows], hidden: [n, h]."""
        if (found := self._within(rows)) is None:
            return logits
        columns, places = found
        return logits.index_add_(1, columns, (hidden @ self.param.parameter.detach()[places].T).to(logits.dtype))

    def backpropagate(self, gradient: Tensor, hidden: Tensor, rows: slice, hidden_gradient: Tensor) -> None:
        """gradient: [n, rows], of the logits. Adds to the param's own gradient, and to hidden_gradient: [n, h]."""
        if (found := self._within(rows)) is None:
            return
        columns, places = found
        own = gradient.index_select(1, columns).float()
        hidden_gradient += (own @ self.param.parameter.detach()[places].float()).to(hidden_gradient.dtype)
        if self.param.gradient is not None:
            self.param.zeroed_gradient().index_add_(0, places, own.T @ hidden.detach().float())

    def _within(self, rows: slice) -> Tensor | None:
        """-> [2, tokens in this block of the table]: their columns in the block, and their rows of the param."""
        block = range(len(self._own))[rows]
        if (key := (block.start, block.stop)) not in self._by_block:
            pairs = [(row - block.start, place) for row, place in self._places.items() if row in block]
            self._by_block[key] = torch.tensor(pairs).T.contiguous().to(self._table.device) if pairs else None
        return self._by_block[key]


def rows_name(table: str) -> str:
    """Name what LoRA adds to some rows of the embedding or the output matrix; see `Lora.tokens`."""
    return table.removesuffix(".weight") + ".lora_rows"


def token_rows(builder: StageBuilder, table: Param) -> TokenRows | None:
    slot, lora = table.slots[0], builder.architecture.lora
    param = builder.optional(rows_name(slot.name))
    return TokenRows(param, lora.tokens, slot.box.along(0)) if param and lora else None
