"""Reading a large object of a store in place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anyshard.data.files.cache import Cache
from anyshard.data.files.mapped import changed, map_file
from anyshard.store.threads import side_by_side
from anyshard.store.url import Url


class ObjectArray:
    """An object as an array that can be sliced. Each slice is one request, which also shows if it has changed."""

    def __init__(self, url: Url, cache: Cache, dtype: Any = np.uint8) -> None:
        self._url, self._cache, self.dtype = url.pinned(), cache, np.dtype(dtype)

    def view(self, dtype: np.dtype) -> "ObjectArray":
        return ObjectArray(self._url, self._cache, dtype)

    def __len__(self) -> int:
        return self._url.stat().st_size // self.dtype.itemsize

    def __getitem__(self, part: slice) -> np.ndarray:
        url, places, width = self._url, range(len(self))[part], self.dtype.itemsize
        if not places:
            return np.empty(0, self.dtype)
        try:
            content, version = url.client.read_with_version(url.key, places.start * width, places.stop * width)
        except FileNotFoundError:
            raise changed(url) from None
        if (len(content), version) != (len(places) * width, url.stat().version):
            raise changed(url)
        return np.frombuffer(bytearray(content), self.dtype)

    def remembered(self, parts: Sequence[slice]) -> list[np.ndarray]:
        """Return slices of one length that every rank reads at every start, and so are kept in the cache."""

        def build(folder: Path) -> None:
            np.concatenate(list(side_by_side(self.__getitem__, parts))).tofile(folder / "slices")

        def whole(folder: Path) -> bool:
            size = len(parts) * len(range(len(self))[parts[0]]) * self.dtype.itemsize
            return (folder / "slices").is_file() and (folder / "slices").stat().st_size == size

        key = [self._cache.file_digest(self._url), self.dtype.str, [(part.start, part.stop) for part in parts]]
        slices = map_file(self._cache.folder("slices", key, build, whole) / "slices")
        return np.split(slices.view(self.dtype), len(parts))
