"""GRU and LSTM. The inputs of all steps are projected at once, and `lg.scan` does the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import lazygraph as lg

from ..tensor import shapes
from .activations import sigmoid
from .common import initial
from .layers import dropout, linear
from .module import Module

State = tuple[lg.Tensor, ...]  # the output comes first


class _Cell(NamedTuple):
    gates: int
    states: int
    advance: Callable[[lg.Tensor, lg.Tensor, State], State]  # from the input's and state's gates


def _gru(given: lg.Tensor, kept: lg.Tensor, state: State) -> State:
    reset_x, update_x, new_x = lg.split(given, 3, -1)
    reset_h, update_h, new_h = lg.split(kept, 3, -1)
    new = lg.tanh(new_x + sigmoid(reset_x + reset_h) * new_h)
    return (new + sigmoid(update_x + update_h) * (state[0] - new),)


def _lstm(given: lg.Tensor, kept: lg.Tensor, state: State) -> State:
    admit, forget, new, emit = lg.split(given + kept, 4, -1)
    memory = sigmoid(forget) * state[1] + sigmoid(admit) * lg.tanh(new)
    return sigmoid(emit) * lg.tanh(memory), memory


class _Recurrent(Module):
    """Each layer and direction has its own weights, whose names end in a suffix."""

    cell: ClassVar[_Cell]
    input_size: int
    hidden_size: int

    def _add_weights(self, suffix: str, inputs: int, bias: bool, device: Any, dtype: Any) -> None:
        hidden, rows = self.hidden_size, self.cell.gates * self.hidden_size
        for name, columns in (("ih", inputs), ("hh", hidden)):
            setattr(self, f"weight_{name}{suffix}", initial((rows, columns), hidden, device, dtype))
        for name in ("ih", "hh"):
            start = initial((rows,), hidden, device, dtype) if bias else None
            setattr(self, f"bias_{name}{suffix}", start)

    def _project(self, x: lg.Tensor, name: str) -> lg.Tensor:
        return linear(x, getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}"))

    def _check(self, x: lg.Tensor, rank: int) -> None:
        if x.ndim not in (rank, rank - 1) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: expected {rank} axes, or {rank - 1} with no batch, "
                f"the last of size {self.input_size}; got {x.shape}"
            )

    def _start(self, given: Any, x: lg.Tensor, leading: tuple[int, ...]) -> State:
        """The state that the caller gave, once it is checked, or else zeros."""
        shape, count = (*leading, self.hidden_size), self.cell.states
        if given is None:
            return tuple(lg.zeros(shape, x.dtype, x.device) for _ in range(count))
        state = (given,) if isinstance(given, lg.Tensor) else tuple(given)
        if (found := [part.shape for part in state]) != [shape] * count:
            raise ValueError(
                f"{type(self).__name__}: expected states {[shape] * count}, got {found}"
            )
        return state


def _bare(state: State) -> Any:
    """As PyTorch gives it: a GRU's is a tensor, and an LSTM's a pair."""
    return state[0] if len(state) == 1 else state


class _Step(_Recurrent):
    """One position at a time."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = lg.float32,
    ) -> None:
        self.input_size, self.hidden_size = input_size, hidden_size
        self._add_weights("", input_size, bias, device, dtype)

    def forward(self, x: lg.Tensor, hx: Any = None) -> Any:
        self._check(x, 2)
        state = self._start(hx, x, x.shape[:-1])
        given, kept = self._project(x, "ih"), self._project(state[0], "hh")
        return _bare(self.cell.advance(given, kept, state))


class _Stack(_Recurrent):
    """Whole sequences, through several layers."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: Any = lg.float32,
    ) -> None:
        if num_layers < 1:
            raise ValueError(f"{type(self).__name__}: expected 1 or more layers, got {num_layers}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        for layer in range(shapes.few(type(self).__name__, num_layers, "layers")):
            inputs = hidden_size * (1 + bidirectional) if layer else input_size
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, inputs, bias, device, dtype)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _sweep(self, x: lg.Tensor, state: State, suffix: str) -> tuple[State, lg.Tensor]:
        def step(state: State, given: lg.Tensor) -> tuple[State, lg.Tensor]:
            state = self.cell.advance(given, self._project(state[0], f"hh{suffix}"), state)
            return state, state[0]

        given = self._project(x, f"ih{suffix}")
        state = tuple(part.astype(given.dtype, copy=False) for part in state)
        return lg.scan(step, state, given, reverse=suffix.endswith("reverse"))

    def forward(self, x: lg.Tensor, hx: Any = None) -> tuple[lg.Tensor, Any]:
        """Gives the last layer's outputs, and each layer's and direction's last state."""
        self._check(x, 3)
        swaps = self.batch_first and x.ndim == 3
        x = x.swapaxes(0, 1) if swaps else x
        starts = self._start(hx, x, (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1]))
        ends: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training and layer > 0), []
            for suffix in self._suffixes(layer):
                end, output = self._sweep(x, tuple(part[len(ends)] for part in starts), suffix)
                ends.append(end)
                outputs.append(output)
            x = lg.concat(outputs, axis=-1)
        return x.swapaxes(0, 1) if swaps else x, _bare(tuple(map(lg.stack, zip(*ends))))


class GRUCell(_Step):
    cell = _Cell(gates=3, states=1, advance=_gru)


class LSTMCell(_Step):
    cell = _Cell(gates=4, states=2, advance=_lstm)


class GRU(_Stack):
    cell = GRUCell.cell


class LSTM(_Stack):
    cell = LSTMCell.cell
