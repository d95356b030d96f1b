"""How many logits exist at a time. The cost model reads this too, so it imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LogitBlocks:
    most_bytes: int | None = None
    most_tokens: int = 1 << 30
    most_rows: int = 1 << 30
    """Of the vocabulary, in one product."""
    alignment: int = 1

    def chunks(self, tokens: int, rows: int, element_bytes: int) -> list[slice]:
        """Cut the tokens evenly. rows: of the vocabulary, on the fullest rank, so that all ranks cut alike."""
        most = self.most_tokens
        if self.most_bytes:
            most = min(most, max(1, self.most_bytes // (max(rows, 1) * element_bytes)))
        count = -(-tokens // most)
        return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]

    def blocks(self, rows: int) -> list[slice]:
        """Cut a rank's rows of the vocabulary. What spoils the alignment becomes a small block of its own."""
        aligned = rows - rows % self.alignment
        blocks = [slice(start, min(start + self.most_rows, aligned)) for start in range(0, aligned, self.most_rows)]
        return blocks if aligned == rows else [*blocks, slice(aligned, rows)]


CACHED = LogitBlocks(most_tokens=512, most_rows=2048)
"""On a CPU a block should stay in the cache from its product to its exponential."""
IN_PLACE = LogitBlocks(most_bytes=2 << 30, alignment=16)
"""On a GPU each chunk costs a pass over the output matrix's gradient, so chunks are large."""
COPIED = LogitBlocks(most_bytes=1 << 29, alignment=16)
"""For a GPU kernel that makes float32 copies of its logits."""
