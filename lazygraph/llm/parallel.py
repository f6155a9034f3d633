"""Tensor parallelism: each MPI rank holds a share of every layer, and of the vocabulary.

A share is a smaller layer of the same kind, with some of the heads or of the inner channels. Its
output is one term of the whole layer's, so an all-reduce follows it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

import lazygraph as lg
from lazygraph import nn
from lazygraph.distributed import all_gather, all_reduce, broadcast, broadcast_object, rank, size

from .config import Config
from .files.stored import Weights, runs
from .layers.decoder import Attention, Decoder, FeedForward
from .layers.latent import LatentAttention
from .model import Model
from .sampling import Draw

_RUN = 32  # channels that stay together if they can: a block of `quantize`, and whole vectors


class ParallelModel(Model):
    def _checked(self, tokens: Sequence[int]) -> list[int]:
        if (ids := super()._checked(tokens)) != broadcast_object(ids):
            raise ValueError(f"rank {rank()} has another prompt than rank 0")
        return ids

    @cached_property
    def _tokens_before_running_ahead(self) -> float:
        """A CPU's collectives call into Python, so its steps are never left running."""
        return 0 if self.device.is_asynchronous else math.inf

    @lg.jit
    def _choose(self, hidden: lg.Tensor, draw: Draw | None) -> lg.Tensor:
        """Ranks may differ in their seeds, and even in their rounding."""
        return broadcast(super()._choose(hidden, draw))


def divide(decoder: Decoder, config: Config, weights: Weights, quantize: str | None) -> Weights:
    """Shrink a decoder that has no data yet to this rank's share. Gives the weights of that."""
    divider = _Divider(decoder, config, dict(weights), quantize)
    divider.vocabulary(decoder)
    for block in decoder.layers:
        for part in (block.mixer, block.mlp):
            _wrap(part, lambda forward, *arguments: all_reduce(forward(*arguments)))
        _MIXERS[type(block.mixer)](divider, block.mixer)
        for layer in block.mlp.modules():
            if isinstance(layer, FeedForward | nn.Experts):
                divider.feed_forward(layer)
    return divider.weights


def _wrap(layer: Any, around: Callable[..., lg.Tensor]) -> None:
    """Make calling the layer call `around`, with the layer's own `forward` as a first argument."""
    layer.forward = partial(around, layer.forward)


def _share(count: int, number: int, parts: int) -> np.ndarray:
    return np.arange(number * count // parts, (number + 1) * count // parts)


class _Divider:
    """Cuts each layer, and its stored weights, down to the positions that this rank keeps."""

    def __init__(
        self, decoder: Decoder, config: Config, weights: Weights, quantize: str | None
    ) -> None:
        self.config, self.weights, self.quantize = config, weights, quantize
        self.names = {layer: name for name, layer in decoder.named_modules()}

    def keep(self, layer: Any, attribute: str, index: np.ndarray, axis: int = 0) -> None:
        """Keep these positions along one axis of a weight."""
        old, name = getattr(layer, attribute), f"{self.names[layer]}.{attribute}"
        if name in self.weights:  # a bias may be absent, and a head tied
            self.weights[name] = self.weights[name].take(index, axis)
            setattr(layer, attribute, lg.empty(self.weights[name].shape, device=old.device))

    def outputs(self, index: np.ndarray, *layers: Any) -> None:
        """Keep these outputs of some products."""
        for layer in layers:
            self.keep(layer, "weight", index, -2)
            if hasattr(layer, "bias"):
                self.keep(layer, "bias", index)

    def block(self, layer: Any) -> int:
        """How many of a product's columns share their scales."""
        weight = self.weights[f"{self.names[layer]}.weight"]
        is_due = self.quantize and not weight.format and weight.shape[-1] % _RUN == 0
        return _RUN if is_due else weight.block

    def inputs(self, index: np.ndarray, layer: Any) -> None:
        """Keep these inputs of a product, whose output is then one term of a sum over the ranks.

        A block that two ranks have columns in goes to both, and each feeds the other columns zeros.
        """
        block, device = self.block(layer), layer.weight.device
        held = runs(np.unique(index // block), block)
        self.keep(layer, "weight", held, -1)
        if len(held) > len(index):
            source = lg.asarray(np.searchsorted(index, held) % len(index), device=device)
            is_own = lg.asarray(np.isin(held, index), device=device)

            def widened(forward: Any, x: lg.Tensor, *rest: Any) -> lg.Tensor:
                return forward(lg.where(is_own, x[..., source], 0), *rest)

            _wrap(layer, widened)
        if rank() > 0 and (bias := f"{self.names[layer]}.bias") in self.weights:
            del self.weights[bias]  # it is added once
            layer.bias = None

    def among_ranks(self, setting: str, count: int) -> np.ndarray:
        """This rank's share of so many things, which a setting of this name counts."""
        if count < size():
            self.config.refuse(setting, f"is {count}, which cannot be split {size()} ways")
        return _share(count, rank(), size())

    def grouped(
        self, key_setting: str, key_heads: int, setting: str, heads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Key heads, and the heads that use them. If ranks outnumber those, several have each."""
        group = heads // key_heads
        if size() % key_heads or size() == key_heads:
            keys = self.among_ranks(key_setting, key_heads)
            return keys, runs(keys, group)
        self.among_ranks(setting, heads)
        copies = size() // key_heads
        key, copy = divmod(rank(), copies)
        return np.array([key]), key * group + _share(group, copy, copies)

    def attention(self, layer: Attention) -> None:
        keys, heads = self.grouped(
            "num_key_value_heads", layer.key_heads, "num_attention_heads", layer.heads
        )
        self.outputs(runs(heads, layer.dim * (1 + layer.gated)), layer.q_proj)
        self.outputs(runs(keys, layer.dim), layer.k_proj, layer.v_proj)
        self.inputs(runs(heads, layer.dim), layer.o_proj)
        layer.key_heads, layer.heads = len(keys), len(heads)

    def delta_net(self, layer: nn.GatedDeltaNet) -> None:
        keys, heads = self.grouped(
            "linear_num_key_heads", layer.key_heads, "linear_num_value_heads", layer.value_heads
        )
        queries, values = runs(keys, layer.key_dim), runs(heads, layer.value_dim)
        width = layer.key_heads * layer.key_dim
        channels = np.concatenate([queries, width + queries, 2 * width + values])
        self.outputs(channels, layer.in_proj_qkv)
        self.keep(layer.conv1d, "weight", channels)
        self.outputs(values, layer.in_proj_z)
        self.outputs(heads, layer.in_proj_a, layer.in_proj_b)
        self.keep(layer, "A_log", heads)
        self.keep(layer, "dt_bias", heads)
        if layer.tiled_output:
            key, within = np.divmod(heads, layer.value_heads // layer.key_heads)
            values = runs(np.sort(within * layer.key_heads + key), layer.value_dim)
        self.inputs(values, layer.out_proj)
        layer.key_heads, layer.value_heads = len(keys), len(heads)

    def delta_attention(self, layer: nn.KimiDeltaAttention) -> None:
        heads = self.among_ranks("linear_num_heads", layer.heads)
        channels = runs(heads, layer.head_dim)
        self.outputs(channels, layer.q_proj, layer.k_proj, layer.v_proj)
        self.outputs(channels, layer.f_b_proj, layer.g_b_proj)
        for convolution in (layer.q_conv1d, layer.k_conv1d, layer.v_conv1d):
            self.keep(convolution, "weight", channels)
        self.outputs(heads, layer.b_proj)
        self.keep(layer, "A_log", heads, 2)
        self.keep(layer, "dt_bias", channels)
        self.inputs(channels, layer.o_proj)
        layer.heads = len(heads)

    def latent_attention(self, layer: LatentAttention) -> None:
        heads = self.among_ranks("num_attention_heads", layer.heads)
        self.outputs(runs(heads, layer.key_dim + layer.shared), layer.q_proj)
        self.keep(layer.k_b_proj, "weight", heads)
        self.keep(layer.v_b_proj, "weight", heads)
        self.inputs(runs(heads, layer.value_dim), layer.o_proj)
        layer.heads = len(heads)

    def feed_forward(self, layer: FeedForward | nn.Experts) -> None:
        count, run = layer.down_proj.weight.shape[-1], max(self.block(layer.down_proj), _RUN)
        run = run if count % run == 0 and count // run >= size() else 1
        setting = "moe_intermediate_size" if isinstance(layer, nn.Experts) else "intermediate_size"
        channels = runs(self.among_ranks(setting, count // run), run)
        self.outputs(channels, layer.gate_proj, layer.up_proj)
        self.inputs(channels, layer.down_proj)

    def vocabulary(self, decoder: Decoder) -> None:
        """Shares must be equal to be gathered, so the last token is repeated to fill them."""
        total = decoder.vocabulary
        count = -(-total // size())
        first = rank() * count
        tokens = np.minimum(first + np.arange(count), total - 1)
        self.outputs(tokens, decoder.embed_tokens, decoder.lm_head)
        decoder.lm_head.weight = lg.empty_like(decoder.embed_tokens.weight)

        def embed(forward: Any, ids: lg.Tensor) -> lg.Tensor:
            own = (ids - first).clip(0, count - 1)
            rows = forward(own).astype(lg.float32, copy=False)
            return all_reduce(lg.where((own == ids - first)[..., None], rows, 0))

        _wrap(decoder.embed_tokens, embed)
        _wrap(decoder.lm_head, lambda forward, x: all_gather(forward(x), -1)[..., :total])


_MIXERS: dict[type, Callable[[_Divider, Any], None]] = {
    Attention: _Divider.attention,
    LatentAttention: _Divider.latent_attention,
    nn.KimiDeltaAttention: _Divider.delta_attention,
    nn.GatedDeltaNet: _Divider.delta_net,
}
