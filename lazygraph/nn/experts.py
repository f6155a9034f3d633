"""The experts of a mixture, of which each token reads only those chosen for it."""

from __future__ import annotations

from typing import Any, NamedTuple

import lazygraph as lg

from ..ir.integers import greatest, minimum
from ..ir.symbol import unwrap, wrap
from .activations import silu
from .common import initial
from .module import Module


class StackedLinear(Module):
    """`count` matrices. Maps `[count, rows, in_features]` to `[count, rows, out_features]`."""

    def __init__(
        self,
        count: int,
        in_features: int,
        out_features: int,
        device: Any = None,
        dtype: Any = lg.float32,
        precision: Any = None,
    ) -> None:
        self.weight = initial((count, out_features, in_features), in_features, device, dtype)
        self.precision = precision

    def forward(self, x: lg.Tensor, chosen: lg.Tensor | None = None) -> lg.Tensor:
        """With `chosen[...]`, `x[..., rows, in_features]` meets only the matrices that it names."""
        weight = self.weight if chosen is None else self.weight[chosen]
        return lg.matmul(x, weight.mT, precision=self.precision)


class Experts(Module):
    """`count` feed-forward networks, each `down(silu(gate(x)) * up(x))`."""

    def __init__(
        self,
        count: int,
        hidden_size: int,
        inner_size: int,
        device: Any = None,
        dtype: Any = lg.float32,
    ) -> None:
        self.gate_proj = StackedLinear(count, hidden_size, inner_size, device, dtype)
        self.up_proj = StackedLinear(count, hidden_size, inner_size, device, dtype)
        self.down_proj = StackedLinear(count, inner_size, hidden_size, device, dtype)

    def forward(self, x: lg.Tensor, chosen: lg.Tensor, weights: lg.Tensor) -> lg.Tensor:
        """For `x[tokens, hidden_size]`, the sum over `chosen[tokens, k]` with these `weights`."""
        if not (x.ndim == chosen.ndim == 2 and chosen.shape == weights.shape):
            raise ValueError(
                "Experts: expected x[tokens, hidden_size], with chosen and weights [tokens, k], "
                f"got {x.shape}, {chosen.shape} and {weights.shape}"
            )
        count = self.gate_proj.weight.shape[0]
        tokens_each = greatest(unwrap(chosen.size)) // count
        if (height := _block_height(tokens_each, x.device.target.block.rows)) == 1:
            # Few tokens share an expert, so each choice is a product of its own.
            out = self._networks(x[:, None, None], chosen)[:, :, 0]
        else:
            blocks = _grouped(chosen, count, height)
            out = self._networks(x[blocks.tokens], blocks.experts)
            out = out[blocks.places // height, blocks.places % height]
        return (out * weights[..., None]).sum(1)

    def _networks(self, x: lg.Tensor, chosen: lg.Tensor) -> lg.Tensor:
        return self.down_proj(silu(self.gate_proj(x, chosen)) * self.up_proj(x, chosen), chosen)


def _block_height(tokens_each: int, unit: int) -> int:
    """A taller block reads its weights less often, but an expert's last one is partly padding.

    Registers hold `unit` rows of a product.
    """
    if tokens_each < 2:
        return 1
    return max(unit * n for n in (1, 2, 4, 8, 16) if n == 1 or 2 * unit * n <= tokens_each)


class _Blocks(NamedTuple):
    """Tokens in blocks that each have one expert, so that a block is a matrix product."""

    tokens: lg.Tensor  # [blocks, height]; padding repeats the first token
    experts: lg.Tensor  # [blocks]
    places: lg.Tensor  # [tokens, k]: the row of each choice, counting through all the blocks


def _grouped(chosen: lg.Tensor, count: int, height: int) -> _Blocks:
    """A counting sort. Shapes cannot depend on data, so there is room for any choices."""
    device, choices = chosen.device, unwrap(chosen.size)
    # At worst each choice has a block to itself, or each expert's last block has one row.
    room = wrap(minimum(choices, (choices + count * (height - 1)) // height))
    token = lg.arange(chosen.shape[0], device=device)[:, None]
    experts = lg.arange(count, device=device)
    chosen = experts[chosen]  # which checks them, and counts negative ones from the end
    wanted = (chosen[..., None] == experts).any(1).astype(lg.int32)  # [tokens, count]
    so_far = lg.cumulative_sum(wanted, axis=0, dtype=lg.int32)
    sizes = (wanted.sum(0) + height - 1) // height  # of each expert, in blocks
    starts = lg.where(experts < experts[:, None], sizes, 0).sum(1)
    places = starts[chosen] * height + so_far[token, chosen] - 1
    tokens = lg.zeros((room, height), lg.int64, device)
    tokens[places // height, places % height] = token
    owners = (starts <= lg.arange(room, device=device)[:, None]).sum(1) - 1
    return _Blocks(tokens, owners, places)
