"""The keys of config.json that the families with experts share."""

from collections.abc import Callable

from anyshard.checkpoint.huggingface.family import Json, unsupported, values_of
from anyshard.config.architecture import MAX_LAYERS, Architecture, pattern_of
from anyshard.config.layers import Balancing, Experts
from anyshard.config.records import fits


def layers_of(config: Json) -> range:
    (count,) = values_of(config, "num_hidden_layers")
    if count > MAX_LAYERS:
        raise unsupported("num_hidden_layers", count)
    return range(count)


def switch(config: Json, key: str) -> bool:
    """Return a key that is true, false or null. The text "false" would otherwise count as true."""
    if config.get(key) not in (True, False, None):
        raise unsupported(key, config[key], "Make it true or false.")
    return bool(config.get(key))


def count_of(config: Json, key: str) -> int:
    """Return a whole number, which is 0 for null."""
    if config.get(key) is not None and not fits(int, config[key]):
        raise unsupported(key, config[key], "Make it a whole number from 0.")
    return config.get(key) or 0


def amount(config: Json, key: str) -> float:
    if not fits(float, config.get(key)):
        raise unsupported(key, config.get(key), "Make it a number from 0.")
    return float(config[key])


def read_experts(
    config: Json,
    count: str,
    width: str,
    is_sparse: Callable[[int], bool] = lambda layer: True,
    mixer: str = "attention",
    balanced: bool = True,
    **settings: object,
) -> Json:
    """Return the fields of a model whose layers have experts where `is_sparse`.

    `count` and `width` are the family's keys for those two, and `settings` are further fields of `Experts`.
    `balanced` says whether the family's class in transformers has a balancing loss.
    """
    kinds = ["experts" if is_sparse(layer) else "mlp" for layer in layers_of(config)]
    fields: Json = {"block_pattern": pattern_of([mixer] * len(kinds), kinds)}
    if "experts" in kinds:
        sizes = dict(zip(("count", "top_k", "width"), values_of(config, count, "num_experts_per_tok", width)))
        given: Json = sizes | settings
        fields["experts"] = Experts(**given)
        if balanced and switch(config, "output_router_logits"):
            fields["balancing"] = Balancing(pooled_aux_loss=amount(config, "router_aux_loss_coef"))
    return fields


def experts_of(architecture: Architecture) -> Experts:
    assert architecture.experts, "only a model with experts is offered to a family that has them"
    return architecture.experts


def write_experts(architecture: Architecture, count: str, width: str, balanced: bool = True) -> Json:
    experts, coefficient = experts_of(architecture), architecture.balancing.pooled_aux_loss if balanced else 0
    return {
        count: experts.count,
        width: experts.width,
        "num_experts_per_tok": experts.top_k,
        "output_router_logits": coefficient > 0,
        **({"router_aux_loss_coef": coefficient} if coefficient else {}),
    }


def dense_layers(architecture: Architecture) -> list[int]:
    return sorted(set(range(architecture.num_layers)) - set(architecture.expert_layers))
