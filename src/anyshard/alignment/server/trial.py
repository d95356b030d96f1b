"""Whether a server, given the policy's weights, computes what the policy does. Its flags alone cannot tell."""

import statistics
from typing import cast

from anyshard.alignment.batches import Dealer
from anyshard.alignment.objectives import read_everywhere
from anyshard.alignment.plan import PromptData
from anyshard.alignment.server.samplers import Server
from anyshard.config.alignment import RlConfig
from anyshard.errors import InputError
from anyshard.inference.requests import Completion, Request, Sampling
from anyshard.inference.trees import Episode
from anyshard.training.recipe import Run

_REQUESTS, _TOKENS = 4, 32
_MOST_MEAN_GAP = 0.3
"""Of a token's log-probability. It is there to catch another model, and leaves room for 16 and 8 bits."""


def check_computes_the_policy(run: Run, config: RlConfig, server: Server) -> None:
    """All ranks call this together. It is also the first use of the weights' way, before any step depends on that."""
    streams = cast(PromptData, run.plan.data).streams
    stream, mesh = next(iter(streams.values())), run.engine.mesh
    prompts = [stream.prompt(number) for number in range(_REQUESTS)]
    server.sync(0)
    # At temperature 1 and without top-k and top-p, both of vLLM's kinds of log-probabilities are the plain ones.
    session = server.session(Sampling(), run.world.host)
    for seed, prompt in enumerate(prompts):
        session.submit(Request(prompt.ids, seed, min(_TOKENS, stream.new_tokens(prompt))))
    drawn: dict[int, Completion] = {}
    while session.pending:
        drawn |= session.advance()
    session.close()

    episodes = [Episode(prompt.ids, drawn[ticket].tokens) for ticket, prompt in enumerate(prompts)]
    batches = Dealer(stream.seq_length, most_episodes=1, branches=False).batches(episodes, range(_REQUESTS), mesh)
    ours = read_everywhere(run.engine.forward, mesh, batches, lambda output, batch: output.log_probs(1.0))
    theirs = [value for ticket in sorted(drawn) for value in drawn[ticket].log_probs]
    gap = statistics.fmean(abs(own - other) for own, other in zip(ours.tolist(), theirs, strict=True))

    def judge() -> None:
        if not gap <= _MOST_MEAN_GAP:
            raise InputError(
                f"--rollout-server {config.placement.rollout_server} serves another model: with the policy's weights, "
                f"its log-probabilities are {gap:.2f} from the trainer's on average. Serve the policy's own model."
            )

    run.world.host.together(judge)
