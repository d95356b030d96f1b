"""A transformer block. Activations are [tokens, channels], with all of a micro-batch's rows end to end."""

from torch import Tensor, nn

from anyshard.kernels.hashing import site_key
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.norm import Norm, optional_norm
from anyshard.model.recompute import freed_until_backward
from anyshard.model.sublayer import sublayers_of


class Block(nn.Module):
    """Two sublayers: a mixer, such as attention, and a feed-forward one."""

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__()
        a, prefix, self.unit = builder.architecture, f"layers.{layer}.", builder.begin_unit()
        mixer, feed_forward = sublayers_of(a, layer)
        self.mixer_norm = optional_norm(builder, prefix + "attention_norm")
        self.mixer = mixer(builder, layer)
        self.feed_forward_norm = optional_norm(builder, prefix + "mlp_norm")
        self.feed_forward = feed_forward(builder, layer)
        self.mixer_output_norm = optional_norm(builder, prefix + "attention_output_norm")
        self.feed_forward_output_norm = optional_norm(builder, prefix + "mlp_output_norm")
        self._rotary, self._scale = a.rotary(layer), a.branch_scale
        self._tp, self._meanwhile = builder.tp, builder.weight_gradients.run
        self._order, self._residual_after_norm = a.block, a.residual_after_norm
        self._probability = a.hidden_dropout * (min(layer / max(a.num_layers - 1, 1), 1) if a.lima_dropout else 1)
        self._dropout, self._bitwise = builder.kernels.dropout, builder.config.bitwise
        # In the other orders, a norm's result goes on as the hidden state.
        self._selective = builder.config.recompute == "selective" and not (
            a.block == "post_norm" or a.residual_after_norm
        )
        self._sites = site_key(prefix + mixer.output_name), site_key(prefix + feed_forward.output_name)

    def forward(self, x: Tensor, branch: Tensor | None, context: ForwardContext) -> tuple[Tensor, Tensor | None]:
        """x, branch: [own tokens, h] -> the same. The hidden state is their sum, which the next norm works out."""
        self.unit.gather()
        x, branch = self._branches(x, branch, context.rotated_by(self._rotary))
        if self._bitwise and branch is not None:
            # The end of a stage must add them, and a fused norm may round the sum differently.
            x, branch = x + branch, None
        self.unit.ends_with(x if branch is None else branch)
        return x, branch

    def _branches(self, x: Tensor, branch: Tensor | None, context: ForwardContext) -> tuple[Tensor, Tensor | None]:
        def to_region(hidden: Tensor) -> Tensor:
            return self._tp.copy_to_region(hidden, context.tokens, self._meanwhile)

        def finish(branch: Tensor, site: int) -> Tensor:
            if self._scale != 1:
                branch = branch * self._scale
            if not (self._probability and context.training):
                return branch
            keys = context.batch.dropout_keys[self._tp.own_tokens(context.tokens)]
            return self._dropout(branch, self._probability, keys, site, 0)

        def without_input(branch: Tensor, entered: Tensor, norm: Norm | None, x: Tensor) -> Tensor:
            if not self._selective:
                return branch

            def again(kept: Tensor) -> list[Tensor]:
                return [self._tp.gather_from_region(norm(kept) if norm else kept, context.tokens)]

            return freed_until_backward(branch, [entered], again, x)

        if self._order.startswith("parallel"):
            x, normed = sum_and_input(self.mixer_norm, x, branch)
            first = to_region(normed)
            second = to_region(self.feed_forward_norm(x)) if self.feed_forward_norm else first
            branch = self.mixer(first, context) + self.feed_forward(second, context)
            branch = without_input(branch, first, self.mixer_norm, x)
            if self.feed_forward_norm:
                branch = without_input(branch, second, self.feed_forward_norm, x)
            return x, finish(branch, self._sites[0])

        for norm, sublayer, output_norm, site in (
            (self.mixer_norm, self.mixer, self.mixer_output_norm, self._sites[0]),
            (self.feed_forward_norm, self.feed_forward, self.feed_forward_output_norm, self._sites[1]),
        ):
            if norm and self._order == "post_norm":
                x = norm(x, finish(sublayer(to_region(x), context), site))
                continue
            x, normed = sum_and_input(norm, x, branch)
            entered = to_region(normed)
            branch = without_input(sublayer(entered, context), entered, norm, x)
            branch = finish(output_norm(branch) if output_norm else branch, site)
            if self._residual_after_norm:
                x = normed
        return x, branch


def sum_and_input(norm: Norm | None, x: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the hidden state, and what the next branch reads."""
    if norm:
        return norm.of_sum(x, branch)
    total = x if branch is None else x + branch
    return total, total
