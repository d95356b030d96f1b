"""A stand-in for vLLM 0.36 on loopback: its routes and their rules, computed by transformers.

It shares no code with anyshard. It is stricter than vLLM: a field that it does not know is an error, and its default
sampling settings are not neutral, as those of a model's generation_config.json may not be.
"""

import base64
import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
import transformers
from safetensors.torch import load_file

DEFAULTS = {
    "max_tokens": 16,
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.3,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "watermarking": True,
    "ignore_eos": False,
    "seed": 0,
    "stop": [],
    "stop_token_ids": [],
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "return_weight_versions": False,
    "prompt": [],
    "logprobs": -1,
}
NOT_EMULATED = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "watermarking": 0}
PUBLIC = ("/v1/models", "/v1/completions")
READ_ONLY = ("/v1/models", "/server_info", "/get_world_size")


class Refusal(Exception):
    """Its arguments are a status and a message."""


def require(condition, message, status=400):
    if not condition:
        raise Refusal(status, message)


class StandIn:
    """`before(path)` runs ahead of each request and `after(path, answer)` behind it, so that it can misbehave."""

    def __init__(self, folder, *, nccl=None, name=None, changes=None, **settings):
        """nccl: the workers' end of a `FakeNccl`. name: what it calls its model. changes: to the model's config."""
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, **changes or {}).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.name, self.nccl = name or str(folder), nccl
        self.settings = {"logprobs_mode": "raw_logprobs", "load_format": "auto", "dev_mode": True, "key": None}
        self.settings |= {"max_model_len": self.model.config.max_position_embeddings} | settings
        self.before, self.after = lambda path: None, lambda path, answer: answer
        self.paths, self.version, self.paused, self.stale_cache = [], "default", False, False
        self.incoming, self.joined = None, False
        self.stopped, self._engine = threading.Event(), threading.Lock()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner, self.url = self, f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.stop()

    def stop(self):
        self.stopped.set()
        self._http.shutdown()
        self._http.server_close()

    def answer(self, method, path, query, body, key):
        route = getattr(self, path.replace("/", "_"), None)
        require(route and (path in PUBLIC or self.settings["dev_mode"]), "Not Found", 404)
        require(method == ("GET" if path in READ_ONLY else "POST"), "Method Not Allowed", 405)
        require(path not in PUBLIC or self.settings["key"] in (None, key), "Unauthorized", 401)
        self.paths.append(path)
        self.before(path)
        with self._engine, torch.no_grad():
            answer = route(**query, **body)
        return self.after(path, answer)

    def _v1_models(self):
        return {"object": "list", "data": [{"id": self.name, "root": self.name, "parent": None}]}

    def _server_info(self, config_format="text"):
        require(config_format == "json", "the text is not emulated")
        model = {name: self.settings[name] for name in ("logprobs_mode", "max_model_len")}
        config = {
            "model_config": model | {"model": self.name, "hf_overrides": {}, "hf_config_path": None, "revision": None},
            "load_config": {"load_format": self.settings["load_format"]},
            "weight_transfer_config": self.nccl and {"backend": "nccl"},
        }
        return {"vllm_config": config, "vllm_env": {"VLLM_MAX_STOP_STRINGS": 4, "VLLM_MAX_STOP_TOKEN_IDS": 128}}

    def _v1_completions(self, **given):
        require(not self.paused, "the engine is paused", 503)
        require(not self.stale_cache, "the prefix cache is of older weights", 500)
        for name, value in given.items():
            require(name in DEFAULTS and type(value) in (type(DEFAULTS[name]), int), f"bad field {name}")
        asked = DEFAULTS | given
        require(all(asked[name] == neutral for name, neutral in NOT_EMULATED.items()), "the draw would be skewed")
        require(0 <= asked["seed"] < 2**63 and len(asked["stop"]) <= 4 and asked["max_tokens"] > 0, "out of range")
        require(len(asked["prompt"]) + asked["max_tokens"] <= self.settings["max_model_len"], "too long")
        tokens, log_probs, reason = self._draw(asked)
        choice = {"index": 0, "text": self.tokenizer.decode(tokens), "finish_reason": reason}
        choice["logprobs"] = {"token_logprobs": log_probs} if asked["logprobs"] >= 0 else None
        choice["token_ids"] = tokens if asked["return_token_ids"] else None
        choice["prompt_token_ids"] = asked["prompt"] if asked["return_token_ids"] else None
        span = {"version": self.version, "start": 0, "end": len(tokens)}
        choice["weight_versions"] = [span] if asked["return_weight_versions"] else None
        return {"object": "text_completion", "choices": [choice]}

    def _draw(self, asked):
        random, tokens, log_probs = torch.Generator().manual_seed(asked["seed"]), [], []
        ends = asked["stop_token_ids"] + ([] if asked["ignore_eos"] else self.model.generation_config.eos_token_id)
        while len(tokens) < asked["max_tokens"]:
            ids = torch.tensor([asked["prompt"] + tokens])
            raw = self.model(ids, use_cache=False).logits[:, -1].float()
            logits = raw / (asked["temperature"] or 1)
            if asked["top_k"]:
                logits = transformers.TopKLogitsWarper(asked["top_k"])(ids, logits)
            if asked["top_p"] < 1:
                logits = transformers.TopPLogitsWarper(asked["top_p"])(ids, logits)
            drawn = logits.softmax(-1).multinomial(1, generator=random) if asked["temperature"] else logits.argmax()
            tokens.append(int(drawn))
            reported = raw if self.settings["logprobs_mode"] == "raw_logprobs" else logits
            log_probs.append(float(reported.log_softmax(-1)[0, tokens[-1]]))
            text = self.tokenizer.decode(tokens, skip_special_tokens=asked["skip_special_tokens"])
            if tokens[-1] in ends or any(stop in text for stop in asked["stop"]):
                return tokens, log_probs, "stop"
        return tokens, log_probs, "length"

    def _pause(self, mode="abort"):
        require(mode in ("abort", "wait", "keep"), "bad mode")
        self.paused = True
        return {"status": "paused"}

    def _resume(self):
        self.paused = False
        return {"status": "resumed"}

    def _reset_prefix_cache(self):
        self.stale_cache = False
        return {"success": True}

    def _update_weight_version(self, new_version):
        self.version = new_version
        return {"success": True, "new_version": new_version}

    def _collective_rpc(self, method, kwargs):
        require(method == "reload_weights" and set(kwargs) == {"weights_path"}, "no such method", 500)
        files = list(Path(kwargs["weights_path"]).glob("*.safetensors"))
        require(files and Path(kwargs["weights_path"]).is_absolute(), "Cannot find any model weights", 500)
        self._load({name: tensor for file in files for name, tensor in load_file(file).items()})
        return {"results": [None]}

    def _load(self, tensors):
        """Through `from_pretrained`, which knows how a file's names become the module's."""
        require(self.paused, "weights were changed under running requests", 500)
        model, report = type(self.model).from_pretrained(
            None, config=self.model.config, state_dict=tensors, output_loading_info=True, ignore_mismatched_sizes=True
        )
        wrong = {kind: names for kind, names in report.items() if names}
        require(not wrong, f"Call to collective_rpc method failed: {wrong}", 500)
        model.generation_config = self.model.generation_config
        self.model, self.stale_cache = model.eval(), True

    def _get_world_size(self):
        return {"world_size": 2}

    def _init_weight_transfer_engine(self, init_info):
        require(self.nccl, "Weight transfer not configured", 500)
        unique_id = base64.b64decode(init_info.pop("nccl_unique_id_b64"), validate=True)
        require(init_info == {"rank_offset": 1, "world_size": 3, "packed": False}, "not emulated", 500)
        self.nccl.join(unique_id, init_info["world_size"])
        self.joined = True
        return {"message": "Weight transfer initialized"}

    def _shutdown_weight_transfer_engine(self):
        require(self.incoming is None, "an update is active", 500)
        self.joined = False
        return {"message": "Weight transfer shut down"}

    def _start_weight_update(self):
        require(self.incoming is None, "an update is already active", 500)
        self.incoming = {}
        return {"message": "Weight update started"}

    def _update_weights(self, update_info):
        require(self.joined and self.incoming is not None, "no update is active", 500)
        require(set(update_info) == {"names", "dtype_names", "shapes"}, "not emulated", 500)
        for name, dtype, shape in zip(*map(update_info.get, ("names", "dtype_names", "shapes")), strict=True):
            self.incoming[name] = self.nccl.receive(shape, getattr(torch, dtype))
        return {"message": "Weights updated"}

    def _finish_weight_update(self, weight_version=None):
        tensors, self.incoming = self.incoming, None
        require(tensors, "no update is active, or it is incomplete", 500)
        self._load(tensors)
        self.version = weight_version or self.version
        return {"message": "Weight update finished"}


class _Http(ThreadingHTTPServer):
    request_queue_size, block_on_close = 128, False


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        owner, target = self.server.owner, urlsplit(self.path)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            require(not content or self.headers["Content-Type"] == "application/json", "Unsupported Media Type")
            query, body = dict(parse_qsl(target.query)), json.loads(content or b"{}")
            status, answer = 200, owner.answer(self.command, target.path, query, body, key)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"error": {"message": refusal.args[1], "code": refusal.args[0]}}
        except Exception as error:
            status, answer = 500, {"error": {"message": repr(error), "code": 500}}
        with contextlib.suppress(OSError):
            if owner.stopped.is_set():
                self.connection.shutdown(socket.SHUT_RDWR)
            content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
