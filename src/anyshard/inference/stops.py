"""What ends a completion before its limit."""

from collections.abc import Sequence

from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError
from anyshard.inference.requests import Sampling

# A decoder may drop the space before the first token that it is given, or spoil a character that begins earlier.
_SPARE_TOKENS = 4


class Stops:
    def __init__(self, sampling: Sampling, tokenizer: Tokenizer | None) -> None:
        if sampling.stop_strings and tokenizer is None:
            raise InputError("stop strings need a tokenizer, and the model has none; give --tokenizer-model.")
        self.ids = frozenset(sampling.stop_ids)
        self._strings, self._tokenizer = sampling.stop_strings, tokenizer
        # A token holds at least one byte.
        self._window = max((len(text.encode(errors="replace")) for text in self._strings), default=0) + _SPARE_TOKENS

    def end(self, tokens: Sequence[int], new: int) -> bool:
        """Whether a completion, the last `new` of the tokens, ends here, given that it did not end before."""
        if tokens[-1] in self.ids:
            return True
        if not (self._strings and self._tokenizer):
            return False
        text = self._tokenizer.decode(tokens[-min(new, self._window) :])
        return any(string in text for string in self._strings)
