"""Collections without a model: a sampler whose replies follow from their seeds alone."""

import json
import math
import random
import time
from types import SimpleNamespace

from anyshard.alignment.algorithm import load_algorithm
from anyshard.alignment.collecting import Collector
from anyshard.alignment.plan import PromptData, PromptStream
from anyshard.comm.group import Group
from anyshard.config.alignment import RlConfig
from anyshard.data.prompts import read_prompts
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.inference.requests import Completion
from anyshard.training.watchdog import Watchdog
from tests.support.tokenizers import write_tokenizer


class ScriptedSampler:
    """A reply is one to four letters and a stop token. Requests finish in a random order."""

    ranks = Group()

    def __init__(self, tokenizer, shuffle=0):
        self.tokenizer, self.requests, self.is_open = tokenizer, [], False
        self._order, self._pending = random.Random(shuffle), []

    def session(self, sampling):
        self.is_open, self.sampling = True, sampling
        return self

    def submit(self, request):
        assert self.is_open and request.max_new_tokens > 0
        self._pending.append(len(self.requests))
        self.requests.append(request)
        return self._pending[-1]

    def advance(self):
        self._order.shuffle(self._pending)
        half = len(self._pending) // 2
        self._pending, finished = self._pending[:half], self._pending[half:]
        return {ticket: self._reply(self.requests[ticket]) for ticket in finished}

    def close(self):
        self.is_open = False

    def _reply(self, request):
        chance = random.Random(request.seed)
        # Letter by letter, which is not how the tokenizer would encode "the".
        tokens = [self.tokenizer.vocabulary.id_of(chance.choice("the")) for _ in range(chance.randint(1, 4))]
        tokens = [*tokens, self.tokenizer.vocabulary.id_of("<|im_end|>")][: request.max_new_tokens]
        stopped = tokens[-1] in self.sampling.stop_ids
        return Completion(tokens, [-chance.random() for _ in tokens], "stop" if stopped else "length")


class Bench:
    """A collector over some records. `source` is the user's file, which flags call FILE."""

    def __init__(self, folder, resources, source, records, *, context=400, limit=600, signalled_at=math.inf, **flags):
        folder.mkdir()
        (file := folder / "user.py").write_text(source)
        (folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        flags = json.loads(json.dumps(flags).replace("FILE", str(file)))
        flags |= {"tokenizer_model": write_tokenizer(folder), "data_path": folder / "prompts.jsonl"}
        config = RlConfig.from_dict({"samples_per_prompt": 2, "max_new_tokens": 4} | flags)
        config.check()
        self.tokenizer = load_tokenizer(config.tokenizer, {})
        self.tokenizer.add_stops(self.tokenizer.turn_end_ids)
        prompts = read_prompts(config.data, self.tokenizer)
        self.prompts = PromptStream("train", prompts, context, config.rollout.max_new_tokens, None)
        data, progress = PromptData("rl", streams={"train": self.prompts}), SimpleNamespace(seed=1)
        plan = SimpleNamespace(tokenizer=self.tokenizer, data=data, progress=progress, last_iteration=9)
        world, watchdog = SimpleNamespace(host=Group()), Watchdog(limit, lambda: signalled_at)
        self.collector = Collector(plan, config, load_algorithm(config), world, resources, watchdog)

    def start(self, numbers=None, shuffle=0):
        self.sampler = ScriptedSampler(self.tokenizer, shuffle)
        return self.collector.start(self.sampler, self.prompts, numbers or range(len(self.prompts)), 3)

    def finish(self, collection):
        deadline = time.monotonic() + 60
        while not collection.done:
            assert time.monotonic() < deadline
            if not collection.advance():
                self.collector.wait(0.01)
        assert not (collection.draws_more or self.sampler.is_open)
        return collection.result()

    def collect(self, numbers=None, shuffle=0):
        return self.finish(self.start(numbers, shuffle))
