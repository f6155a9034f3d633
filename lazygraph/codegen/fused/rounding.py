"""Products of bytes: rounding the left operand to them in blocks, and multiplying it so."""

from __future__ import annotations

from ... import lang
from ...ir import dtypes, integers
from ...ir.dtypes import float32, int32
from ...ir.integers import Int
from ...ir.quantization import EACH_BYTE, Encoding, Plane
from ...ir.scalar import Math
from ...lang import functions, instructions, values
from ...lang.axes import Axes, Axis, union
from ...lang.builder import builder
from ...lang.control import as_axis
from ...lang.instructions import Parameter
from ...lang.values import Index, Tile
from .decoding import Operand

_TO_INTEGER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
_LEAST_PEAK = dtypes.to_bits(2.0**-100, float32)  # so that its inverse is finite


def _coarser(axis: Axis, every: int) -> Index:
    """An axis with a position for each so many of another's."""
    coarse = Axis(axis.start // every, axis.stop // every, axis.extent // every)
    return Index(builder().declare(coarse).expr)


def store_rounded(
    parameter: Parameter, encoding: Encoding, position: Int, tile: Tile, columns: Axis
) -> None:
    """Store the elements at these positions, which are whole blocks along `columns`."""
    format = encoding.format
    blocks = _coarser(columns, format.block)
    groups, within = lang.span(format.block // format.group), lang.span(format.group)
    column = blocks * format.block + groups * format.group + within
    if columns not in tile.value.axes:  # it is the same all along, but must have the axis
        tile = lang.where(Index(columns.expr) >= 0, tile, tile)
    x = lang.take(tile, Index(columns.expr), column)
    position = integers.substitute(position, {columns: column.index}.get)

    def store(plane: Plane, at: Int, value: Tile) -> None:
        start = encoding.steps(plane).start // value.dtype.itemsize
        values.store(parameter, start + at, value.value, None, value.value.axes)

    # Magnitudes are in the order of their bits, with NaN last.
    peak = lang.maximum(lang.max(x.bitcast(int32) & 0x7FFFFFFF, groups, within), _LEAST_PEAK)
    scale = peak.bitcast(float32) * (1 / 127)
    rounded = lang.fma(x, 1 / scale, _TO_INTEGER).bitcast(int32)
    codes = rounded - dtypes.to_bits(_TO_INTEGER, float32)
    store(format.codes.parts[0].plane, position, codes.astype(dtypes.int8))
    store(format.scale.plane, position // format.block, scale)
    if format.sums:
        total, zero = functions.reduce(Math.ADD, codes, within), format.sums.zero
        summed = total.astype(float32) * scale if zero is None else total * -zero
        store(format.sums.plane, position // format.group, summed)


def _sum_of_quads(signed: Tile, unsigned: Tile, quads: Index) -> Tile:
    axes = union([unsigned.value.axes, signed.value.axes])
    products = values.emit(instructions.Quads(axes, int32, signed.value, unsigned.value))
    return functions.reduce(Math.ADD, products, quads)


def byte_dot(left: Operand, right: Operand, axes: Axes, depth: Axis, initial: Tile | int) -> Tile:
    """The product of rounded inputs, on the left, and quantised weights."""
    inputs, weights = left.decoder, right.decoder
    format = weights.encoding.format
    groups, quads = _coarser(depth, format.group), lang.span(format.group // 4)
    first = {depth: (groups * format.group).index}
    here, there = (integers.substitute(side.column, first.get) for side in (left, right))
    words = inputs.quad(here + quads.index * 4), weights.quad(there + quads.index * 4)
    scales = inputs.factor(inputs.encoding.format.scale, here), weights.factor(format.scale, there)
    minimum = weights.factor(format.minimum, there) if format.minimum else None
    if not inputs.encoding.format.sums:  # many threads share the groups, and each sums its own
        ones = Tile(values.as_value(EACH_BYTE, dtypes.uint32))
        sums, whole = (_sum_of_quads(words[0], other, quads) for other in (ones, words[1]))
        whole = (whole - sums * format.zero if format.zero else whole).astype(float32) * scales[1]
        whole = whole if minimum is None else lang.fma(sums.astype(float32), minimum, whole)
        return lang.sum(whole * scales[0], groups) + initial
    product = instructions.ByteDot(
        axes,
        float32,
        left=words[0].value,
        right=words[1].value,
        initial=values.as_value(initial, float32),
        depth=as_axis(groups),
        quads=as_axis(quads),
        period=format.block // format.group,
        bits=format.bits,
        left_scale=scales[0].value,
        right_scale=scales[1].value,
        sums=inputs.sums(here).value,
        minimum=None if minimum is None else minimum.value,
        stream=weights.stream(there).value,
    )
    return values.emit(product)
