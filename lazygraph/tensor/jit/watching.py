"""Objects whose attributes `jit` sees change, such as layers and optimisers."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.storage import tracing
from .names import is_rebound


class Watched:
    """Rebinding an attribute of any of these discards all captures: one counter guards them."""

    version: ClassVar[int] = 0

    def __setattr__(self, name: str, value: Any) -> None:
        is_switch = isinstance(getattr(type(self), name, None), Switch)
        # A new attribute is no rebinding, or else making any object would discard every capture.
        if not is_switch and is_rebound(getattr(self, name, value), value):
            Watched.version += 1
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        Watched.version += 1
        super().__delattr__(name)


class Switch:
    """An attribute that goes back and forth, as `training` does, and so discards no capture.

    Instead a capture is replayed only while the switches that it used are as it found them.
    """

    flips: ClassVar[int] = 0  # While this stands still, no switch has changed.

    def __init__(self, default: bool) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        value = vars(instance).get(self.name, self.default)
        if tracing.trace is not None:
            uses, key = tracing.trace.switches, (id(instance), self.name)
            if key not in uses or uses[key].owner() is not instance:  # an id can be reused
                uses[key] = SwitchUse(weakref.ref(instance), self.name, found=value)
        return value

    def __set__(self, instance: Any, value: bool) -> None:
        Switch.flips += self.__get__(instance) != value
        vars(instance)[self.name] = value
        if tracing.trace is not None:
            tracing.trace.switches[id(instance), self.name].left = value

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, self.default)


@dataclass
class SwitchUse:
    """What a traced function did with one object's switch."""

    owner: weakref.ref[Any]  # weak, so that a capture keeps no layer alive
    name: str
    found: bool
    left: bool | None = None  # if the function set it


class Switches:
    """Those of one capture: where they must be before a replay, and where it leaves them."""

    def __init__(self, uses: Iterable[SwitchUse]) -> None:
        self._uses = list(uses)
        self._changes = [use for use in self._uses if use.left not in (None, use.found)]
        self._checked_at, self._matched = -1, False

    def match(self) -> bool:
        if self._checked_at != Switch.flips:
            self._checked_at = Switch.flips
            self._matched = all(
                getattr(use.owner(), use.name, use.found) == use.found for use in self._uses
            )
        return self._matched

    def leave(self) -> None:
        for use in self._changes:
            if (owner := use.owner()) is not None:
                setattr(owner, use.name, use.left)
