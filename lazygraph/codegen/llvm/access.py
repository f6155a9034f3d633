"""Loads, stores and prefetches, each in the cheapest form that its step and its mask allow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ...ir.dtypes import bool_, int32, int64
from ..emitter import Access, Register
from ..passes.prefetch import LINE
from . import strided
from .function import element_type, suffix_of, type_of, typed

if TYPE_CHECKING:
    from .emitter import LLVMEmitter


def load(emitter: LLVMEmitter, access: Access) -> Register:
    dtype, width, mask, step = access.dtype, access.width, access.mask, _constant_step(access)
    kind, suffix = type_of(dtype, width), suffix_of(dtype, width)
    if mask is not None and (mask.width == 1 or access.is_often_unused):
        return _load_if_any(emitter, access, mask)
    if mask is None and (width == 1 or step == 1):
        return emitter.register(f"load {kind}, {_pointer(emitter, access)}, align 1", dtype, width)
    if step == -1:
        return _reversed(emitter, load(emitter, _ascending(emitter, access)))
    if mask is not None and step == 1 and access.is_often_whole:
        result = emitter.variable(emitter.splat(emitter.constant(0, dtype), width))
        for case in _whole_or_not(emitter, access, mask):
            emitter.set(result, load(emitter, case))
        return emitter.get(result)
    if step and step in strided.STEPS:
        return strided.load(emitter, access, step)
    rest = "i32 1", _mask(emitter, access), f"{kind} zeroinitializer"
    if step == 1:
        name, place = f"masked.load.{suffix}.p0", _pointer(emitter, access)
    else:
        name, place = f"masked.gather.{suffix}.v{width}p0", _pointers(emitter, access)
    return emitter.intrinsic(name, dtype, width, place, *rest)


def _reversed(emitter: LLVMEmitter, value: Register) -> Register:
    return emitter.permute(value, None, list(reversed(range(value.width))))


def _ascending(emitter: LLVMEmitter, access: Access) -> Access:
    """The same elements as an access whose step is -1."""
    mask = access.mask and _reversed(emitter, access.mask)
    return replace(access, base=access.base - (access.width - 1), step=1, mask=mask)


def _whole_or_not(emitter: LLVMEmitter, access: Access, mask: Register) -> Iterator[Access]:
    """In a branch each: the access without its mask, if all lanes pass, and else with it."""
    is_whole = emitter.intrinsic(f"vector.reduce.and.v{mask.width}i1", bool_, 1, mask)
    with emitter.when(is_whole):
        yield replace(access, mask=None)
    with emitter.when(is_whole ^ True):
        yield replace(access, is_often_whole=False)


def _load_if_any(emitter: LLVMEmitter, access: Access, mask: Register) -> Register:
    """Behind a branch, which skips it if no lane is wanted."""
    result = emitter.variable(emitter.splat(emitter.constant(0, access.dtype), access.width))
    is_wanted, inner = mask, replace(access, mask=None, is_often_unused=False)
    if mask.width > 1:
        is_wanted = emitter.intrinsic(f"vector.reduce.or.v{mask.width}i1", bool_, 1, mask)
        inner = replace(inner, mask=mask)
    with emitter.when(is_wanted):
        emitter.set(result, load(emitter, inner))
    return emitter.get(result)


def store(emitter: LLVMEmitter, access: Access, value: Register) -> None:
    width, mask, step = access.width, access.mask, _constant_step(access)
    is_contiguous = width == 1 or step == 1
    if mask is not None and mask.width == 1:
        with emitter.when(mask):
            store(emitter, replace(access, mask=None), value)
    elif not is_contiguous and step == -1:
        store(emitter, _ascending(emitter, access), _reversed(emitter, value))
    elif mask is not None and is_contiguous and access.is_often_whole:
        for case in _whole_or_not(emitter, access, mask):
            store(emitter, case, value)
    elif not is_contiguous and step and step in strided.STEPS:
        strided.store(emitter, access, step, value)
    elif mask is not None or not is_contiguous:
        suffix = suffix_of(access.dtype, width)
        name = f"store.{suffix}.p0" if is_contiguous else f"scatter.{suffix}.v{width}p0"
        place = _pointer(emitter, access) if is_contiguous else _pointers(emitter, access)
        arguments = typed(value), place, "i32 1", _mask(emitter, access)
        emitter.function.call("void", f"llvm.masked.{name}", *arguments)
    elif access.is_uncached:
        _store_uncached(emitter, access, value)
    else:
        emitter.function.add(f"store {typed(value)}, {_pointer(emitter, access)}, align 1")


def _store_uncached(emitter: LLVMEmitter, access: Access, value: Register) -> None:
    """Whole lines go straight to memory, and so need not be read from it first."""
    place = _pointer(emitter, access)
    offset = emitter.register(f"ptrtoint {place} to i64", int64, 1)
    is_whole = ((offset | access.width * access.dtype.itemsize) & (LINE - 1)) == 0
    with emitter.when(is_whole):
        hint = f"align {LINE}, !nontemporal !{{i32 1}}"
        emitter.function.add(f"store {typed(value)}, {place}, {hint}")
    with emitter.when(is_whole ^ True):
        store(emitter, replace(access, is_uncached=False), value)
    emitter.function.needs_fence = True  # nothing else orders such stores


def prefetch(emitter: LLVMEmitter, access: Access, ahead: int, is_soon: bool) -> None:
    if access.width > 1 and _constant_step(access) not in (0, 1):
        return
    size, locality = access.dtype.itemsize, "i32 3" if is_soon else "i32 2"
    for offset in range(ahead, ahead + access.width * size, LINE):
        place = _pointer(emitter, access, offset // size)
        emitter.function.call("void", "llvm.prefetch.p0", place, "i32 0", locality, "i32 1")


def _constant_step(access: Access) -> int | None:
    return access.step if isinstance(access.step, int) else None


def _mask(emitter: LLVMEmitter, access: Access) -> str:
    mask = emitter.constant(True, bool_) if access.mask is None else access.mask
    return typed(emitter.splat(mask, access.width))


def _pointer(emitter: LLVMEmitter, access: Access, shift: int = 0) -> str:
    """To lane 0, or so many elements on."""
    base = access.base + shift if shift else access.base
    text = f"getelementptr {element_type(access.dtype)}, ptr {access.array.name}, {typed(base)}"
    return f"ptr {emitter.function.assign(text)}"


def _pointers(emitter: LLVMEmitter, access: Access) -> str:
    """One for each lane."""
    step = access.step
    if isinstance(step, int):
        is_narrow = abs(step) * access.width < 2**31
        step = emitter.lanes(access.width, int32 if is_narrow else int64) * step
    offsets = typed(emitter.splat(step, access.width))
    text = f"getelementptr {element_type(access.dtype)}, {_pointer(emitter, access)}, {offsets}"
    return f"<{access.width} x ptr> {emitter.function.assign(text)}"
