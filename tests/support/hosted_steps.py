"""One step of a class of transformers inside anyshard, and the same step by the class alone."""

import dataclasses

import torch

from anyshard.comm.mesh import Mesh
from anyshard.config.hosted import Hosted
from anyshard.config.parallel import ParallelConfig
from anyshard.kernels.choice import choose_kernels
from anyshard.model.hosted.anatomy import anatomy_of
from anyshard.model.hosted.describe import architecture_of
from anyshard.model.hosted.model import HostedModel
from anyshard.model.hosted.probes.manner import batch_of
from anyshard.state.parameters import Parameters

CPU = torch.device("cpu")


def hosted_model(module, length=32, dtype="float32", **changes):
    hosted = Hosted(module.config.to_dict() | {"architectures": [type(module).__name__]})
    return HostedModel(dataclasses.replace(architecture_of(hosted), **changes), length, dtype)


def examples_of(*lengths, seed=0):
    """They hold the pad token, 0, whose row gets no gradient as an input."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randint(3, 100, (length,), generator=generator).index_fill(0, torch.tensor(2), 0) for length in lengths
    ]


def our_step(module, model, examples, training=False, **flags):
    """Return the summed loss of predicting each token itself, and the gradients by logical name. Stages run in turn."""
    config = ParallelConfig(**flags)
    staged = model.build(
        mesh := Mesh(model.layout(config, 1), CPU), config, choose_kernels(model.demands(), CPU, config)
    )
    parameters = Parameters(staged.units, mesh, staged.weight_dtype, config, True, staged.weight_gradients)
    state, weights = module.state_dict(), anatomy_of(model.hosted).weights
    for held in parameters.resident(optimizer=False):
        held.tensor.copy_(state[weights[held.name].paths[0]].view(held.tensor.shape))
    parameters.begin_step(1)
    batch, hidden = batch_of(examples), None
    for stage in staged.stages.values():
        if hidden is not None:
            room = stage.empty_input(batch)
            assert (room.shape, room.dtype) == (hidden.shape, hidden.dtype)
        hidden = stage.train(training)(hidden, batch)
    loss = hidden.cross_entropy(batch.weights)
    loss.backward()
    parameters.finish_gradients()
    return loss.item(), {p.slots[0].name: p.buffer for p in parameters.params if p.buffer is not None}


def their_step(module, model, examples):
    module.zero_grad()
    loss = sum(
        torch.nn.functional.cross_entropy(module(input_ids=ids[None], use_cache=False).logits[0], ids, reduction="sum")
        for ids in examples
    )
    loss.backward()
    names = anatomy_of(model.hosted).logical_names
    return loss.item(), {names[path]: p.grad for path, p in module.named_parameters() if p.grad is not None}


def assert_same_step(found, expected, tolerance=1e-4):
    assert abs(found[0] - expected[0]) <= tolerance * expected[0], (found[0], expected[0])
    assert found[1].keys() >= expected[1].keys(), expected[1].keys() - found[1].keys()
    largest = max(gradient.norm() for gradient in expected[1].values())
    for name, gradient in found[1].items():
        wanted = expected[1].get(name, torch.zeros_like(gradient))
        assert (gradient - wanted).norm() <= tolerance * (wanted.norm() + 0.01 * largest), name
