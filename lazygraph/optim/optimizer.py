"""What all optimisers share: named parameters, their state, and a learning rate in a tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import lazygraph as lg

from .. import lang
from ..ir import dtypes
from ..lang.values import Tile
from ..nn.common import wide
from ..nn.module import Module, fitting
from ..tensor.core.writing import writable
from ..tensor.jit.watching import Watched


def named_tensors(
    tree: Any, of_module: Callable[[Module], Any] = Module.named_parameters, path: str = ""
) -> Iterator[tuple[str, lg.Tensor]]:
    """The tensors of a nested container, under dotted names."""
    items: Any = ()
    if isinstance(tree, lg.Tensor):
        yield path, tree
    elif isinstance(tree, Module):
        items = dict(of_module(tree)).items()
    elif isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, list | tuple):
        items = enumerate(tree)
    elif dataclasses.is_dataclass(tree):
        items = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    for key, item in items:
        yield from named_tensors(item, of_module, f"{path}.{key}" if path else str(key))


@lg.kernel
def update(parameter: Any, grad: Any, state: Any, factors: Any, rule: Any, block: int) -> None:
    """One pass over a parameter and all of its state, where tensor code would make one for each."""
    at, dtype = lang.tile(parameter.shape[0], block), dtypes.accumulator(parameter.dtype)
    value, slope = parameter[at].astype(dtype), grad[at].astype(dtype)
    scalars = (factor[()].astype(dtype) for factor in factors)
    results = rule(value, slope, [part[at] for part in state], *scalars)
    for part, result in zip([parameter, *state], results):
        part[at] = result


class Optimizer(Watched):
    """A subclass names the state that each parameter has, and defines `factors` and `update`."""

    def __init__(self, params: Any, lr: float, kept: tuple[str, ...]) -> None:
        self.params = list(params) if isinstance(params, Iterator) else params
        if not (parameters := self._parameters()):
            raise ValueError(f"{type(self).__name__}: found no parameters to optimise")
        if len(set(map(id, parameters.values()))) < len(parameters):
            raise ValueError(
                f"{type(self).__name__}: a parameter comes twice, and would be stepped twice; "
                "put the layers that share it in one Module"
            )
        self.state = {
            key: {name: lg.zeros_like(wide(parameter)) for name in kept}
            for key, parameter in parameters.items()
        }
        self.device = device = next(iter(parameters.values())).device
        dtype = lg.result_type(lg.float32, *{x.dtype for x in parameters.values()})
        self._lr, self._steps = lg.zeros((), dtype, device), lg.zeros((), lg.int64, device)
        self.lr = lr

    def _parameters(self) -> dict[str, lg.Tensor]:
        """Found anew each time, since a module's may be rebound. Integers are not trained."""
        return {key: x for key, x in named_tensors(self.params) if x.dtype in dtypes.FLOATS}

    def __setattr__(self, name: str, value: Any) -> None:
        # Setting the rate is a write, which a replay sees with no new capture.
        (object if name == "lr" else Watched).__setattr__(self, name, value)

    @property
    def lr(self) -> Any:
        """The learning rate, as a tensor. It can be set to a number or to a tensor."""
        return self._lr.copy()

    @lr.setter
    def lr(self, value: Any) -> None:
        self._lr.assign(value if isinstance(value, lg.Tensor) else self.checked("lr", value))

    @property
    def steps(self) -> lg.Tensor:
        """How many steps have been taken."""
        return self._steps.copy()

    def checked(self, label: str, value: float, below: float = float("inf")) -> float:
        if not 0 <= value < below:
            raise ValueError(f"{type(self).__name__}: {label} must be in [0, {below}), got {value}")
        return value

    def factors(self) -> tuple[lg.Tensor, ...]:
        """The scalars that `update` needs. `steps` counts the step that is being taken."""
        raise NotImplementedError

    def update(self, value: Tile, grad: Tile, state: list[Tile], *factors: Tile) -> list[Tile]:
        """Some elements' next values and then their next state, in the tile language."""
        raise NotImplementedError

    def step(self, grads: Any) -> None:
        """Update every parameter in place, from gradients in a container like the parameters'."""
        parameters, given = self._parameters(), dict(named_tensors(grads))
        name = f"{type(self).__name__}.step"
        if missing := [key for key in parameters if key not in given]:
            raise ValueError(
                f"{name}: there is no gradient for {missing[0]!r} among {list(given)[:3]}; "
                "give the optimiser what is differentiated, such as the module itself"
            )
        if new := [key for key in parameters if key not in self.state]:
            raise ValueError(f"{name}: {new[0]} was added after the optimiser was made")
        if moved := [key for key, x in parameters.items() if x.device is not self.device]:
            raise ValueError(
                f"{name}: {moved[0]} is on {parameters[moved[0]].device}, and the optimiser on "
                f"{self.device}; move the model before you make its optimiser"
            )
        given = fitting(name, parameters, given, strict=False)
        for key, parameter in parameters.items():
            writable(f"{name}: {key}", parameter)
        self._steps += 1
        factors, block = self.factors(), self.device.target.tiles.map
        for key, parameter in parameters.items():
            flat = parameter.reshape(-1)
            state = [part.reshape(-1) for part in self.state[key].values()]
            update(flat, given[key].reshape(-1), state, factors, self.update, block)
            parameter.assign(flat.reshape(parameter.shape))  # nothing, unless `flat` is a copy
        # Or else, outside `jit`, every step would stay in the graph until a result was read.
        lg.realize(*parameters.values(), *self.state_dict().values())

    def state_dict(self) -> dict[str, lg.Tensor]:
        """`lr`, `step`, and each parameter's state as `<its name>.<the state's>`. Not copies."""
        return {"lr": self._lr, "step": self._steps, **dict(named_tensors(self.state))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state in place. Nothing changes unless the keys and shapes all match."""
        own = self.state_dict()
        for key, value in fitting("load_state_dict", own, state).items():
            own[key].assign(value)
