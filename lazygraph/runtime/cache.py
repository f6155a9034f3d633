"""Bounded caches: of objects in memory, and of code on disk."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from ..settings import settings

T = TypeVar("T")
_MAX_FILES, _MAX_BYTES = 32, 4 << 20  # in each of 256 folders


def _digest(*packages: str) -> str:
    root = Path(__file__).parents[1]
    files = sorted(path for name in packages for path in (root / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


# For keys. It is taken on import, since the files may be upgraded while this process runs.
COMPILER = _digest("ir", "lang", "codegen")


class Recent(Generic[T]):
    """The values that were used last, up to a total weight."""

    def __init__(self, limit: int) -> None:
        self._limit, self._weight = limit, 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T], weight: int = 1) -> T:
        entry = self._entries.pop(key, None)
        if entry is None:
            entry = make(), weight
            self._weight += weight
            while self._weight > self._limit and self._entries:
                self._weight -= self._entries.popitem(last=False)[1][1]
        self._entries[key] = entry
        return entry[0]

    def clear(self) -> None:
        self._entries.clear()
        self._weight = 0


def on_disk(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, remembered between processes. A damaged entry is made again."""
    import platformdirs

    name = hashlib.sha256(key.encode()).hexdigest()
    path = Path(settings.cache or platformdirs.user_cache_dir("lazygraph"), "code", name[:2], name)
    with suppress(OSError):
        saved = path.read_bytes()
        if saved[:32] == _checksum(name, saved[32:]):
            with suppress(OSError):  # it may be read-only
                os.utime(path)
            return saved[32:]
    content = make()
    with suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_checksum(name, content) + content)
        os.replace(file.name, path)
        _trim(path.parent)
    return content


def _trim(folder: Path) -> None:
    """Keep the files that were used last, and the very last whatever its size."""
    total = 0
    for newer, path in enumerate(sorted(folder.iterdir(), key=os.path.getmtime, reverse=True)):
        total += path.stat().st_size
        if newer >= _MAX_FILES or (newer and total > _MAX_BYTES):
            path.unlink()


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
