"""From a config.json to the class of `transformers` that trains, and to the class that the files are written for."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from anyshard.checkpoint.huggingface.wrapper import TEXT_CONFIG, WRAPPERS
from anyshard.config.hosted import Hosted, Trusted
from anyshard.errors import InputError
from anyshard.model.hosted.classes import CAUSAL, causal_class, config_of, on_meta, parsed

Json = dict[str, Any]
OF_THE_FILES = ("_name_or_path", "transformers_version", "quantization_config", "dtype", "torch_dtype")
"""Keys that say how the model was saved, and not what it is."""
_IDLE = (
    "drop",
    "_token_id",
    "label",
    "vocab_size",
    "use_cache",
    "max_position",
    "initializer",
    "auto_map",
    "architectures",
)
_DERIVED = ("head_dim", "n_inner", "_heads", "intermediate_size", "ffn_hidden_size")
"""Ends of the sizes that a class works out where they are None. The tensors' shapes show any difference in them."""


def identify(config: Json, place: str, trusted: bool) -> Hosted:
    """Return the text model of a config.json. place: the folder or the name on the hub that holds its code, if any."""
    import transformers

    model_type, code = str(config.get("model_type")), config.get("auto_map")
    has_code = isinstance(code, dict) and CAUSAL in code
    classes = config.get("architectures") or []
    # A model with code of its own may borrow the type of one that transformers has.
    known = model_type in transformers.CONFIG_MAPPING and not (
        has_code and classes and not any(hasattr(transformers, str(name)) for name in classes)
    )
    if has_code and (trusted or not known):
        return (Trusted if trusted else Hosted)(_plain(config), place)
    if not known:
        raise InputError(
            f"model_type {model_type:.80} is neither built in nor known to transformers {transformers.__version__}; "
            "upgrade transformers, or train it as a module of your own (docs/own-models.md)."
        )
    if (wrapper := wrapper_module(config)) is not None:
        return _text_model(wrapper)
    if (found := causal_class(model_type)) is None:
        raise InputError(
            f"transformers has no causal language model of the type {model_type:.80}; "
            "train it as a module of your own (docs/own-models.md)."
        )
    hosted = Hosted(_plain(config, "auto_map") | {"architectures": [found.__name__]})
    _check_decoder(config_of(hosted))
    return hosted


def reads_key(config: Json, key: str) -> bool:
    """Whether transformers knows this key of the text model. It would pass over any other in silence."""
    from transformers import CONFIG_MAPPING

    text = config.get(TEXT_CONFIG)
    model_type = str((text if isinstance(text, dict) and "model_type" in text else config).get("model_type"))
    if key == "model_type" or model_type not in CONFIG_MAPPING:
        return key == "model_type"
    declared = {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])} - {"architectures", TEXT_CONFIG}
    return key in declared or "rope" in key or "rotary" in key


def _check_decoder(config: Any) -> None:
    """transformers would make a causal model of these too, by dropping the encoder or letting tokens see ahead."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if config.is_encoder_decoder or (masked and not getattr(config, "is_decoder", getattr(config, "causal", False))):
        kind = "an encoder-decoder" if config.is_encoder_decoder else "an encoder"
        raise InputError(
            f"this {config.model_type} model is {kind}, and only decoders run as a class of transformers; "
            "train it as a module of your own (docs/own-models.md)."
        )


def wrapper_module(config: Json) -> Any:
    """Return, on `meta`, the model that wraps a text model which can stand alone. None if the config has no such."""
    import transformers
    from transformers.models.auto import modeling_auto

    model_type = str(config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        return None
    kind = transformers.CONFIG_MAPPING[model_type]
    if TEXT_CONFIG not in kind.sub_configs or _text_class(whole := parsed(kind, _plain(config))) is None:
        return None
    tables = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    stated = [str(name) for name in config.get("architectures") or () if "ForConditionalGeneration" in str(name)]
    for name in (*stated, *(table.get(model_type, "") for table in tables), _text_class(whole).__name__):
        found = getattr(transformers, name, None)
        if found is not None and found.config_class is kind:
            return on_meta(found, whole)
    return None


def differing_keys(first: Hosted, second: Hosted) -> list[str]:
    """Return, as a message would name them, the settings in which two models of one shape compute other logits."""
    ours, theirs = config_of(first).to_dict(), config_of(second).to_dict()
    return [
        f"{key} is {ours.get(key)!s:.80} against {theirs.get(key)!s:.80}"
        for key in sorted(ours.keys() & theirs.keys())
        if ours[key] != theirs[key] and not any(word in key for word in _IDLE)
        if not (key.endswith(_DERIVED) and None in (ours[key], theirs[key]))
    ]


def _text_class(whole: Any) -> Any:
    text = getattr(whole, TEXT_CONFIG, None)
    if text is None or getattr(whole, "is_encoder_decoder", False):
        return None
    candidates = causal_class(text.model_type), causal_class(whole.model_type)
    return next((found for found in candidates if found and found.config_class is type(text)), None)


def _text_model(wrapper: Any) -> Hosted:
    head, text = wrapper.get_output_embeddings(), getattr(wrapper.config, TEXT_CONFIG)
    stated = {
        "model_type": text.model_type,
        "architectures": [_text_class(wrapper.config).__name__],
        "tie_word_embeddings": head is not None and head.weight is wrapper.get_input_embeddings().weight,
    }
    known = WRAPPERS.get(wrapper.config.model_type)
    passed_over = dict(known.required) if known else {}
    return Hosted(_plain(json.loads(text.to_json_string(use_diff=False))) | stated | passed_over)


def _plain(config: Mapping[str, Any], *dropped: str) -> Json:
    """Infinities are spelled as transformers does today, since JSON has none."""
    from transformers import PreTrainedConfig

    kept = {key: value for key, value in config.items() if key not in (*OF_THE_FILES, *dropped)}
    return dict(PreTrainedConfig._encode_special_floats(kept))
