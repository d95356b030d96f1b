"""Refusing a server that could not serve a planned run, before the models load and before anything there changes."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from anyshard.alignment.plan import PromptData
from anyshard.alignment.server import nccl
from anyshard.alignment.server.client import NEEDED, Client, ServerFailure
from anyshard.alignment.server.served import differences, served_config
from anyshard.checkpoint.huggingface.write import exported
from anyshard.config.alignment import RlConfig
from anyshard.errors import InputError
from anyshard.run.execution import Hardware
from anyshard.run.plan import RunPlan
from anyshard.training.watchdog import Watchdog

_READ_SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


def check_server(plan: RunPlan, hardware: Hardware) -> None:
    """On the first rank. It does nothing without --rollout-server."""
    config = cast(RlConfig, plan.config)
    if not config.placement.rollout_server:
        return
    if folder := config.placement.rollout_server_folder:
        _check_writable(Path(folder))
    else:
        nccl.load_library(hardware.device_type == "cpu")
    try:
        own = exported(plan.source, plan.dtype)[1]
    except InputError as error:
        raise InputError(f"--rollout-server needs a model that can be exported for transformers: {error}") from None
    client = Client(config.placement, Watchdog(60 * config.parallel.distributed_timeout_minutes, lambda: math.inf))
    try:
        models, about = client.call("GET", "/v1/models"), client.call("GET", "/server_info?config_format=json")
        try:
            settings = about["vllm_config"]
            _check_model(models["data"][0]["root"], settings["model_config"], own)
            _check_context(config, plan, settings["model_config"]["max_model_len"])
            _check_log_probs(config, settings["model_config"]["logprobs_mode"])
            _check_stops(config, plan, about["vllm_env"])
            _check_transfer(config, settings)
        except (LookupError, TypeError, AttributeError) as error:
            raise ServerFailure(
                f"does not describe itself as expected ({error!r:.100}); it must be {NEEDED}."
            ) from None
    except ServerFailure as failure:
        raise InputError(str(client.error(failure))) from None


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"--rollout-server-folder {folder} cannot be written ({error.strerror}).") from None


def _check_model(name: str, settings: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    if (served := served_config(name, settings)) is None:
        return
    if found := differences(served, own):
        raise ServerFailure(
            f"serves another model, {name}: {'; '.join(found[:3])}. Serve the policy's model or, if the run changes "
            "its shape, an export of that."
        )
    if served.get("quantization_config"):
        raise ServerFailure(f"serves {name}, whose files are quantised, and so takes no plain weights; serve its base.")


def _check_context(config: RlConfig, plan: RunPlan, length: int) -> None:
    streams = cast(PromptData, plan.data).streams.values()
    if config.environments.environment:
        longest = max(stream.seq_length for stream in streams)
    else:
        longest = max(len(prompt.ids) + stream.new_tokens(prompt) for stream in streams for prompt in stream.prompts)
    if length < longest:
        raise ServerFailure(
            f"has room for {length} tokens, and a rollout may reach {longest}; raise its --max-model-len, "
            "or lower --seq-length."
        )


def _check_log_probs(config: RlConfig, mode: str) -> None:
    """The trainer's have the temperature in them, but not top-k and top-p. vLLM's have either none of these or all."""
    fitting = {"raw_logprobs": config.rollout.temperature == 1, "processed_logprobs": not config.rollout.truncates}
    if not fitting.get(mode):
        wanted = next(name for name, fits in fitting.items() if fits)
        raise ServerFailure(
            f"reports {mode}, which under this --temperature, --top-k and --top-p are not the trainer's "
            f"log-probabilities; start it with --logprobs-mode {wanted}."
        )


def _check_stops(config: RlConfig, plan: RunPlan, variables: Mapping[str, Any]) -> None:
    assert plan.tokenizer is not None
    counts = {"STRINGS": len(config.rollout.stop_strings), "TOKEN_IDS": len(plan.tokenizer.stop_ids)}
    for kind, count in counts.items():
        if count > variables.get(name := f"VLLM_MAX_STOP_{kind}", count):
            raise ServerFailure(f"takes too few stops in a request; start it with {name}={count}.")


def _check_transfer(config: RlConfig, settings: Mapping[str, Any]) -> None:
    if config.placement.rollout_server_folder:
        if (kind := settings["load_config"]["load_format"]) not in _READ_SAFETENSORS:
            raise ServerFailure(f"would not read --rollout-server-folder under its --load-format {kind}; drop that.")
    elif (settings["weight_transfer_config"] or {}).get("backend") != "nccl":
        raise ServerFailure(
            """takes no weights by NCCL; start it with --weight-transfer-config '{"backend": "nccl"}', """
            "or give --rollout-server-folder."
        )
