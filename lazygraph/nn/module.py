"""The base of all layers, and the containers of layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import lazygraph as lg

from ..ir import dtypes
from ..runtime.device import Device
from ..tensor.core.writing import writable
from ..tensor.jit.watching import Switch, Watched

T = TypeVar("T")


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Slot(NamedTuple):
    """An attribute that holds a tensor."""

    key: str
    module: Module
    name: str
    tensor: lg.Tensor

    @property
    def place(self) -> tuple[int, str]:
        return id(self.module), self.name

    @property
    def is_buffer(self) -> bool:
        return self.name in self.module._buffers

    @property
    def is_parameter(self) -> bool:
        return not (self.is_buffer or self.name.startswith("_"))

    @property
    def is_saved(self) -> bool:
        return self.is_parameter or self.module._buffers.get(self.name, False)


class Module(Watched):
    """A layer. Its tensors are parameters, except buffers and names that start with `_`.

    `jit` sees writes to them, and the rebinding of any attribute.
    """

    training = Switch(default=True)
    _buffers: Mapping[str, bool] = {}  # whether each belongs in the state dict

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __repr__(self) -> str:
        entries = [
            f"{name}: {value.dtype}{list(value.shape)}"
            if isinstance(value, lg.Tensor)
            else f"{name}: {value!r}".replace("\n", "\n  ")
            for name, value in vars(self).items()
            if value is not None and not name.startswith("_")
        ]
        has_children = any(True for _ in self.children())
        body = "\n  " + "\n  ".join(entries) + "\n" if has_children else ", ".join(entries)
        return f"{type(self).__name__}({body})"

    # Layers

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Those in plain containers count too, unless one is a layer that this is a part of."""
        for name, layer, is_listed in _held(self):
            if is_listed and _leads_to(layer, self, through_lists=True):
                if _leads_to(layer, self):
                    continue
                if not _leads_to(self, layer):
                    raise ValueError(
                        f"{type(self).__name__}.{name} and its owner each list the other; "
                        "start the name of the list that holds the parent with _"
                    )
            yield name, layer

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This one and all within it. A shared layer comes once, under its first name."""
        return _once(self._paths(prefix))

    def _paths(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        yield prefix, self
        for name, child in self.named_children():
            yield from child._paths(f"{prefix}.{name}".lstrip("."))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def apply(self, function: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = bool(mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    # Tensors

    def register_buffer(self, name: str, tensor: lg.Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. Only a persistent buffer is in the state dict."""
        # Past `Watched`, or else making any layer with a buffer would discard every capture.
        vars(self)["_buffers"] = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    def _slots(self) -> list[_Slot]:
        return [
            _Slot(f"{prefix}.{name}".lstrip("."), module, name, value)
            for prefix, module in self._paths()
            for name, value in vars(module).items()
            if isinstance(value, lg.Tensor)
        ]

    def named_parameters(self, remove_duplicate: bool = True) -> Iterator[tuple[str, lg.Tensor]]:
        """A tied weight comes once, under its first name."""
        return _named((slot for slot in self._slots() if slot.is_parameter), remove_duplicate)

    def parameters(self) -> Iterator[lg.Tensor]:
        return (tensor for _, tensor in self.named_parameters())

    def named_buffers(self, remove_duplicate: bool = True) -> Iterator[tuple[str, lg.Tensor]]:
        return _named((slot for slot in self._slots() if slot.is_buffer), remove_duplicate)

    def buffers(self) -> Iterator[lg.Tensor]:
        return (tensor for _, tensor in self.named_buffers())

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move every tensor, and cast those that are real. Either argument may come alone."""
        if dtype is None and not isinstance(device, str | Device | None):
            device, dtype = None, device
        if dtype is not None and dtypes.as_dtype(dtype) not in dtypes.FLOATS:
            raise TypeError(f"to: expected a real dtype, got {dtype}")
        slots = self._slots()
        converted = {id(slot.tensor): _converted(slot.tensor, device, dtype) for slot in slots}
        for slot in slots:
            setattr(slot.module, slot.name, converted[id(slot.tensor)])
        return self

    def pack(self) -> Self:
        """Lay out the weights of linear and convolution layers for inference, as `lg.pack` does."""
        for child in self.children():
            child.pack()
        return self

    def state_dict(self) -> dict[str, lg.Tensor]:
        """The parameters and persistent buffers themselves, not copies."""
        return {slot.key: slot.tensor for slot in self._slots() if slot.is_saved}

    def load_state_dict(
        self, state: Mapping[str, Any], assign: bool = False, *, strict: bool = True
    ) -> IncompatibleKeys:
        """Copy values into the weights or, with `assign`, take them as the weights, dtype and all.

        Nothing changes unless the shapes all match and, if `strict`, the keys too.
        """
        saved = [slot for slot in self._slots() if slot.is_saved]
        # A layer that has several names need come under only one.
        given = {slot.place for slot in saved if isinstance(state, Mapping) and slot.key in state}
        own = {s.key: s.tensor for s in saved if s.place not in given or s.key in state}
        values = fitting("load_state_dict", own, state, strict)
        for key in () if assign else values:
            writable(f"load_state_dict: {key}", own[key])
        for slot in self._slots():
            if slot.key in values and assign:
                setattr(slot.module, slot.name, values[slot.key])
            elif slot.key in values:
                slot.tensor.assign(values[slot.key])
        return IncompatibleKeys(sorted(own.keys() - state), sorted(state.keys() - own))


def _held(module: Module) -> Iterator[tuple[str, Module, bool]]:
    """Each layer that its attributes hold, with whether that is within a list, tuple or dict."""
    for name, value in vars(module).items():
        if isinstance(value, Module):
            yield name, value, False
        elif not name.startswith("_"):
            yield from ((path, layer, True) for path, layer in _listed(name, value, ()))


def _listed(name: str, value: Any, around: tuple[int, ...]) -> Iterator[tuple[str, Module]]:
    if isinstance(value, Module):
        yield name, value
    elif isinstance(value, list | tuple | dict) and id(value) not in around:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Module | list | tuple | dict):
                yield from _listed(f"{name}.{key}", item, (*around, id(value)))


def _leads_to(start: Module, goal: Module, through_lists: bool = False) -> bool:
    seen, pending = set(), [start]
    while pending and pending[-1] is not goal:
        if id(module := pending.pop()) not in seen:
            seen.add(id(module))
            pending += [x for _, x, is_listed in _held(module) if through_lists or not is_listed]
    return bool(pending)


def _named(slots: Iterable[_Slot], remove_duplicate: bool) -> Iterator[tuple[str, lg.Tensor]]:
    pairs = ((slot.key, slot.tensor) for slot in slots)
    return _once(pairs) if remove_duplicate else pairs


def _once(named: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    seen: set[int] = set()
    for name, value in named:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


def _converted(x: lg.Tensor, device: Any, dtype: Any) -> lg.Tensor:
    if dtype is not None and x.dtype in dtypes.FLOATS:
        x = x.astype(dtype, copy=False)
    return x if device is None else lg.asarray(x, device=device)


def fitting(
    name: str, own: Mapping[str, lg.Tensor], given: Mapping[str, Any], strict: bool = True
) -> dict[str, lg.Tensor]:
    """The given values as tensors beside their namesakes, once keys and shapes are checked."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{name}: expected a dict of tensors, as lg.load gives, got {type(given).__name__}"
        )
    for problem, keys in [("missing", own.keys() - given), ("unexpected", given.keys() - own)]:
        if keys and strict:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ValueError(f"{name}: {problem} weights {', '.join(sorted(keys)[:3])}{more}")
    values = {key: lg.asarray(given[key], device=own[key].device) for key in own if key in given}
    for key, value in values.items():
        if value.shape != own[key].shape:
            raise ValueError(f"{name}: {key} should have shape {own[key].shape}, not {value.shape}")
    return values


class ModuleList(Module):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        for number, module in enumerate(modules):
            self._add(str(number), module)

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        Watched.version += 1  # a capture that went through the list is out of date
        for number, module in enumerate(list(modules), len(self)):
            self._add(str(number), module)
        return self

    def _add(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__}: expected Modules, got {type(module).__name__}")
        setattr(self, name, module)

    def __iter__(self) -> Iterator[Any]:
        return self.children()

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self._add(list(self.named_children())[index][0], module)


class Sequential(ModuleList):
    """Its layers one after another. They are numbered, unless they come as one dict."""

    def __init__(self, *layers: Any) -> None:
        is_named = len(layers) == 1 and isinstance(layers[0], Mapping)
        for name, layer in layers[0].items() if is_named else enumerate(layers):
            self._add(str(name), layer)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self.named_children())[index]))
        return super().__getitem__(index)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


def layer_of(name: str, function: Callable[..., lg.Tensor], inputs: int = 1) -> type[Module]:
    """A layer that is made with a function's later arguments, and called with its first ones."""
    later = list(inspect.signature(function).parameters.values())[inputs:]
    signature = inspect.Signature([option for option in later if option.name != "training"])

    class Layer(Module):
        __signature__ = signature

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            try:
                options = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from None
            options.apply_defaults()
            for key, value in options.arguments.items():
                if isinstance(value, lg.Tensor):
                    self.register_buffer(key, value)
                else:
                    setattr(self, key, value)

        def forward(self, *tensors: Any) -> Any:
            return function(*tensors, **{key.name: getattr(self, key.name) for key in later})

    Layer.__name__ = Layer.__qualname__ = name
    Layer.__module__, Layer.__doc__ = function.__module__, function.__doc__
    return Layer
