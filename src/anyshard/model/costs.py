"""What a transformer costs, estimated from its tensors and from what its sublayers say of their work."""

from collections.abc import Sequence
from dataclasses import dataclass

from anyshard.config.architecture import Architecture, BlockSpec
from anyshard.cost.layers import Elements, LayerCost, ModelCost, PassCost
from anyshard.cost.machine import Speeds
from anyshard.kernels.logit_blocks import CACHED, IN_PLACE
from anyshard.layout.grid import Layout
from anyshard.layout.specs import TensorSpec
from anyshard.model.sublayer import Work, sublayers_of
from anyshard.model.tensors import depth_tensors, input_tensors, layer_tensors, output_tensors, vocabulary_dim

_MIXING_EFFICIENCY = 0.5
"""Attention's rate of arithmetic, as a share of a large matrix product's."""


def block_names(a: Architecture, seq_length: int) -> list[str]:
    """Name each layer by its kind. Layers of one name cost the same."""
    names = []
    for layer in range(a.num_layers):
        spec, window = a.block_spec(layer), a.window(layer)
        name = "windowed block" if window and window < seq_length else "block"
        names.append(name if spec == BlockSpec() else f"{name} of kind {a.block_pattern.index(spec)}")
    return names


def layer_flops(a: Architecture, seq_length: int) -> list[float]:
    """Return each block's operations per token in the forward pass. The backward pass costs twice that."""
    names, flops = block_names(a, seq_length), {}
    for name in set(names):
        matrices, work = _block_work(a, names.index(name), seq_length, Layout())
        flops[name] = 2 * matrices + work.mixing_flops
    return [flops[name] for name in names]


def head_flops(a: Architecture) -> float:
    return 2 * a.hidden_size * a.vocab_size if a.lm_head else 0


def last_stage_flops(a: Architecture, seq_length: int) -> float:
    """Return those of the head, and of each extra prediction depth's merge, block and use of the head."""
    depth = 4 * a.hidden_size**2 + layer_flops(a, seq_length)[-1] + head_flops(a) if a.prediction_depths else 0
    return head_flops(a) + a.prediction_depths * depth


def _block_work(a: Architecture, layer: int, seq_length: int, layout: Layout) -> tuple[int, Work]:
    """Return the matrix elements that the fullest rank multiplies for each token, and both sublayers' work."""
    specs = [spec for spec in layer_tensors(a, layer) if spec.role == "matrix"]
    matrices = sum(spec.largest_box(layout) for spec in specs if not spec.per_expert)
    if a.experts:
        routed = sum(spec.largest_box(layout) for spec in specs if spec.per_expert)
        matrices += routed * a.experts.top_k * layout.ep_copies // a.experts.count
    works = (kind.work(a, layer, seq_length, layout) for kind in sublayers_of(a, layer))
    return matrices, Work(*map(sum, zip(*works)))


@dataclass(frozen=True)
class Estimator:
    """Time is arithmetic, plus bytes moved, plus the starting of operations. Sizes follow what the model saves."""

    architecture: Architecture
    seq_length: int
    element_bytes: int
    speeds: Speeds
    on_cpu: bool
    layout: Layout
    sequence_parallel: bool

    def costs(self, sizes: Sequence[int], fp8: bool) -> ModelCost:
        a, names = self.architecture, block_names(self.architecture, self.seq_length)
        blocks = {name: self.block(name, names.index(name), sizes) for name in set(names)}
        return ModelCost(
            layers=tuple(blocks[name] for name in names),
            first=self.embedding(sizes),
            last=self.head(sizes),
            tied=vocabulary_dim(a).widest(self.layout) * a.hidden_size if a.ties_head or a.prediction_depths else 0,
            trailing=(blocks[names[-1]],) * a.prediction_depths,
            tp=self.layout.tp,
            cp=self.layout.cp,
            ep=self.layout.ep,
            sequence_parallel=self.sequence_parallel,
            weight_bytes=self.element_bytes,
            # A matrix and its transpose. A CPU emulates FP8 in float32.
            copy_bytes=(8 if self.on_cpu else 2) if fp8 else 0,
        )

    def embedding(self, sizes: Sequence[int]) -> LayerCost:
        a, element = self.architecture, self.element_bytes

        def cost(tokens: int) -> PassCost:
            whole, own = tokens * a.hidden_size * element, self._own_bytes(tokens)
            forward = self.seconds(0, (6 + 10 * bool(a.embedding_dropout)) * whole, 12)
            kept = own * (1 + a.embedding_norm + bool(a.embedding_dropout) / element)
            return PassCost(forward, forward, forward, kept=kept, working=3 * whole, output=own, summed=whole)

        return self._section("embedding", input_tensors(a), [cost(n) for n in self._tokens(sizes)], sizes, (1, 0))

    def block(self, name: str, layer: int, sizes: Sequence[int]) -> LayerCost:
        a = self.architecture
        matrices, work = _block_work(a, layer, self.seq_length, self.layout)
        held = sum(spec.largest_box(self.layout) for spec in layer_tensors(a, layer) if spec.role == "matrix")
        passes = [self._block(matrices, held, work, tokens) for tokens in self._tokens(sizes)]
        sums = (2, 1 if a.block == "parallel_shared_norm" else 2)
        return self._section(name, layer_tensors(a, layer), passes, sizes, sums)

    def head(self, sizes: Sequence[int]) -> LayerCost:
        """With all of the extra prediction depths but their blocks."""
        a, element = self.architecture, self.element_bytes
        rows, products = vocabulary_dim(a).widest(self.layout) if a.lm_head else 0, 2 if a.lora else 3

        def cost(tokens: int) -> PassCost:
            whole = tokens * a.hidden_size * element
            chunks = len((CACHED if self.on_cpu else IN_PLACE).chunks(tokens, rows, element))
            # A CPU works on float32 logits in many passes. A GPU reads them twice and writes them once, as they are.
            logit_bytes, passes = (4, 8) if self.on_cpu else (element, 3)
            moved = (
                passes * logit_bytes * tokens * rows + chunks * rows * a.hidden_size * (2 * element + 12) + 8 * whole
            )
            flops = tokens * head_flops(a) * rows / a.vocab_size
            # The cross-entropy takes its own gradient in the forward pass.
            forward = self.seconds(products * flops, moved, 40 * chunks)
            # A CPU keeps a soft cap's slopes beside the exponentials.
            logits = logit_bytes * -(-tokens // chunks) * rows * (2 if a.logit_cap and self.on_cpu else 1)
            backward = self.seconds(0, 8 * whole, 10)
            return PassCost(forward, backward, forward, kept=whole, working=logits + 3 * whole, summed=whole)

        depths, specs = a.prediction_depths, {spec.name: spec for spec in output_tensors(a)}
        specs |= {spec.name: spec for layer in a.depth_layers for spec in depth_tensors(a, layer)}
        passes = [self._with_merges(cost(tokens * (1 + depths)), tokens) for tokens in self._tokens(sizes)]
        return self._section("head", list(specs.values()), passes, sizes, (2 if depths else 1, 0))

    def _with_merges(self, head: PassCost, tokens: int) -> PassCost:
        a, depths = self.architecture, self.architecture.prediction_depths
        if not depths:
            return head
        own = depths * self._own_bytes(tokens)
        product = self.seconds(4 * a.hidden_size * own / self.element_bytes, 3 * own, 4 * depths)
        weights, rest = 0.0 if a.lora else product, self.seconds(0, 16 * own, 20 * depths)
        return head._replace(
            forward=head.forward + product + rest,
            backward=head.backward + product + weights + 1.5 * rest,
            recompute=head.recompute + product + rest,
            weights=weights,
            # The inputs of three norms, and that of the merge, which is twice as wide.
            kept=head.kept + 5 * own,
            deferred=0.0 if a.lora else 3 * own,
            # The mean of its two sums: the depths' embeddings, and the gradients of all hidden states.
            summed=head.summed * (2 * depths + 1) / (2 * depths + 2),
        )

    def _block(self, matrices: int, held: int, work: Work, tokens: int) -> PassCost:
        """matrices: the elements that each token is multiplied by, of the `held` ones, which are all read."""
        a, size = self.architecture, tokens * self.element_bytes
        whole, own, inner = size * a.hidden_size, self._own_bytes(tokens), size * work.activations
        gathered = work.unsplit if self.sequence_parallel else 0
        multiplied = matrices - gathered * a.hidden_size * (1 - 1 / self.layout.tp)
        product = self.seconds(2 * tokens * multiplied, held * self.element_bytes + 4 * whole + inner, 4)
        weights = 0.0 if a.lora else product + self.seconds(0, 8 * held, 4)
        scores = size * work.scores if self.on_cpu else 0
        mixing = self.seconds(tokens * work.mixing_flops / _MIXING_EFFICIENCY, 4 * scores, 8)
        # A norm on a branch's output and its scale each read and write it, in both branches.
        passes = (14 if a.hidden_dropout else 6) + 4 * (a.output_norms + (a.branch_scale != 1))
        rest = self.seconds(0, passes * own + inner, 24)
        if work.shuffled:
            # Under expert parallelism, the device idles while the host reads how many rows there are.
            idle = 20 * self.speeds.call_seconds * (self.layout.ep > 1)
            rest += self.seconds(0, 3 * size * work.shuffled, 60 if work.dispatched else 25) + idle
        # The norms' results are freed too, unless they go on as the hidden state.
        norms = 0 if a.block == "post_norm" or a.residual_after_norm else 1 if a.block == "parallel_shared_norm" else 2
        # Without a norm or a gather, a branch reads the hidden state itself, which is then kept only once.
        copied = a.input_norms or self.sequence_parallel
        freed = norms * copied * whole + size * work.recomputable
        return PassCost(
            forward=product + mixing + rest,
            backward=product + weights + 2.5 * mixing + 1.5 * rest,
            recompute=product + mixing + rest,
            weights=weights,
            selective=self.seconds(0, 5 * freed, 6),
            freed=freed,
            traded=size * work.traded,
            dispatched=size * work.dispatched,
            # Frozen matrices do not need their inputs again, but the adapters on them do.
            kept=2 * whole + 2 * own * (a.input_norms + a.output_norms) + inner + size * work.also_kept,
            working=2 * whole + size * work.working,
            deferred=0.0 if a.lora else 4 * whole + inner,
            output=own,
            # A gather is half a sum, and a block has two of those.
            summed=whole + size * gathered / 4,
        )

    def _section(
        self, name: str, specs: list[TensorSpec], passes: list[PassCost], sizes: Sequence[int], sums: tuple[int, int]
    ) -> LayerCost:
        elements = [spec.largest_box(self.layout) for spec in specs]
        trainable = [count for count, spec in zip(elements, specs) if spec.trainable]
        sums = sums if self.layout.tp > 1 else (0, 0)
        routed = [(count, count * spec.trainable) for count, spec in zip(elements, specs) if spec.per_expert]
        by_size, largest = dict(zip(sizes, passes)), max(trainable, default=0)
        return LayerCost(name, sum(elements), sum(trainable), by_size, largest, sums, Elements(*map(sum, zip(*routed))))

    def _tokens(self, sizes: Sequence[int]) -> list[int]:
        return [-(-size * self.seq_length // self.layout.cp) for size in sizes]

    def _own_bytes(self, tokens: int) -> int:
        """The hidden state as a rank holds it between tensor-parallel regions."""
        own = -(-tokens // self.layout.tp) if self.sequence_parallel else tokens
        return own * self.architecture.hidden_size * self.element_bytes

    def seconds(self, flops: float, moved: float, calls: int) -> float:
        speeds = self.speeds
        work, starting = flops / speeds.flops + moved / speeds.memory_bandwidth, calls * speeds.call_seconds
        # A GPU works while the host starts the next operation.
        return work + starting if self.on_cpu else max(work, starting)
