import dataclasses
import random
import zlib

import pytest
import torch

import anyshard
from anyshard import Generator, InputError, Request, Sampling, WeightSync
from anyshard.checkpoint.stored import Checkpoint, by_name, piece_in_memory
from anyshard.comm.transfer import Transfer
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture, Lora
from anyshard.config.parallel import ParallelConfig
from anyshard.data.microbatch import collate
from anyshard.data.sample import Row, Sample
from anyshard.engine.engine import Engine
from anyshard.errors import TrainingError
from anyshard.inference import generator as generator_module
from anyshard.inference.sync import check_compatible
from anyshard.kernels.reference import REFERENCE
from anyshard.layout.boxes import Box
from anyshard.layout.grid import Layout
from anyshard.layout.specs import tied_ranks
from anyshard.model.tensors import model_tensors
from anyshard.model.transformer import Transformer
from tests.support.generation import REQUESTS
from tests.support.runs import AWKWARD

MODEL = Architecture(5, 24, 37, 6, 2, 4, 131, 64, norm="rmsnorm", activation="silu", gated=True, positions="rope")
WITH_LORA = dataclasses.replace(MODEL, lora=Lora(3, 6.0))
CONFIG = ParallelConfig(threads=1)
GRIDS = [(tp, pp, dp) for tp in (1, 2, 3, 4) for pp in (1, 2, 3) for dp in (1, 2, 3) if tp * pp * dp <= 4]


def checkpoint(architecture, seed):
    """Frozen tensors are the same under every seed."""
    pieces = []
    for name, spec in model_tensors(architecture).items():
        noise = torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed * spec.trainable)
        values = torch.randn(spec.shape, generator=noise) * 0.2 + (spec.init == "gain")
        pieces.append(piece_in_memory(name, Box.whole(spec.shape), values))
    return Checkpoint("test", None, architecture, by_name(pieces))


def random_mesh(chance, world, architecture):
    tp, pp, dp = chance.choice(GRIDS)
    stages = pp * (chance.choice([1, 2]) if pp == 2 else 1)
    cuts = [0, *sorted(chance.sample(range(6), stages - 1)), 5]
    layout = Layout(tp, pp, dp, tuple(cuts[stage + 1] - cuts[stage] for stage in range(stages)))
    return world.mesh(
        layout,
        tied_ranks(model_tensors(architecture).values(), layout),
        sorted(chance.sample(range(4), layout.world_size)),
    )


def engine_on(mesh, architecture):
    return Engine(Transformer(architecture, 17), mesh, CONFIG, None, REFERENCE)


def sync_random_pairs(seeds):
    world, sent = World(CONFIG), []
    for seed in seeds:
        chance = random.Random(seed)
        target = dataclasses.replace(chance.choice([MODEL, WITH_LORA]), tied=chance.random() < 0.7)
        source = dataclasses.replace(target, score_head=chance.choice([None, "mlp"]), hidden_dropout=0.1)
        meshes, dtype = (
            [random_mesh(chance, world, target) for _ in "st"],
            chance.choice([torch.float32, torch.bfloat16]),
        )
        engine = engine_on(meshes[0], source) if meshes[0].member else None
        generator = Generator(target, meshes[1], dtype, CONFIG) if meshes[1].member else None
        sync, crossed = WeightSync(engine, generator, world, chance.choice([3000, None])), []
        for values in (checkpoint(source, version) for version in (1, 2, 1)):
            if engine:
                engine.load(values)
            sync.run()
            crossed.append(sync.sent_bytes)
            for name, box, tensor in generator.weights() if generator else ():
                assert torch.equal(tensor, values.read(name, box, dtype)), (seed, name)
        sent.append((bool(target.lora), crossed, meshes[0].ranks, meshes[1].ranks))
        for mesh in meshes:
            mesh.close()
    return sent


def test_the_generator_gets_weights_a_then_b_then_a_bit_for_bit_between_random_layouts():
    by_rank = anyshard.spawn(sync_random_pairs, 4, range(12))
    for cases in zip(*by_rank):
        first, second, third = (sum(case[1][run] for case in cases) for run in range(3))
        assert second == third and (second < first / 2 if cases[0][0] and first else second == first)
    assert {set(source).isdisjoint(target) for _, _, source, target in by_rank[0]} == {True, False}


def trainer_log_probs(engine, request, completion, temperature):
    tokens = torch.tensor([*request.tokens, *completion.tokens]).numpy()
    places = torch.arange(len(tokens) - 1).numpy()
    row = Row(tokens[:-1], tokens[1:], places >= len(request.tokens) - 1, places * 0 + 1, places, places * 0)
    found = []
    engine.forward(
        [collate([Sample((row,))], [0])],
        lambda output, batch: found.extend(output.log_probs(temperature).tolist()),
    )
    return found


def pair_in_one_process(architecture):
    world = World(CONFIG)
    mesh = world.mesh(Layout(layer_split=(5,)))
    engine, generator = engine_on(mesh, architecture), Generator(architecture, mesh, torch.float32, CONFIG)
    return engine, generator, WeightSync(engine, generator, world)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("architecture", [MODEL, WITH_LORA])
def test_rollouts_have_the_trainers_log_probs_after_every_sync(architecture, packs, monkeypatch):
    monkeypatch.setattr(generator_module, "_PASSES_WORTH_PACKING", 1 if packs else 1000)
    engine, generator, sync = pair_in_one_process(architecture)
    for seed, cut in enumerate([{}, {"top_k": 5}, {"top_p": 0.8}]):
        engine.load(checkpoint(architecture, seed))
        sync.run()
        for request, completion in zip(
            REQUESTS[:3], generator.generate(REQUESTS[:3], Sampling(temperature=0.7, **cut))
        ):
            assert completion.log_probs == pytest.approx(trainer_log_probs(engine, request, completion, 0.7), abs=1e-4)


def test_a_generator_refuses_to_sample_until_a_sync_has_finished(monkeypatch):
    engine, generator, sync = pair_in_one_process(MODEL)
    engine.load(checkpoint(MODEL, 0))

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(TrainingError, match="finish a load or a weight sync"):
        generator.generate(REQUESTS, Sampling())
    sync.run()
    before = generator.generate(REQUESTS, Sampling())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Transfer, "run", interrupt)
        sync.run()
    with pytest.raises(TrainingError, match="finish a load or a weight sync"):
        generator.generate(REQUESTS, Sampling())
    sync.run()
    assert generator.generate(REQUESTS, Sampling()) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 4}, "num_layers is 5 against 4"),
        ({"rope_base": 500.0}, "rope_base is 10000.0 against 500.0"),
        ({"tied": False}, "tied is True against False"),
        ({"lora": Lora(3, 6.0)}, "lora is None against"),
        ({"score_head": "linear"}, r"score.weight is absent against \[1, 24\]"),
    ],
)
def test_different_models_are_told_apart(changes, message):
    with pytest.raises(InputError, match=message):
        check_compatible(MODEL, dataclasses.replace(MODEL, **changes))


def follow_a_trainer():
    flags = AWKWARD | {"use_distributed_optimizer": True, "train_iters": 2}
    with anyshard.Trainer(flags) as trainer, Generator.like(trainer.live_model, tp=2) as generator:
        model, streamed = trainer.live_model, {}
        apart = Generator.like(model, ranks=[1], bf16=True)
        assert (apart is None) == (model.mesh.rank == 0)
        syncs = [WeightSync(model, generator), WeightSync(model, apart)]
        for layout in ({}, {"pp": 2}):
            if layout:
                trainer.relayout(**layout)
            trainer.step()
            for sync in syncs:
                sync.run()
            ours, theirs = {}, {}
            anyshard.stream_weights(model, theirs.update)
            anyshard.stream_weights(generator, ours.update)
            assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
            assert not any(torch.equal(streamed[name], theirs[name]) for name in streamed)
            streamed = theirs
        assert len(generator.generate([Request([1, 2])], Sampling(3))[0].tokens) == 3
        with pytest.raises(InputError, match="different requests"):
            generator.generate([Request([1, model.mesh.rank])], Sampling(3))
        with pytest.raises(InputError, match="needs one target"):
            WeightSync(model, generator if model.mesh.rank else None)
        other = apart and Generator(MODEL, apart.mesh, torch.float32, CONFIG)
        with pytest.raises(InputError, match=r"different models.*qkv_bias"):
            WeightSync(model, other)
        return len(streamed)


def test_a_sync_follows_a_live_trainer_through_a_change_of_layout():
    assert anyshard.spawn(follow_a_trainer, 2) == [47, 0]
