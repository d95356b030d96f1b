"""The logical tensors of a class of `transformers`, all but those of the vocabulary and the score head."""

from anyshard.config.architecture import Architecture
from anyshard.layout.specs import INPUT, OUTPUT, Dim, Init, TensorSpec
from anyshard.model.hosted.anatomy import EMBEDDING, HEAD, HEAD_BIAS, anatomy_of

_INITS: dict[str, Init] = {"gain": "ones", "bias": "zeros", "buffer": "zeros", "matrix": "projection"}


def class_tensors(a: Architecture) -> list[TensorSpec]:
    assert a.hosted is not None
    anatomy, specs = anatomy_of(a.hosted), []
    for name, weight in anatomy.weights.items():
        if name not in (EMBEDDING, HEAD, HEAD_BIAS):
            layers = {anatomy.layer_of(path) for path in weight.paths}
            places = sorted(layer for layer in layers if layer is not None) or [INPUT, OUTPUT]
            dims, init = tuple(map(Dim, weight.shape)), _INITS.get(weight.role, "normal")
            specs.append(TensorSpec(name, dims, weight.role, init, weight.trainable, used_in=tuple(places)))
    return specs
