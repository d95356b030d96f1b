"""Where the rollouts of `anyshard rl` are drawn. Only a server, with its own random numbers, changes a result."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from anyshard.config.fields import Section, dashed, flag
from anyshard.errors import InputError


@dataclass(frozen=True)
class PlacementConfig(Section):
    """Where rollouts are drawn"""

    rollout_ranks: int = flag(0, "Give the job's last N ranks to the generator and the rewards; 0 shares all.", low=0)
    generator_copies: int | None = flag(
        None, "The most sets of weights that draw at once. Default: --rollout-lag + 1, as memory allows.", low=1
    )
    rollout_grace_seconds: float = flag(
        20.0, "How long a stop signal waits for the rollouts of --rollout-lag, so that they are saved.", low=0
    )
    rollout_server: str | None = flag(None, "Draw from the vLLM server at this URL, such as http://host:8000.")
    rollout_server_folder: str | None = flag(
        None, "Send it the weights through this folder, which it sees too. Default: by NCCL.", form="local"
    )
    rollout_server_timeout: float = flag(600.0, "The seconds that it may take for one request.", low=0.001, high=1e6)

    def check(self) -> None:
        if self.rollout_server is not None:
            object.__setattr__(self, "rollout_server", _address(self.rollout_server))
            return
        for name in ("rollout_server_folder", "rollout_server_timeout"):
            if getattr(self, name) != getattr(PlacementConfig, name):
                raise InputError(f"{dashed(name)} has no meaning without --rollout-server; give that, or drop it.")

    def check_without_lag(self) -> None:
        for name in ("generator_copies", "rollout_grace_seconds"):
            if getattr(self, name) != getattr(PlacementConfig, name):
                raise InputError(f"{dashed(name)} has no meaning without --rollout-lag; give that, or drop it.")


def _address(url: str) -> str:
    """Return the server's root. OpenAI's clients are given it with /v1, so that is accepted."""
    if "@" in url:
        raise InputError("--rollout-server has a password in it, which checkpoints would keep; set VLLM_API_KEY.")
    try:
        parts = urlsplit(url)
        plain = url.isascii() and url.isprintable() and not set(url) & set(" ?#")
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    except ValueError:
        pass
    raise InputError(f"--rollout-server is {url!r:.200}; give a URL such as http://host:8000.")
