"""Read a quantised weight in the tile language. Every format is decoded here, and only here."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from ... import lang
from ...ir import dtypes
from ...ir.dtypes import DType, float32, int32, uint32
from ...ir.integers import Int
from ...ir.quantization import EACH_BYTE, Bits, Encoding, Factor, Field, Plane
from ...lang import instructions, values
from ...lang.instructions import Parameter
from ...lang.values import Index, Tile


@dataclass
class Decoder:
    """Of one row, or a tile of rows, counted through the whole stack. Columns may be tiles too."""

    parameter: Parameter
    encoding: Encoding
    row: Int
    mask: Tile | None = None

    def element(self, column: Int) -> Tile:
        format = self.encoding.format
        code = self._field(format.codes, column, 1)
        if format.table:
            code = (self._translated(code.bitcast(uint32)) & 255).bitcast(int32) - format.zero
        scaled = self.factor(format.scale, column) * code.astype(float32)
        return scaled + self.factor(format.minimum, column) if format.minimum else scaled

    def factor(self, factor: Factor, column: Int) -> Tile:
        """The scale or the minimum of a column's group."""
        stored = self._load(factor.plane, column, 0, factor.dtype)
        value = _power_of_two(stored) if factor.dtype == dtypes.uint8 else stored.astype(float32)
        value = value if factor.sign > 0 else -value
        if factor.field is None:
            return value
        return value * self._field(factor.field, column, self.encoding.format.group).astype(float32)

    def quad(self, column: Int) -> Tile:
        """A word with the codes of four columns, from a multiple of four, each in a byte."""
        format, parts, low = self.encoding.format, [], 0
        for bits in format.codes.parts:
            byte, shift = bits.locate(column % format.block)
            _, next_shift = bits.locate(column % format.block + 1)
            word = self._load(bits.plane, column, byte - byte % 4, uint32)
            word = _shifted(word, shift + byte % 4 * 8)
            if next_shift != shift:  # they are neighbouring bits, and this spreads them out
                word = (word & 15) * 0x204081
            part = word if bits.width == 8 else word & (((1 << bits.width) - 1) * EACH_BYTE)
            parts.append(part << low if low else part)
            low += bits.width
        return self._translated(reduce(operator.or_, parts))

    def _translated(self, codes: Tile) -> Tile:
        """Where the format has a table, its values plus the format's zero."""
        format = self.encoding.format
        if not format.table:
            return codes
        word, table = codes.value, tuple(entry + format.zero for entry in format.table)
        return values.emit(instructions.Translate(word.axes, word.dtype, word, table))

    def sums(self, column: Int) -> Tile:
        """Of a column's group, in rounded inputs."""
        format = self.encoding.format
        assert format.sums is not None
        dtype = float32 if format.sums.zero is None else int32
        group = column % format.block // format.group
        return self._load(format.sums.plane, column, group * dtype.itemsize, dtype)

    def stream(self, column: Int) -> Tile:
        """The byte that is as far through the rows' panel as the column is through a row."""
        encoding, format = self.encoding, self.encoding.format
        share = format.nbytes * encoding.panel * format.group // format.block
        groups = self.row // encoding.panel * (encoding.shape[-1] // format.group)
        address = (groups + column // format.group) * share
        return values.load(self.parameter, dtypes.uint8, address, None)

    def _field(self, field: Field, column: Int, every: int) -> Tile:
        """A column's integer, where there is one for `every` so many columns."""
        parts, low = [], 0
        for bits in field.parts:
            part = self._word(bits, column, every) & ((1 << bits.width) - 1)
            parts.append(part << low if low else part)
            low += bits.width
        whole = reduce(operator.or_, parts).bitcast(int32)
        if field.is_signed:
            return whole << (32 - low) >> (32 - low)  # extends the sign
        return whole - field.zero if field.zero else whole

    def _word(self, bits: Bits, column: Int, every: int) -> Tile:
        """A word whose lowest bits are the wanted ones."""
        byte, shift = bits.locate(column % self.encoding.format.block // every)
        size = bits.plane.unit if self.encoding.panel > 1 else 1  # so that vectors are contiguous
        word = self._load(bits.plane, column, byte - byte % size, dtypes.unsigned(size))
        return _shifted(word.astype(uint32), shift + byte % size * 8)

    def _load(self, plane: Plane, column: Int, byte: Int, dtype: DType) -> Tile:
        encoding, steps = self.encoding, self.encoding.steps(plane)
        address = steps.start + self.row // encoding.panel * steps.panel
        address += column // encoding.format.block * steps.block
        if encoding.panel > 1:
            byte = byte // plane.unit * steps.unit + self.row % encoding.panel * steps.row
        return values.load(self.parameter, dtype, (address + byte) // dtype.itemsize, self.mask)


class Operand(NamedTuple):
    """Of a product: its rows, and the column that goes along the product's depth."""

    decoder: Decoder
    column: Int


def _shifted(word: Tile, shift: Int) -> Tile:
    return word if shift == 0 else word >> (Index(shift).astype(uint32) & 31)


def _power_of_two(exponent: Tile) -> Tile:
    """`2 ** (exponent - 128)`, of which the two least are subnormal."""
    wide = exponent.astype(uint32)
    return lang.where(wide < 2, 0x200000 << wide, (wide - 1) << 23).bitcast(float32)
