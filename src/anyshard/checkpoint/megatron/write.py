"""Writing any checkpoint in one of Megatron's formats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from anyshard.checkpoint.destination import new_folder
from anyshard.checkpoint.megatron.export import Export
from anyshard.checkpoint.megatron.model import asset_path
from anyshard.checkpoint.megatron.read import TRACKER
from anyshard.checkpoint.megatron.write_dist import write_dist
from anyshard.checkpoint.megatron.write_ranks import write_ranks
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.convert import ConvertConfig
from anyshard.store.paths import AnyPath


def write_megatron(
    source: Checkpoint,
    destination: AnyPath,
    config: ConvertConfig,
    dtype: torch.dtype | None = None,
    progress: Callable[[int], None] | None = None,
) -> None:
    """Write the format and layout of `config` block by block, calling `progress` with the size of each.

    A source that is at no iteration becomes a `release`.
    """
    export = Export(source, config, dtype, progress)
    export.warn()
    iteration = export.progress.iteration if export.progress else None
    with _one_thread_per_operation(), new_folder(destination) as root:
        folder = root / (f"iter_{iteration:07d}" if iteration else "release")
        folder.mkdir()
        (write_dist if config.to == "megatron-dist" else write_ranks)(export, folder)
        for name, content in source.assets.items():
            path = asset_path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        (root / TRACKER).write_text(str(iteration or "release"))


@contextmanager
def _one_thread_per_operation() -> Iterator[None]:
    """Between two copies torch's other threads would spin, on the cores that checksum and write."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
