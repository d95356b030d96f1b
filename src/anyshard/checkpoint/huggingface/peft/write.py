"""Writing LoRA adapters as a folder that PEFT loads."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.checkpoint.destination import new_folder
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.files import CONFIG
from anyshard.checkpoint.huggingface.peft.config import ADAPTER_CONFIG
from anyshard.checkpoint.huggingface.peft.contents import WEIGHT_FILES
from anyshard.checkpoint.huggingface.peft.names import EMBEDDING, HEAD, PREFIX, ExpertMatrices, Matrix, Names, names_of
from anyshard.checkpoint.huggingface.wrapper import text_config
from anyshard.checkpoint.huggingface.write import check_exportable, export_tensor, json_asset, write_assets, write_json
from anyshard.checkpoint.lora import adapters_in, merged
from anyshard.checkpoint.stored import Checkpoint
from anyshard.checkpoint.tensorfile import TensorFileWriter
from anyshard.config.architecture import Architecture
from anyshard.config.lora import Adapter, Lora
from anyshard.errors import InputError
from anyshard.model.tensors import model_tensors
from anyshard.model.token_rows import rows_name
from anyshard.store.paths import AnyPath

_TABLES = (f"{EMBEDDING}.weight", f"{HEAD}.weight")


class _Size(NamedTuple):
    rank: int
    scale: float


def check_peft_exportable(architecture: Architecture | None) -> None:
    if architecture is None or architecture.lora is None:
        raise InputError("PEFT's format holds LoRA adapters, and this model has none; export it whole, as hf.")
    check_exportable(architecture)


def write_peft(source: Checkpoint, destination: AnyPath, dtype: torch.dtype | None = None) -> None:
    """Write the adapters, and every tensor that is not the base's: trained heads, or a table with new tokens."""
    check_peft_exportable(source.architecture)
    export, dtype = _Export(source), dtype or torch.float32
    export.add_adapters()
    export.add_whole_tensors(dtype)
    with new_folder(destination) as folder:
        write_assets(folder, source)
        tensors = {PREFIX + export.names.spelled(name): tensor for name, tensor in export.tensors.items()}
        declared = {name: (tuple(tensor.shape), dtype) for name, tensor in tensors.items()}
        with TensorFileWriter(folder / WEIGHT_FILES[0], declared) as file:
            for name, tensor in tensors.items():
                file.write(name, tensor.to(dtype))
        write_json(folder / ADAPTER_CONFIG, export.config())


class _Export:
    def __init__(self, source: Checkpoint) -> None:
        assert source.transformer.lora is not None
        self._source, self._lora, self.names = source, source.transformer.lora, names_of(source)
        self._adapters = {adapter.module: adapter for adapter in adapters_in(source)}
        self.tensors: dict[str, Tensor] = {}
        self._modules: dict[str, _Size] = {}
        self._parameters: dict[str, _Size] = {}
        self._wrappers = Counter[str]()
        """How many layers of PEFT lie around each module."""
        self._saved: set[str] = set()
        self._bias = "none"

    def add_adapters(self) -> None:
        for module, matrix in self.names.matrices.items():
            if any(part.module in self._adapters for part in matrix.parts):
                down, up, scale = _of_matrix(self._source, self._lora, self._adapters, matrix)
                self._modules[module] = _Size(len(down), scale)
                self._add_pair(module, down, up)
        for parameter, experts in self.names.experts.items():
            if adapter := self._adapters.get(experts.module):
                self._parameters[parameter] = _Size(adapter.rank, self._lora.scale(adapter))
                self._add_pair(parameter.rpartition(".")[0], *_of_experts(self._source, adapter, experts))

    def add_whole_tensors(self, dtype: torch.dtype) -> None:
        source, specs = self._source, model_tensors(self._source.transformer)
        # Writing to a table that the base ties would change the other too, so PEFT must make copies.
        untied = not source.transformer.tied and text_config(json_asset(source, CONFIG)).get(
            "tie_word_embeddings", True
        )
        wanted = []
        for name, view in self.names.tensors.items():
            logical, (module, _, kind) = [part.name for part in view.parts], name.rpartition(".")
            trains = any(specs[each].trainable for each in logical)
            changed = source.base is not None and any(each not in source.base.tensors for each in logical)
            if trains or changed or rows_name(logical[0]) in specs:
                wanted.append(name)
                if (trains and "bias" not in kind) or (untied and logical[0] in _TABLES):
                    self._saved.add(module)
        biases = [name for name in wanted if specs[self.names.tensors[name].parts[0].name].trainable]
        if owners := {name.rpartition(".")[0] for name in biases if not self._is_saved(name)}:
            self._bias = "lora_only" if owners <= set(self._modules) else "all"
        for name in [name for name in self.names.tensors if name in wanted or self._is_saved(name)]:
            view, (module, _, kind) = self.names.tensors[name], name.rpartition(".")
            tensor = export_tensor(merged(source) if view.parts[0].name in _TABLES else source, view, dtype)
            self.tensors[module + ".base_layer" * self._wrappers[module] + f".{kind}"] = tensor
        embedding, head = self.names.outer[EMBEDDING], self.names.outer[HEAD]
        if source.transformer.ties_head and embedding in self._saved:
            self._saved.add(head)
            self.tensors[f"{head}.weight"] = self.tensors[f"{embedding}.weight"]
            for name in (name for name in self.names.tensors if name.startswith(f"{head}.")):
                self.tensors[name] = export_tensor(source, self.names.tensors[name], dtype)

    def config(self) -> Json:
        a, base, lora, names = self._source.transformer, self._source.base, self._lora, self.names
        name, _, revision = (base.hub_name or "").partition("@") if base else ("", "", "")
        modules, parameters = (
            _targets(names, self._modules, names.matrices),
            _targets(names, self._parameters, names.experts),
        )
        sizes = modules | parameters
        # vLLM sizes its buffers by r and reads no pattern, so r is the largest.
        usual = max(modules.values() or parameters.values(), default=_Size(lora.rank, lora.alpha / lora.rank))
        others = {target: size for target, size in sizes.items() if size != usual}
        if parameters and lora.dropout:
            logging.getLogger(__name__).warning(
                "note: PEFT has no dropout for adapters on experts, so the export has lora_dropout 0. No logit changes."
            )
        outermost = [module for module in self._saved if not self._is_saved(module)]
        saved = sorted(names.spelled(f"{module}.weight").removesuffix(".weight") for module in outermost)
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if a.score_head or a.num_labels else "CAUSAL_LM" if a.causal else None,
            "base_model_name_or_path": name or (str(base.path) if base else None),
            "revision": revision or None,
            "r": usual.rank,
            "lora_alpha": _alpha(usual),
            "lora_dropout": 0.0 if parameters else lora.dropout,
            "target_modules": sorted(modules),
            **({"target_parameters": sorted(parameters)} if parameters else {}),
            "rank_pattern": {target: size.rank for target, size in others.items()},
            "alpha_pattern": {target: _alpha(size) for target, size in others.items()},
            "modules_to_save": saved or None,
            **({"ensure_weight_tying": True} if a.ties_head and names.outer[HEAD] in self._saved else {}),
            "fan_in_fan_out": any(names.matrices[module].transposed for module in self._modules),
            "bias": self._bias,
            "inference_mode": True,
            # The vision tower has modules of the same names.
            **({"exclude_modules": f"(?!{re.escape(names.wrapped)}).*"} if names.wrapped else {}),
        }

    def _add_pair(self, module: str, down: Tensor, up: Tensor) -> None:
        """The wrapper of a module's later parameter goes around that of its earlier one."""
        path = module + ".base_layer" * self._wrappers[module]
        self.tensors[f"{path}.lora_A.weight"], self.tensors[f"{path}.lora_B.weight"] = down, up
        self._wrappers[module] += 1

    def _is_saved(self, name: str) -> bool:
        return name.startswith(tuple(f"{module}." for module in self._saved))


def _of_matrix(
    source: Checkpoint, lora: Lora, adapters: Mapping[str, Adapter], matrix: Matrix
) -> tuple[Tensor, Tensor, float]:
    """Return A: [rank, in], B: [out, rank] and the scale. Those of fused projections add up their ranks."""
    parts = [(adapters[part.module], part) for part in matrix.parts if part.module in adapters]
    ranks, scale = {adapter.down: adapter.rank for adapter, _ in parts}, max(lora.scale(each) for each, _ in parts)
    down = torch.cat([source.read(name, dtype=torch.float32) for name in ranks])
    ups = {adapter.up: source.read(adapter.up) for adapter in {adapter for adapter, _ in parts}}
    up = torch.zeros(matrix.outputs, len(down))
    columns = dict(zip(ranks, up.split(list(ranks.values()), dim=1)))
    for adapter, (_, rows, start) in parts:
        own = ups[adapter.up][rows.start : rows.stop].float()
        columns[adapter.down][start : start + len(rows)] = own * (lora.scale(adapter) / scale if scale else 1)
    return down, up, scale


def _of_experts(source: Checkpoint, adapter: Adapter, experts: ExpertMatrices) -> tuple[Tensor, Tensor]:
    """PEFT has one pair for all experts of a parameter: A is [experts x rank, in], and B is [out, rank x experts]."""
    up = source.read(adapter.up)
    up = up.transpose(1, 2) if experts.interleaved else up
    return source.read(adapter.down).flatten(0, 1), up.flatten(1, -2).permute(1, 2, 0).flatten(1)


def _targets(names: Names, sizes: Mapping[str, _Size], among: Mapping[str, object]) -> dict[str, _Size]:
    """Name adapters by what follows the layer's number, where all layers agree, and else in full."""
    by_ending = defaultdict[str, list[str]](list)
    for name in among:
        by_ending[re.sub(r"^.*?\.\d+\.", "", name)].append(name)
    targets = {}
    for ending, own in by_ending.items():
        # PEFT would also take modules that merely end so.
        reached = [name for other in by_ending if f".{other}".endswith(f".{ending}") for name in by_ending[other]]
        if own[0] in sizes and len({sizes.get(name) for name in reached}) == 1:
            targets[ending] = sizes[own[0]]
        else:
            targets |= {names.spelled(name): sizes[name] for name in own if name in sizes}
    return targets


def _alpha(size: _Size) -> float:
    """Rounded, so that 5 / 3 x 3 is written as 5."""
    return float(f"{size.scale * size.rank:.14g}")
