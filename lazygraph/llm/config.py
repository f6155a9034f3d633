"""A model's settings, with errors that name the one at fault."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

_MAX_SIZE = 1 << 24
_MAX_LAYERS = 1024
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


class ModelError(ValueError):
    """A model's files are missing or damaged, or describe something that is not supported."""


def quoted(value: Any) -> str:
    """Something from a file, fit for a one-line message."""
    return _BRIEF.repr(value)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        text = path.read_bytes()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content


class Config:
    """`spellings` has the names by which the `source` file knows settings, where they differ."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        source: str = "config.json",
        spellings: Mapping[str, str] | None = None,
    ) -> None:
        self._settings, self.source, self._spellings = settings, source, spellings or {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def updated(self, changes: Mapping[str, Any]) -> Config:
        return Config({**self._settings, **changes}, self.source, self._spellings)

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise ModelError(f"{self.source}: {self._spellings.get(name, name)} {problem}")

    def get(self, name: str, default: Any = None) -> Any:
        value = self._settings.get(name)
        return default if value is None else value

    def typed(self, name: str, kind: type, default: Any = None) -> Any:
        if not isinstance(value := self.get(name, default), kind):
            self.refuse(name, f"should be a {kind.__name__}, not {quoted(value)}")
        return value

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= _MAX_SIZE:
            self.refuse(
                name, f"should be an integer from {least} to {_MAX_SIZE}, not {quoted(value)}"
            )
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(name, f"should be a positive number, not {quoted(value)}")
        return value

    def choice(self, name: str, *supported: Any) -> Any:
        """The first is the default. Others would change the mathematics, and are refused."""
        return self.one_of(name, *supported, default=supported[0])

    def one_of(self, name: str, *supported: Any, default: Any = None) -> Any:
        if (value := self.get(name, default)) not in supported:
            self.refuse(name, f"is {quoted(value)}; supported: {', '.join(map(str, supported))}")
        return value

    def each(self, name: str, count: int, *supported: Any, default: Any = None) -> list[Any]:
        """A list with one choice for each of `count` layers."""
        values = self.typed(name, list, default)
        if len(values) != count or any(value not in supported for value in values):
            self.refuse(name, f"should name {count} layers, each {' or '.join(supported)}")
        return values


def head_dim(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def layer_count(config: Config) -> int:
    if (count := config.size("num_hidden_layers")) > _MAX_LAYERS:
        config.refuse("num_hidden_layers", f"is {count}, past the limit of {_MAX_LAYERS}")
    return count
