"""The GGUF container: a header of typed settings and of tensors' places, and then their data."""

from __future__ import annotations

import math
import mmap
import re
import struct
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

import lazygraph as lg

from ...config import Config, ModelError, quoted, reading
from ..stored import FORMATS, Stored, Weights, mapped

_MAX_ENTRIES = 1 << 16  # settings, or tensors
_MAX_ELEMENTS = 1 << 23  # of all the arrays in a header
_MAX_HEADER_BYTES = 1 << 28
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd"))  # struct's codes
_FLOATS = {"f32": lg.float32, "f16": lg.float16, "bf16": lg.bfloat16}
_TENSOR_TYPES = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 9: "q8_1",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 15: "q8_k", 16: "iq2_xxs",
    17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s", 20: "iq4_nl", 21: "iq3_s", 22: "iq2_s",
    23: "iq4_xs", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 29: "iq1_m", 30: "bf16",
    34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4", 41: "q1_0", 42: "q2_0", 43: "f8_e4m3",
}  # fmt: skip


class Contents(NamedTuple):
    metadata: Config
    tensors: Weights


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str
    offset: int  # from the start of the data


def parts(name: str) -> list[str]:
    """The names of all the files that this one was split with, in order."""
    if not (match := _PART.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{at + 1:05}-of-{match[2]}.gguf" for at in range(int(match[2]))]


def read(path: Path) -> Contents:
    files = [_read_one(path.with_name(name)) for name in parts(path.name)]
    metadata = files[0].metadata
    if (count := metadata.size("split.count", 1, least=0)) > 1 and count != len(files):
        metadata.refuse("split.count", f"is {count}, so its name should end -of-{count:05}.gguf")
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    if len(tensors) != sum(len(file.tensors) for file in files):
        raise ModelError(f"{path}: two of its parts hold the same tensor")
    return Contents(metadata, tensors)


def _read_one(path: Path) -> Contents:
    with reading(path), path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(path, data).contents()


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at = path, data, 4
        self.end = min(len(data), _MAX_HEADER_BYTES)
        self.elements_left = _MAX_ELEMENTS

    def fail(self, problem: str) -> NoReturn:
        raise ModelError(f"{self.path}: {problem}")

    def overrun(self) -> NoReturn:
        if self.end < len(self.data):
            self.fail(f"the header runs past the limit of {_MAX_HEADER_BYTES} bytes")
        self.fail("truncated or damaged: the header runs past the end of the file")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self.at
        self.at += count * struct.calcsize("<" + code)
        if self.at > self.end:
            self.overrun()
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, code: str, what: str, limit: int) -> int:
        if (count := self.number(code)) > limit:
            self.fail(f"the header claims {count} {what}, past the limit of {limit}")
        return count

    def strings(self, count: int) -> list[str]:
        """A vocabulary has half a million, so this loop calls nothing of ours."""
        data, at, end, found = self.data, self.at, self.end, []
        length_at = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = at + 8
            if start > end or (at := start + length_at(data, at)[0]) > end:
                self.overrun()
            found.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        return found

    def setting(self) -> tuple[str, Any]:
        (key,), kind = self.strings(1), self.number("I")
        if kind != _ARRAY:
            return key, self.values(key, kind, 1)[0]
        kind = self.number("I")
        count = self.count("Q", f"elements in {quoted(key)}", self.elements_left)
        self.elements_left -= count
        return key, self.values(key, kind, count)

    def values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _SCALARS:
            self.fail(f"{quoted(key)} has values of type {kind}, which is not supported")
        return list(self.numbers(_SCALARS[kind], count))

    def entry(self) -> _Entry:
        (name,) = self.strings(1)
        shape = self.numbers("Q", self.count("I", f"axes in {quoted(name)}", 4))[::-1]
        kind, offset = self.number("I"), self.number("Q")
        if not shape or 0 in shape:
            self.fail(f"{quoted(name)} is empty")
        return _Entry(name, shape, _TENSOR_TYPES.get(kind, f"number {kind}"), offset)

    def contents(self) -> Contents:
        if (version := self.number("I")) not in (2, 3):
            self.fail(f"its version is {version}; supported: 2 and 3, little-endian")
        tensor_count = self.count("Q", "tensors", _MAX_ENTRIES)
        setting_count = self.count("Q", "settings", _MAX_ENTRIES)
        settings = dict(self.setting() for _ in range(setting_count))
        entries = {entry.name: entry for entry in (self.entry() for _ in range(tensor_count))}
        if (len(settings), len(entries)) != (setting_count, tensor_count):
            self.fail("a setting or a tensor appears twice")
        metadata = Config(settings, str(self.path))
        start = self.at + -self.at % metadata.size("general.alignment", 32)
        tensors, used = {}, 0
        for entry in sorted(entries.values(), key=lambda entry: entry.offset):
            if entry.offset < used:
                self.fail(f"{quoted(entry.name)} overlaps the tensor before it")
            shape, dtype = self.array_of(entry)
            used = entry.offset + math.prod(shape) * dtype.itemsize
            if start + used > len(self.data):
                self.fail(
                    f"truncated: {quoted(entry.name)} ends at byte {start + used}, "
                    f"and the file at {len(self.data)}"
                )
            read = partial(mapped, self.path, start + entry.offset, shape, dtype)
            format = None if entry.kind in _FLOATS else entry.kind
            tensors[entry.name] = Stored(entry.shape, read, format)
        return Contents(metadata, tensors)

    def array_of(self, entry: _Entry) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and type of a tensor's data."""
        if entry.kind in _FLOATS:
            return entry.shape, _FLOATS[entry.kind]
        if entry.kind not in FORMATS:
            supported = ", ".join([*_FLOATS, *FORMATS]).upper()
            self.fail(f"{quoted(entry.name)} has type {entry.kind.upper()}; supported: {supported}")
        (*outer, columns), block = entry.shape, FORMATS[entry.kind]
        if columns % block.elements or not outer:
            self.fail(f"{quoted(entry.name)} is not rows of whole {entry.kind.upper()} blocks")
        return (*outer, columns // block.elements * block.nbytes), lg.uint8
