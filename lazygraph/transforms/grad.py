"""`grad` and `value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir import dtypes
from ..ir.uop import forget_shared, next_serial
from ..tensor import Tensor, creation
from ..tensor.tracing import trees
from ..tensor.tracing.containers import HasParameters, is_module, join, split
from ..tensor.tracing.recording import Level, recording
from ..tensor.tracing.standins import standing_in, tensor_of
from .pullback import pull_back


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `function`'s result, a real scalar, and its gradient.

    The gradient has the structure of argument `argnums`, or is a tuple if that is a sequence. For a
    module it is a dict with the keys of `named_parameters()`. With `has_aux` the function returns
    `(scalar, anything)`, and that pair is the value.
    """
    if not callable(function):
        raise TypeError(f"grad: expected a function, got {type(function).__name__}")

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        numbers = _positions(argnums, len(args))
        with recording() as record:
            inputs = _Inputs([args[number] for number in numbers])
            chosen = dict(zip(numbers, inputs.arguments))
            forget_shared()  # an older node is a constant, even if it is made of a parameter
            level = Level(next_serial(), inputs.roots)
            with (
                recording(lambda outer: [*outer, level]),
                standing_in("grad", inputs.given, inputs.stand_ins) as outcome,
            ):
                result = function(*(chosen.get(at, x) for at, x in enumerate(args)), **kwargs)
            scalar = _scalar(result, has_aux)
            seeds = [(scalar._value(), creation.ones_like(scalar))]
            gradients = inputs.gradients(pull_back(record, level, seeds))
            for tensor, value in outcome.writes:
                tensor.assign(tensor_of(value))
        return result, tuple(gradients) if np.iterable(argnums) else gradients[0]

    return differentiated


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, but gives only the gradient or, with `has_aux`, `(gradient, aux)`."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def _positions(argnums: Any, count: int) -> list[int]:
    numbers = list(argnums) if np.iterable(argnums) else [argnums]
    if not all(isinstance(n, int) and -count <= n < count for n in numbers):
        raise TypeError(f"grad: argnums is {argnums}, and there are {count} positional arguments")
    if len({number % count for number in numbers}) < len(numbers):
        raise ValueError(f"grad: an argument is repeated in argnums {argnums}")
    return [number % count for number in numbers]


def _scalar(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("grad: with has_aux the function must return a pair, (scalar, anything)")
    value = result[0] if has_aux else result
    if not isinstance(value, Tensor):
        hint = "; for a pair use has_aux=True" if isinstance(value, tuple) else ""
        raise TypeError(
            f"grad: the function must return a tensor, got {type(value).__name__}{hint}"
        )
    if value.ndim or value.dtype not in dtypes.FLOATS:
        raise TypeError(
            f"grad: the function must return a real scalar, got {value.dtype}{list(value.shape)}"
        )
    return value


def _is_leaf(value: Any) -> bool:
    return value is not None and not trees.is_container(value)


def _as_real(leaf: Any, device: Any) -> Tensor:
    if not isinstance(leaf, Tensor | np.ndarray | np.generic | float | int):
        raise TypeError(f"grad: expected tensors, numbers or modules, got {type(leaf).__name__}")
    tensor = leaf if isinstance(leaf, Tensor) else creation.asarray(leaf, device=device)
    if tensor.dtype not in dtypes.FLOATS:
        raise TypeError(f"grad: only reals have gradients, and an argument is {tensor.dtype}")
    return tensor


class _Inputs:
    """The arguments that are differentiated.

    The function gets a copy of each tensor, its *stand-in*, so that uses of the original by any
    other name are constants. A module is passed as it is, and its parameters are the variables.
    """

    def __init__(self, arguments: list[Any]) -> None:
        self._structure, leaves = trees.flatten(arguments, _is_leaf)
        device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
        self.given: list[Tensor] = []
        self.stand_ins: list[Tensor] = []
        variables: list[Tensor | dict[str, Tensor]] = []
        for at, leaf in enumerate(leaves):
            if not is_module(leaf):
                self.given.append(_as_real(leaf, device))
                leaves[at] = self.given[-1].copy()
                self.stand_ins.append(leaves[at])
            variables.append(_trainable(leaf) if is_module(leaf) else leaves[at])
        self.arguments = join(self._structure, leaves)
        self._variables, tensors = split(variables)
        self._views = [tensor._view for tensor in tensors]
        self.roots = [tensor._storage.use().own() for tensor in tensors]

    def gradients(self, totals: list[Tensor]) -> list[Any]:
        """In the arguments' structure, from those of the roots, which are whole buffers."""
        parts = [total.copy()._with(view) for total, view in zip(totals, self._views)]
        return join(self._structure, join(self._variables, parts))


def _trainable(module: HasParameters) -> dict[str, Tensor]:
    found = {key: x for key, x in module.named_parameters() if x.dtype in dtypes.FLOATS}
    for key, x in found.items():
        if x._packing is not None or x._storage.use().state.dtype != x.dtype:
            raise TypeError(f"grad: {key} is packed, so it cannot be trained; make it a buffer")
    return found
