"""From stored weights to a decoder's tensors. Every weight reaches its device through `_place`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import lazygraph as lg
from lazygraph import nn

from ..tensor.core.threads import in_threads
from .config import Config, ModelError, quoted
from .files.stored import Stored, Weights
from .layers.decoder import Decoder
from .layers.latent import LatentAttention

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_PRODUCTS = nn.Linear | nn.StackedLinear
_BLOCK = 32  # columns, in the formats that `quantize` may name
_MOST_THREADS = 4  # that each place a weight; more would only wait for memory

# Shrinks a decoder to a part of itself, and gives that part's weights. It is told of `quantize`.
Divide = Callable[[Decoder, Config, Weights, str | None], Weights]


def fill(
    decoder: Decoder,
    config: Config,
    weights: Weights,
    exact: bool,
    quantize: str | None,
    divide: Divide | None = None,
) -> None:
    """No data is read unless every name and shape fits."""
    weights, own = _separated(decoder, weights), decoder.state_dict()
    if is_tied := config.get("tie_word_embeddings") and _HEAD not in weights:
        del own[_HEAD]
    weights = _fitted(weights, {name: tensor.shape for name, tensor in own.items()}, config.source)
    weights = divide(decoder, config, weights, quantize) if divide else weights
    matrices = {
        f"{name}.weight"
        for name, layer in decoder.named_modules()
        if isinstance(layer, _PRODUCTS | nn.Embedding)
    }

    def place(name: str) -> lg.Tensor:
        return _place(weights[name], own[name].device, name in matrices, quantize)

    # A weight is in memory twice as it is laid out, so the largest go while there is room.
    names = sorted(weights, key=lambda name: -math.prod(weights[name].shape))
    state = dict(zip(names, in_threads(place, names, _MOST_THREADS)))
    decoder.load_state_dict(state | ({_HEAD: state[_EMBEDDING]} if is_tied else {}), assign=True)
    _set_precision(decoder, exact)


def _separated(decoder: Decoder, weights: Weights) -> Weights:
    """With the weights that files may join, and our layers keep apart, split."""
    weights = dict(weights)
    for name, layer in decoder.named_modules():
        experts, latent = f"{name}.gate_up_proj.weight", f"{name}.kv_b_proj.weight"
        if isinstance(layer, nn.Experts) and experts in weights:
            names, joined = ("gate_proj", "up_proj"), weights.pop(experts)
            halves = joined.split(joined.height // 2)
        elif isinstance(layer, LatentAttention) and latent in weights:
            names, halves = ("k_b_proj", "v_b_proj"), layer.halves(weights.pop(latent))
        else:
            continue
        weights |= {f"{name}.{part}.weight": half for part, half in zip(names, halves)}
    return weights


def _fitted(weights: Weights, shapes: dict[str, tuple[int, ...]], source: str) -> Weights:
    """Files differ on axes of size one, which are put right."""
    unfit = f"the weights do not fit {source}"
    for problem, names in [
        ("missing", shapes.keys() - weights),
        ("unexpected", weights.keys() - shapes),
    ]:
        if names:
            listed = ", ".join(quoted(name)[1:-1] for name in sorted(names)[:3])
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise ModelError(f"{unfit}: {problem} weights {listed}{more}")
    for name, shape in shapes.items():
        given = weights[name].shape
        if [size for size in given if size != 1] != [size for size in shape if size != 1]:
            raise ModelError(f"{unfit}: {name} should have shape {shape}, not {given}")
    return {name: weights[name].reshaped(shape) for name, shape in shapes.items()}


def _place(weight: Stored, device: Any, is_matrix: bool, quantize: str | None) -> lg.Tensor:
    if weight.format:
        blocks = lg.QuantizedTensor.from_blocks(weight.read(), weight.format, device)
        return blocks if is_matrix else blocks.copy().realize()
    if not is_matrix:  # these are small: they become float32, with channels side by side
        return lg.asarray(weight.read().T.astype(np.float32), device=device).realize().T
    array = np.require(weight.read(), requirements=["C", "ALIGNED", "WRITEABLE"])
    tensor = lg.asarray(array, device="cpu", copy=False).to_device(device)
    if quantize and weight.shape[-1] % _BLOCK == 0:
        return lg.quantize(tensor, quantize)
    return lg.pack(tensor).realize()


def _set_precision(decoder: Decoder, exact: bool) -> None:
    """Products round their other operand about as coarsely as their weight is rounded."""

    def precision(weight: lg.Tensor, if_quantized: Any) -> Any:
        if exact:
            return lg.float32
        return if_quantized if isinstance(weight, lg.QuantizedTensor) else weight.dtype

    for layer in decoder.modules():
        if isinstance(layer, _PRODUCTS):
            layer.precision = precision(layer.weight, "int8")
        elif isinstance(layer, nn.GatedDeltaNet):
            layer.precision = precision(layer.out_proj.weight, lg.bfloat16)
        elif isinstance(layer, nn.KimiDeltaAttention):
            layer.precision = precision(layer.o_proj.weight, lg.bfloat16)
