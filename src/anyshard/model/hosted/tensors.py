"""The logical tensors of a class of `transformers`, all but those of the vocabulary and the score head."""

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.layout.specs import INPUT, Dim, Init, TensorSpec
from anyshard.model.hosted.anatomy import EMBEDDING, HEAD, HEAD_BIAS, anatomy_of
from anyshard.model.hosted.probes.trace import trace_of

_INITS: dict[str, Init] = {"gain": "ones", "bias": "zeros", "buffer": "zeros", "matrix": "projection"}


def class_tensors(a: Architecture) -> list[TensorSpec]:
    """What text never passes through, such as a vision tower, is frozen: weight decay would wear it away."""
    assert a.hosted is not None
    specs, used = [], trace_of(a.hosted).sections
    for name, weight in anatomy_of(a.hosted).weights.items():
        if name not in (EMBEDDING, HEAD, HEAD_BIAS):
            dims, init = tuple(map(Dim, weight.shape)), _INITS.get(weight.role, "normal")
            trainable = weight.trainable and name in used
            specs.append(TensorSpec(name, dims, weight.role, init, trainable, used_in=places_of(a.hosted, name)))
    return specs


def places_of(hosted: Hosted, name: str) -> tuple[int, ...]:
    """Return a tensor's `used_in`. A lookup or a product adds its gradient at once, so each of those counts."""
    trace = trace_of(hosted)
    places = tuple(map(trace.place_of, trace.sections.get(name, ()))) or (INPUT,)
    direct = name == EMBEDDING or name.removesuffix(".weight") in anatomy_of(hosted).linears
    return places * 2 if direct and name in trace.repeated and len(places) == 1 else places
