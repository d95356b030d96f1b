"""Passing on what the first rank has heard from users' code."""

from collections.abc import Callable
from typing import Any

import torch

from anyshard.comm.group import Group


def from_first(ranks: Group, has_news: bool, read: Callable[[], Any]) -> Any:
    """Return on all ranks the JSON value that `read` gives on the first, or raise its error on all.

    Only the first rank's `has_news` counts. Without news the result is None, at the cost of one small broadcast.
    """
    if not ranks.broadcast(torch.tensor([int(has_news)]), 0).item():
        return None
    news = ranks.together(lambda: read() if ranks.rank == 0 else None, users_code=True)
    return ranks.broadcast_json(news, 0) if ranks.size > 1 else news
