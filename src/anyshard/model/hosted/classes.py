"""Finding the class of `transformers` that a config names, and building it without weights."""

import contextlib
import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from anyshard.config.architecture import MAX_LAYERS
from anyshard.config.hosted import Hosted, Trusted
from anyshard.errors import InputError

CAUSAL = "AutoModelForCausalLM"
_COUNT = re.compile(r"(\w+_)?(n|num|decoder)_(\w+_)?(layers?|blocks)")


def model_class(hosted: Hosted) -> Any:
    import transformers

    if hosted.remote_code:
        return _remote_class(hosted, CAUSAL)
    named = [getattr(transformers, str(name), None) for name in hosted.config.get("architectures") or ()]
    for found in named:
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if found := causal_class(hosted.model_type):
        return found
    raise InputError(
        f"transformers {transformers.__version__} has no causal language model of the type {hosted.model_type:.80}; "
        "upgrade it."
    )


def causal_class(model_type: str) -> Any:
    """Return the class that AutoModelForCausalLM builds for this type, or None."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    return getattr(transformers, name, None) if name else None


def config_of(hosted: Hosted, **changes: Any) -> Any:
    """Return a new config object, with `changes` in place of the stored keys."""
    kind = _remote_class(hosted, "AutoConfig") if hosted.remote_code else model_class(hosted).config_class
    return parsed(kind, {**hosted.config, **changes})


def parsed(kind: Any, values: Mapping[str, Any]) -> Any:
    """Return a config of the class `kind`. Keys that would have transformers fetch and run a kernel are left out."""
    _check_counts(values)
    with building(values.get("model_type")):
        return kind.from_dict(kind._decode_special_floats(_without_kernels(copy.deepcopy(dict(values)))))


def build_on_meta(hosted: Hosted, **changes: Any) -> Any:
    """Return the model in float32 with no memory behind its tensors. `changes` go to its config."""
    return on_meta(model_class(hosted), config_of(hosted, **changes))


def on_meta(kind: Any, config: Any) -> Any:
    with building(config.model_type), torch.device("meta"):
        return kind._from_config(config, dtype=torch.float32)


@contextlib.contextmanager
def building(model_type: object) -> Iterator[None]:
    """A class may raise anything for a config that it cannot take. Its advice to its own users is left unsaid."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        fix = "install what it names" if isinstance(error, ImportError) else "correct its config.json"
        raise InputError(
            f"transformers cannot build this {model_type!s:.80} model ({type(error).__name__}: {cause}); {fix}."
        ) from None
    finally:
        logging.set_verbosity(verbosity)


def _check_counts(values: Mapping[str, Any]) -> None:
    """Building a billion layers would never end."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            _check_counts(value)
        elif _COUNT.fullmatch(str(key)) and type(value) is int and value > MAX_LAYERS:
            raise InputError(f"{key} is {value}, which no model can have.")


def _without_kernels(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not any(word in str(key) for word in ("attn_implementation", "experts_implementation"))
    }


def _remote_class(hosted: Hosted, role: str) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not isinstance(hosted, Trusted):
        raise InputError(
            f"this {hosted.model_type:.80} model is defined by the Python files of {hosted.remote_code}; "
            "read them, and add --trust-remote-code to run them."
        )
    assert hosted.remote_code
    with building(hosted.model_type):
        reference = hosted.config["auto_map"].get(role)
        if reference is None:
            return _remote_class(hosted, CAUSAL).config_class
        found = get_class_from_dynamic_module(reference, hosted.remote_code)
    found.register_for_auto_class(role)
    return found
