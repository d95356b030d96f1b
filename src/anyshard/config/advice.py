"""What to tell a user whose flag does not exist."""

import difflib
from collections.abc import Collection

from anyshard.config.fields import dashed
from anyshard.config.trl_flags import FROM_TRANSFORMERS, WITHOUT_EQUAL


def advice_for(name: str, known: Collection[str]) -> str:
    """A flag that only resembles the given one would change the run, so only a slip of the finger gets a guess."""
    for names, advice in FROM_TRANSFORMERS.items():
        named = (word.strip(",;:") for word in advice.split() if word.startswith("--"))
        if name in names.split() and any(word[2:].replace("-", "_") in known for word in named):
            return f"{advice}."
    if "lr" in known and (why := next((why for names, why in WITHOUT_EQUAL.items() if name in names.split()), None)):
        return f"{why}; drop it."
    close = (other for other in difflib.get_close_matches(name, known, n=5, cutoff=0.75) if _is_slip(name, other))
    meant = next(close, None)
    return f"did you mean {dashed(meant)}?" if meant else "--help lists the flags."


def _is_slip(typed: str, known: str) -> bool:
    words, known_words = typed.split("_"), known.split("_")
    if len(words) != len(known_words):
        return "".join(words) == "".join(known_words)
    return all(
        b.startswith(a) or difflib.SequenceMatcher(None, a, b).ratio() >= 0.75 for a, b in zip(words, known_words)
    )
