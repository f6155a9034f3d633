"""A model's settings, with errors that name the one at fault."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

_MAX_SIZE = 1 << 24


class ModelError(ValueError):
    """A model's files are missing or damaged, or describe something that is not supported."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content


class Config:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def get(self, name: str, default: Any = None) -> Any:
        value = self._settings.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value <= _MAX_SIZE:
            raise ModelError(
                f"config.json: {name} should be an integer from 1 to {_MAX_SIZE}, not {value!r}"
            )
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not value > 0:
            raise ModelError(f"config.json: {name} should be a positive number, not {value!r}")
        return value

    def choice(self, name: str, *supported: Any) -> Any:
        """The first is the default. Others would change the mathematics, and are refused."""
        value = self.get(name, supported[0])
        if value not in supported:
            raise ModelError(
                f"config.json: {name} is {value!r}; supported: {', '.join(map(str, supported))}"
            )
        return value
