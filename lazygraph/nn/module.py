"""The base of all layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import lazygraph as lg

from ..tensor.jit import Watched


class Module(Watched):
    """Its weights are its tensor attributes, except those whose names start with an underscore.

    `jit` sees writes to them, and the rebinding of any attribute.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        yield prefix, self
        for name, child in vars(self).items():
            if isinstance(child, Module):
                yield from child.named_modules(f"{prefix}.{name}".lstrip("."))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _weights(self) -> dict[str, tuple[Module, str]]:
        return {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in self.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, lg.Tensor) and not name.startswith("_")
        }

    def state_dict(self) -> dict[str, lg.Tensor]:
        return {key: getattr(module, name) for key, (module, name) in self._weights().items()}

    def load_state_dict(self, state: Mapping[str, Any], assign: bool = False) -> None:
        """Copy values into the weights or, with `assign`, take them as the weights, dtype and all.

        Nothing changes unless the keys and shapes all match.
        """
        own = self.state_dict()
        for problem, keys in [("missing", own.keys() - state), ("unexpected", state.keys() - own)]:
            if keys:
                more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
                raise ValueError(
                    f"load_state_dict: {problem} weights {', '.join(sorted(keys)[:3])}{more}"
                )
        values = {key: lg.asarray(state[key], device=weight.device) for key, weight in own.items()}
        for key, weight in own.items():
            if values[key].shape != weight.shape:
                raise ValueError(
                    f"load_state_dict: {key} should have shape {weight.shape}, "
                    f"not {values[key].shape}"
                )
        for key, (module, name) in self._weights().items():
            if assign:
                setattr(module, name, values[key])
            else:
                own[key].assign(values[key])


class ModuleList(Module):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        for number, module in enumerate(modules):
            setattr(self, str(number), module)

    def __iter__(self) -> Iterator[Any]:
        return (value for name, value in vars(self).items() if name.isdecimal())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]
