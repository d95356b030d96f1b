"""Opening a Hugging Face model as a checkpoint."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import cast

import torch

from anyshard.checkpoint.hosted.identify import identify, reads_key
from anyshard.checkpoint.hosted.read import read_hosted, untrained
from anyshard.checkpoint.huggingface.depths import copy_views, depth_views, stored_depths, why_not_held
from anyshard.checkpoint.huggingface.experts import indexed_by_expert
from anyshard.checkpoint.huggingface.family import Family, Json, NotBuiltInError, Rows
from anyshard.checkpoint.huggingface.files import CONFIG, locate, read_assets, read_json, weight_files
from anyshard.checkpoint.huggingface.heads import read_heads
from anyshard.checkpoint.huggingface.quantized import Scheme, expanded, scheme_of
from anyshard.checkpoint.huggingface.tensors import Stored, tensors_in
from anyshard.checkpoint.huggingface.users_families import families_with
from anyshard.checkpoint.huggingface.wrapper import TEXT_CONFIG, WRAPPERS, text_config, unwrapped_name, wrapper_of
from anyshard.checkpoint.stored import CARRIED, Checkpoint, Piece, by_name
from anyshard.checkpoint.views import View
from anyshard.config.architecture import Architecture
from anyshard.config.hosted import AUTO, Implementation
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.extension.bundle import Extensions
from anyshard.layout.boxes import Box, Shape
from anyshard.model.hosted.classes import CAUSAL
from anyshard.store.paths import AnyPath, path_of

_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


def is_huggingface(path: AnyPath) -> bool:
    return (path / CONFIG).is_file()


def open_huggingface(name_or_folder: str, *, implementation: Implementation = AUTO) -> Checkpoint:
    """Open a folder, or NAME[@REVISION] on the hub. A folder with a config and no weights has no pieces."""

    def check(folder: AnyPath) -> None:
        from_stored(folder, config := read_json(folder / CONFIG), {}, implementation, name_or_folder)
        _scheme(folder, config)

    folder = locate(name_or_folder, weights=True, check=check)
    config = read_json(folder / CONFIG)
    scheme = _scheme(folder, config)
    stored = {name: tensor for file in weight_files(folder) for name, tensor in tensors_in(file)}
    checkpoint = from_stored(folder, config, expanded(stored, scheme), implementation, name_or_folder)
    return dataclasses.replace(checkpoint, assets=read_assets(folder))


def from_stored(
    folder: AnyPath, config: Json, stored: Mapping[str, Stored], implementation: Implementation, name: str = ""
) -> Checkpoint:
    """Return the model that a config.json and the tensors beside it describe. name: the model's on the hub, if any."""
    wanted, trusted, why = implementation.model_impl, implementation.trust_remote_code, ""
    own_code = trusted and CAUSAL in str(config.get("auto_map"))
    if wanted == "native" or (wanted == "auto" and not own_code and _is_built_in(config, implementation.extensions)):
        try:
            return _built_in(folder, config, stored, implementation.extensions).with_extensions(
                implementation.extensions
            )
        except NotBuiltInError as error:
            if not reads_key(config, error.key):
                raise
            if wanted == "native":
                raise InputError(f"{error} Without --model-impl native, transformers' class may serve.") from None
            why = f"{error} "
    place = name if name and not path_of(name).exists() else str(folder.resolve())
    try:
        with _naming_config(folder):
            hosted = identify(config, place, trusted)
            architecture = untrained(config, hosted)
    except InputError as error:
        other = "" if why else " If it is a built-in family under other names, --extension can say so."
        raise InputError(f"{why}{error}{other}") from None
    checkpoint = read_hosted(folder, config, hosted, stored) if stored else Checkpoint("hf", folder, architecture, {})
    notes = [f"{why}So the class of transformers runs."] if why else []
    return dataclasses.replace(checkpoint, notes=(*notes, *checkpoint.notes))


def _built_in(folder: AnyPath, whole: Json, stored: Mapping[str, Stored], extensions: Extensions) -> Checkpoint:
    family, config = _read_family(folder, whole, families_with(extensions))
    with _naming_config(folder):
        family.read_config(config)
    stored, carried = _text_and_rest(folder, family, wrapper_of(whole) is not None, stored)
    if not stored:
        return Checkpoint("hf", folder, _architecture(folder, family, config, None), {})
    config = config | _settle_tying(family, config, stored)
    architecture = _architecture(folder, family, config, {name: tensor.shape for name, tensor in stored.items()})
    if architecture.num_layers > len(stored):
        raise DamagedCheckpointError(f"{folder} has too few tensors for the {architecture.num_layers} layers it names.")
    # Before a view is made for each expert. A router has a row for each.
    if (experts := architecture.experts) and all(experts.count not in tensor.shape[:1] for tensor in stored.values()):
        raise DamagedCheckpointError(f"{folder} has no router for the {experts.count} experts that its {CONFIG} names.")
    carried |= {name: stored.pop(name) for name in stored_depths(family, architecture.num_layers, stored)[1]}
    pieces = by_name(_pieces(folder, family, family.views(architecture, stored), stored)) | _carried_pieces(carried)
    return indexed_by_expert(Checkpoint("hf", folder, architecture, pieces))


def with_carried_depths(source: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the prediction layers that it carries, if any, as depths of its model.

    Their copies of the embedding and the output matrix are dropped, since depths use the model's own.
    """
    a, names = source.transformer, {name.removeprefix(CARRIED) for name in source.carried_names}
    family = families_with(a.extensions).get(a.family or "")
    depths, own = stored_depths(family, a.num_layers, names) if family and not a.hosted else (0, [])
    if not (family and depths):
        return source
    a, stored = dataclasses.replace(a, prediction_depths=depths), {}
    for name in sorted(set(own) - set(copy_views(family, a, depths))):
        copy_to = functools.partial(source.read_into, CARRIED + name)
        stored[name] = Stored(source.path, source.shape(CARRIED + name), source.dtype(CARRIED + name), copy_to)
    try:
        if reason := why_not_held(family, a):
            raise InputError(f"{reason}, and here a depth is of the last layer's kind.")
        pieces = by_name(_pieces(source.path, family, depth_views(family, a, stored), stored))
    except InputError as error:
        raise InputError(
            f"the prediction layers of {source.path} cannot be trained: {error} "
            "Drop --mtp-num-layers to keep them as they are."
        ) from None
    taken = {CARRIED + name for name in own}
    others = {name: held for name, held in source.pieces.items() if name not in taken}
    return indexed_by_expert(dataclasses.replace(source, architecture=a, pieces=others | pieces))


def huggingface_assets(
    name_or_folder: str, *, implementation: Implementation = AUTO
) -> tuple[Architecture, dict[str, bytes]]:
    """Return the model, with the heads that its config names, and its tokenizer's files. No weights are fetched."""
    folder = locate(name_or_folder, weights=False)
    model = from_stored(folder, read_json(folder / CONFIG), {}, implementation, name_or_folder)
    return model.transformer, read_assets(folder)


def _is_built_in(config: Json, extensions: Extensions) -> bool:
    return str(config.get("model_type")) in (*families_with(extensions), *WRAPPERS)


def _scheme(folder: AnyPath, config: Json) -> Scheme | None:
    """A wrapper may say at either level how it is quantized."""
    text, outer = config.get(TEXT_CONFIG), config.get("quantization_config")
    if isinstance(text, dict):
        config = config | text | {"quantization_config": outer or text.get("quantization_config")}
    with _naming_config(folder):
        return scheme_of(config)


def _text_and_rest(
    folder: AnyPath, family: Family, wrapped: bool, stored: Mapping[str, Stored]
) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """Return the tensors of the text model, named as if it stood alone, and those of a wrapper around it."""
    text, rest = {}, {}
    for name, tensor in stored.items():
        own = unwrapped_name(family, name) if wrapped else name
        if own is None:
            rest[name] = tensor
        else:
            text[_full_name(family, own)] = tensor
    if rest and not text:
        raise DamagedCheckpointError(f"{folder} has no tensors of a language_model, which its {CONFIG} calls for.")
    return text, rest


def _carried_pieces(stored: Mapping[str, Stored]) -> dict[str, list[Piece]]:
    return by_name(
        Piece(CARRIED + name, Box.whole(tensor.shape), tensor.dtype, tensor.copy_to) for name, tensor in stored.items()
    )


def _read_family(folder: AnyPath, config: Json, families: Mapping[str, Family]) -> tuple[Family, Json]:
    """Of a wrapper, return its text model's."""
    with _naming_config(folder):
        config = text_config(config)
    if (model_type := str(config.get("model_type"))) not in families:
        known = ", ".join([*families, *WRAPPERS])
        raise NotBuiltInError(f"{folder / CONFIG}: model_type {model_type:.80} is not built in; anyshard has {known}.")
    return families[model_type], config


def _architecture(folder: AnyPath, family: Family, config: Json, shapes: Mapping[str, Shape] | None) -> Architecture:
    with _naming_config(folder):
        fields = family.read_config(config)
        return Architecture(**fields, **read_heads(family, config, fields, shapes))


@contextlib.contextmanager
def _naming_config(folder: AnyPath) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"{folder / CONFIG}: {error}",)
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise InputError(f"{folder / CONFIG} has a value of the wrong kind ({error}); correct it.") from None


def _full_name(family: Family, name: str) -> str:
    """Return the name as a model with a head has it today."""
    module, _, kind = name.rpartition(".")
    name = f"{module}.{_OLD_NORM_NAMES.get(kind, kind)}" if module else name
    if module == "lm_head":
        return f"{_stored_name(family.heads, 'head')}.{kind}"
    roots = {module.split(".")[0] for module in (*family.trunk, family.layer_prefix)}
    return family.base + name if name.split(".")[0] in roots else name


def _stored_name(modules: Mapping[str, str], source: str) -> str:
    return next(name for name in modules if modules[name] == source)


def _settle_tying(family: Family, config: Json, stored: dict[str, Stored]) -> Json:
    """Drop the second copy of a tied embedding. If it is no copy, return the setting that unties the two."""
    head = _stored_name(family.heads, "head") + ".weight"
    embedding = family.base + _stored_name(family.trunk, "embedding") + ".weight"
    if head not in stored or not config.get("tie_word_embeddings", family.keys.get("tie_word_embeddings", (0, 1))[1]):
        return {}
    first, second = stored.setdefault(embedding, stored[head]), stored[head]
    if first.shape == second.shape != () and torch.equal(first.last_rows(), second.last_rows()):
        del stored[head]
        return {}
    return {"tie_word_embeddings": False}


def _pieces(
    folder: AnyPath, family: Family, views: Mapping[str, View], stored: Mapping[str, Stored]
) -> Iterator[Piece]:
    for name, tensor in stored.items():
        if name not in views and not name.endswith(family.derived):
            raise InputError(f"{tensor.file} has a tensor {name}, which is no part of the model in its {CONFIG}.")
    for name, view in views.items():
        if name not in stored and not view.parts:
            continue
        if name not in stored:
            raise DamagedCheckpointError(f"{folder} lacks the tensor {name}, which its {CONFIG} calls for.")
        tensor = stored[name]
        if tensor.shape != view.shape:
            raise DamagedCheckpointError(
                f"{tensor.file}: {name} has shape {list(tensor.shape)}, but {CONFIG} calls for {list(view.shape)}."
            )
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
            raise InputError(
                f"{tensor.file}: {name} is quantized ({tensor.dtype}), but no quantization_config says how; "
                "use the model's original weights."
            )
        for part in cast(tuple[Rows, ...], view.parts):
            yield Piece(part.name, part.box, tensor.dtype, functools.partial(part.copy_from, tensor.copy_to))
