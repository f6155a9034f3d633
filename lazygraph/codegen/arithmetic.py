"""NumPy's meaning of each operation, in machine instructions."""

from __future__ import annotations

from ..ir import dtypes
from ..ir.dtypes import DType, bfloat16, bool_, float32, float64, int32, uint16, uint32
from ..ir.scalar import COMPARISONS, ROUNDINGS, Math
from . import transcendental
from .emitter import Register, machine_type
from .transcendental import copy_sign

_ON_BOOLS = {Math.ADD: Math.OR, Math.MAX: Math.OR, Math.MUL: Math.AND, Math.MIN: Math.AND}


def compute(op: Math, operands: list[Register], given: DType, result: DType) -> Register:
    """`given` is the dtype of the last operand, which a register of half floats does not tell."""
    first = operands[0]
    if op is Math.CAST:
        return cast(first, given, result)
    if op is Math.BITCAST:
        return first.view(machine_type(result))
    if op is Math.WHERE:
        return first.select(*operands[1:])
    if given in dtypes.HALVES:
        widened = [_widen(operand, given) for operand in operands]
        wide = compute(op, widened, float32, dtypes.accumulator(result))
        return wide if op in COMPARISONS else _narrow(wide, given)
    if given == bool_:
        return _on_bools(op, operands)
    if op in (Math.MAX, Math.MIN):
        wins = first > operands[1] if op is Math.MAX else first < operands[1]
        return (wins | (first != first) if given in dtypes.FLOATS else wins).select(*operands)
    return (_on_floats if given in dtypes.FLOATS else _on_integers)(op, operands)


def _on_bools(op: Math, operands: list[Register]) -> Register:
    first = operands[0]
    if op is Math.NOT:
        return first ^ True
    if op is Math.ABS or op in ROUNDINGS:
        return first
    if op in COMPARISONS:
        operands = [operand.to(dtypes.uint8) for operand in operands]
    return first.emitter.apply(_ON_BOOLS.get(op, op), *operands)


def _on_integers(op: Math, operands: list[Register]) -> Register:
    a, b = operands[0], operands[-1]
    signed, bits = a.dtype in dtypes.SIGNED, 8 * a.dtype.itemsize
    match op:
        case Math.NEG:
            return 0 - a
        case Math.NOT:
            return a ^ -1
        case Math.ABS:
            return (a < 0).select(0 - a, a) if signed else a
        case Math.SHL | Math.SHR:
            inside = b.view(dtypes.unsigned(a.dtype.itemsize)) < bits
            if signed and op is Math.SHR:
                return a >> inside.select(b, bits - 1)
            return inside.select(a.emitter.apply(op, a, b & (bits - 1)), 0)
        case Math.FLOORDIV | Math.MOD:
            # The machine traps on a divisor of 0, and of -1 under the least integer.
            unsafe = (b == 0) | (b == -1) if signed else b == 0
            safe = unsafe.select(1, b)
            remainder = a % safe
            if not signed:
                return remainder if op is Math.MOD else unsafe.select(0, a / safe)
            crossed = (remainder != 0) & ((remainder ^ b) < 0)
            if op is Math.MOD:
                return crossed.select(remainder + b, remainder)
            return unsafe.select(a * b, a / safe - crossed.to(a.dtype))
        case Math.POW:
            return _integer_power(a, b)
    return a if op in ROUNDINGS else a.emitter.apply(op, *operands)


def _integer_power(base: Register, exponent: Register) -> Register:
    """A negative exponent, which only a custom kernel can have, gives the truncated power."""
    emitter, width = base.emitter, max(base.width, exponent.width)
    result = emitter.variable(emitter.splat(emitter.constant(1, base.dtype), width))
    square = emitter.variable(base)
    with emitter.loop(emitter.constant(8 * base.dtype.itemsize, int32)) as bit:
        so_far, factor = emitter.get(result), emitter.get(square)
        wanted = ((exponent >> bit.to(base.dtype)) & 1) != 0
        emitter.set(result, wanted.select(so_far * factor, so_far))
        emitter.set(square, factor * factor)
    power = emitter.get(result)
    if base.dtype in dtypes.UNSIGNED:
        return power
    return ((exponent < 0) & (base != 1) & (base != -1)).select(0, power)


def _function(op: Math, *operands: Register) -> Register:
    """The back end's own, or else ours. Its MOD is C's."""
    emitter, dtype = operands[0].emitter, operands[0].dtype
    if emitter.has(op, dtype):
        return emitter.apply(op, *operands)
    return transcendental.FUNCTIONS[op, dtype](*operands)


def _on_floats(op: Math, operands: list[Register]) -> Register:
    a, b = operands[0], operands[-1]
    if op not in (Math.FLOORDIV, Math.MOD):
        return _function(op, *operands)
    remainder, zero = _function(Math.MOD, a, b), a.emitter.constant(0, a.dtype)
    crossed = (remainder != 0) & ((remainder < 0) ^ (b < 0))
    if op is Math.MOD:
        return (remainder == 0).select(copy_sign(zero, b), crossed.select(remainder + b, remainder))
    nearly = (a - remainder) / b - crossed.to(a.dtype)  # an integer, but for rounding
    below = nearly.call(Math.FLOOR)
    quotient = (nearly - below > 0.5).select(below + 1.0, below)
    return (b == 0).select(a / b, (quotient == 0).select(copy_sign(zero, a / b), quotient))


def cast(value: Register, given: DType, wanted: DType) -> Register:
    if given == wanted:
        return value
    if given in dtypes.HALVES:
        return cast(_widen(value, given), float32, wanted)
    if wanted == bool_:
        return value != 0
    if wanted in dtypes.HALVES:
        return _narrow(_round_to_odd(value), wanted)
    if given in dtypes.FLOATS and wanted in dtypes.INTEGERS - {dtypes.uint64, int32}:
        value = value.to(int32 if wanted.itemsize < 4 else dtypes.int64)  # then wrap, as NumPy does
    return value.to(wanted)


def _round_to_odd(value: Register) -> Register:
    """A float32 that rounds to a half type just as the value itself does."""
    if value.dtype in dtypes.INTEGERS and value.dtype.itemsize >= 4:
        size = abs(value.to(float32))
        for dropped in range(14, 8 * value.dtype.itemsize - 10, 14):  # 11 to 24 bits remain
            low = (1 << dropped) - 1
            odd = (value | ((value & low) + low)) & ~low
            value = (size >= 2.0 ** (dropped + 10)).select(odd, value)
    nearest = value.to(float32)
    if value.dtype != float64:
        return nearest
    back = nearest.to(float64)
    overshot = back.call(Math.ABS) > value.call(Math.ABS)
    return ((nearest.view(uint32) - overshot.to(uint32)) | (back != value).to(uint32)).view(float32)


def _widen(bits: Register, dtype: DType) -> Register:
    if dtype == bfloat16:
        return (bits.to(uint32) << 16).view(float32)
    if bits.emitter.has(Math.CAST, dtype):
        return bits.emitter.widen_half(bits, dtype)
    word = bits.to(uint32)
    size = word & 0x7FFF
    normal = (size << 13) + ((127 - 15) << 23)
    subnormal = (size.view(int32).to(float32) * 2.0**-24).view(uint32)
    large = (size < 0x7C00).select(normal, normal | 0x7F800000)
    magnitude = (size < 0x400).select(subnormal, large)
    return (magnitude | ((word & 0x8000) << 16)).view(float32)


def _narrow(value: Register, dtype: DType) -> Register:
    """Round to nearest, ties to even."""
    if value.emitter.has(Math.CAST, dtype):
        return value.emitter.narrow_half(value, dtype)
    word = value.view(uint32)
    if dtype == bfloat16:
        rounded = word + ((word >> 16) & 1) + 0x7FFF
        return ((value != value).select(word | 0x400000, rounded) >> 16).to(uint16)
    size = value.call(Math.ABS)
    bits = size.view(uint32)
    normal = (bits + ((bits >> 13) & 1) + (0xFFF - ((127 - 15) << 23))) >> 13
    subnormal = (size + 0.5).view(uint32) - 0x3F000000  # the addition rounds to units of 2**-24
    finite = (size < 2.0**-14).select(subnormal, (size < 65536.0).select(normal, 0x7C00))
    return ((value != value).select(0x7E00, finite) | ((word >> 16) & 0x8000)).to(uint16)
