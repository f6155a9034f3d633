"""The Tensor class: a view of a storage. Most methods are functions of the modules beside this."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from ..errors import TraceError
from ..ir import dtypes, integers
from ..ir.dtypes import DType
from ..ir.quantization import Encoding
from ..ir.scalar import Math, Operators
from ..ir.symbol import wrap
from ..ir.uop import Op, UOp
from ..ir.view import Shape, View
from ..runtime.device import Device
from .core.storage import AnyStorage, Storage

Packing = View | Encoding | None
Method = TypeVar("Method", bound=Callable[..., Any])


def _in_place(op: Math) -> Any:
    def method(self: Tensor, other: Any) -> Tensor:
        return writing.update(self, elementwise.apply(op, self, other), op.value)

    return method


def _with_out(method: Method) -> Method:
    """`np.sum(tensor)` and its like call the method of that name, with an `out`."""

    @functools.wraps(method)
    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is None:
            return method(*args, **kwargs)
        out[...] = method(*args, **kwargs)
        return out

    return cast(Method, call)


def _sizes(given: tuple[Any, ...]) -> Any:
    """NumPy's methods take a shape either as one tuple or spread out."""
    whole = len(given) == 1 and (given[0] is None or np.iterable(given[0]))
    return given[0] if whole else given


class Tensor(Operators):
    """A lazy array. Make one with `asarray`, `zeros` and the like, or from a raw UOp."""

    __slots__ = ("__weakref__", "_packing", "_storage", "_view", "device", "dtype")

    _storage: AnyStorage
    _view: View
    _packing: Packing  # of a weight: how the storage gives what `_view` is a view of
    dtype: DType
    device: Device

    def __new__(cls, uop: UOp) -> Tensor:
        return raw.interpret(uop)

    @staticmethod
    def _make(
        storage: AnyStorage, view: View, dtype: DType, device: Device, packing: Packing = None
    ) -> Tensor:
        is_quantized = isinstance(packing, Encoding)
        tensor = object.__new__(quantized.QuantizedTensor if is_quantized else Tensor)
        tensor._storage, tensor._view, tensor._packing = storage, view, packing
        tensor.dtype, tensor.device = dtype, device
        return tensor

    @staticmethod
    def _of(state: UOp) -> Tensor:
        """A tensor with a new storage."""
        tensor = object.__new__(Tensor)
        tensor._storage, tensor._view, tensor._packing = Storage(state), View.of(state.shape), None
        tensor.dtype, tensor.device = state.dtype, state.device
        return tensor

    @staticmethod
    def _computed(
        op: Op, src: tuple[UOp, ...], arg: Any, shape: Shape, dtype: DType, device: Device
    ) -> Tensor:
        """The caller holds the lock, as it must from when it takes its sources' values."""
        if 0 in shape:
            return Tensor._of(UOp(Op.EMPTY, (), None, shape, dtype, device))
        return Tensor._of(UOp.shared(op, src, arg, shape, dtype, device))

    def _with(self, view: View, dtype: DType | None = None) -> Tensor:
        """Another view of the same storage."""
        return Tensor._make(
            self._storage, view, self.dtype if dtype is None else dtype, self.device, self._packing
        )

    def _value(self) -> UOp:
        """The elements as they are now."""
        state = self._storage.use().state
        if isinstance(packing := self._packing, Encoding):
            state = UOp.shared(
                Op.DECODE, (state,), packing, packing.padded, dtypes.float32, self.device
            )
        elif packing is not None:
            state = state.viewed(packing, state.dtype)
        return state.viewed(self._view, self.dtype)

    def _apply(self, op: Math, *operands: Any) -> Any:
        for operand in operands:
            if not isinstance(operand, elementwise.OPERANDS):
                return NotImplemented
        return elementwise.apply_to(op, operands)

    __hash__ = object.__hash__

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(wrap, self._view.shape))

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def size(self) -> int:
        return wrap(integers.product(self._view.shape))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def uop(self) -> UOp:
        """This tensor in the IR: its value as it is now, and a place to store to."""
        return raw.place(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len: the tensor has no dimensions")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[at] for at in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(elementwise.equal(self, value).any())

    # Evaluation

    def realize(self) -> Tensor:
        """Evaluate this tensor now, and return it."""
        host.realize(self)
        return self

    def numpy(self) -> np.ndarray:
        """Evaluate, and copy to the host. The array never changes later."""
        return host.download(self)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"item: expected one element, got shape {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor becomes a NumPy array only by a copy")
        host.check_constant("NumPy", self)
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return ufuncs.call(ufunc, method, inputs, options)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *namespace.VERSIONS):
            raise ValueError(
                f"the Array API's versions are {namespace.VERSIONS}, not {api_version!r}"
            )
        return sys.modules["lazygraph"]

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packing is not None and self.ndim > 1:
            return linalg.pack, (self.copy(),)
        return creation.asarray, (self.numpy(), None, self.device.name)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth of a tensor of shape {self.shape} is ambiguous: use any or all"
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype not in dtypes.INTEGERS:
            raise TypeError(
                f"only an integer scalar can be an index, not {self.dtype}{list(self.shape)}"
            )
        return self.item()

    def __repr__(self) -> str:
        """The shape is given unless the elements show it."""
        shape, rest = f"shape={self.shape}, ", f"dtype={self.dtype}, device='{self.device}'"
        try:
            array = self.numpy()
        except TraceError:
            return f"Tensor(traced, {shape}{rest})"
        shown = array.astype(np.float32) if self.dtype == dtypes.bfloat16 else array
        elements = np.array2string(shown, separator=", ", prefix="Tensor(")
        is_plain = 0 < array.size <= np.get_printoptions()["threshold"]
        return f"Tensor({elements}, {'' if is_plain else shape}{rest})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self if self._packing else self.copy()

    # Writes

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.write(self, key, value)

    def assign(self, value: Any) -> Tensor:
        """Write in place, as `self[...] = value` does, and return this tensor."""
        return writing.assign(self, value)

    def fill(self, value: Any) -> None:
        self.assign(value)

    __iadd__, __isub__, __imul__ = _in_place(Math.ADD), _in_place(Math.SUB), _in_place(Math.MUL)
    __itruediv__, __ifloordiv__ = _in_place(Math.DIV), _in_place(Math.FLOORDIV)
    __imod__, __ipow__ = _in_place(Math.MOD), _in_place(Math.POW)
    __ilshift__, __irshift__ = _in_place(Math.SHL), _in_place(Math.SHR)
    __iand__, __ior__, __ixor__ = _in_place(Math.AND), _in_place(Math.OR), _in_place(Math.XOR)

    def __imatmul__(self, other: Any) -> Tensor:
        return writing.update(self, self @ other, "matmul")

    # New storage

    def copy(self) -> Tensor:
        return creation.duplicate(self, Op.COPY)

    def contiguous(self) -> Tensor:
        """A copy that is computed into memory, and so ends fusion."""
        return creation.duplicate(self, Op.CONTIGUOUS)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        return elementwise.astype(self, dtype, copy=copy)

    def to_device(self, device: Any, *, stream: None = None) -> Tensor:
        """A lazy copy on another device, or this tensor if it is there already."""
        if stream is not None:
            raise ValueError(f"to_device: there are no streams to choose from, got {stream!r}")
        return creation.to_device(self, device)

    def __pos__(self) -> Tensor:
        return self.copy()

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __matmul__(self, other: Any) -> Tensor:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return linalg.matmul(other, self)

    def dot(self, other: Any) -> Tensor:
        return matrices.dot(self, other)

    @_with_out
    def round(self, decimals: int = 0) -> Tensor:
        return real_functions.round(self, decimals)

    @_with_out
    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        return elementwise.clip(self, min, max)

    def repeat(self, repeats: Any, axis: int | None = None) -> Tensor:
        return manipulation.repeat(self, repeats, axis)

    def argsort(self, axis: int | None = -1) -> Tensor:
        return sorting.argsort(self, axis)

    def nonzero(self) -> tuple[Tensor, ...]:
        return searching.nonzero(self)

    def flatten(self) -> Tensor:
        return manipulation.flatten(self)

    # Views

    def reshape(self, *shape: Any, copy: bool | None = None) -> Tensor:
        return manipulation.reshape(self, _sizes(shape), copy)

    def ravel(self) -> Tensor:
        contiguous = self._view.strides == View.of(self._view.shape).strides
        return self.reshape(-1) if contiguous else self.flatten()

    def transpose(self, *axes: Any) -> Tensor:
        return manipulation.permute_dims(self, _sizes(axes) if axes else None)

    def swapaxes(self, first: int, second: int) -> Tensor:
        return manipulation.swapaxes(self, first, second)

    def squeeze(self, axis: Any = None) -> Tensor:
        return manipulation.squeeze(self, axis)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return einsum.diagonal(self, offset, axis1, axis2)

    def view(self, dtype: Any, *sizes: Any) -> Tensor:
        """The same bytes as another dtype."""
        if sizes or isinstance(dtype, int | tuple | list):
            raise TypeError("view: expected a dtype, as in NumPy; for another shape use reshape")
        return manipulation.reinterpret(self, dtype)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return manipulation.matrix_transpose(self)

    # Reductions

    @_with_out
    def sum(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
        return reductions.sum(self, axis, dtype=dtype, keepdims=keepdims)

    @_with_out
    def prod(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
        return reductions.prod(self, axis, dtype=dtype, keepdims=keepdims)

    @_with_out
    def mean(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
        return reductions.mean(self, axis, dtype=dtype, keepdims=keepdims)

    @_with_out
    def var(
        self, axis: Any = None, ddof: float = 0, keepdims: bool = False, dtype: Any = None
    ) -> Tensor:
        return reductions.var(
            creation.asarray(self, dtype), axis, correction=ddof, keepdims=keepdims
        )

    @_with_out
    def std(
        self, axis: Any = None, ddof: float = 0, keepdims: bool = False, dtype: Any = None
    ) -> Tensor:
        return reductions.std(
            creation.asarray(self, dtype), axis, correction=ddof, keepdims=keepdims
        )

    @_with_out
    def max(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return reductions.max(self, axis, keepdims=keepdims)

    @_with_out
    def min(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return reductions.min(self, axis, keepdims=keepdims)

    @_with_out
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return reductions.argmax(self, axis, keepdims=keepdims)

    @_with_out
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return reductions.argmin(self, axis, keepdims=keepdims)

    @_with_out
    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        return cumulative.cumsum(self, axis, dtype)

    @_with_out
    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        return cumulative.cumprod(self, axis, dtype)

    @_with_out
    def any(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return reductions.any(self, axis, keepdims=keepdims)

    @_with_out
    def all(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return reductions.all(self, axis, keepdims=keepdims)


# These modules build on the class above, and its methods call them.
from . import (  # noqa: E402
    creation,
    cumulative,
    dlpack,
    einsum,
    elementwise,
    indexing,
    linalg,
    manipulation,
    matrices,
    namespace,
    quantized,
    real_functions,
    reductions,
    searching,
    sorting,
    ufuncs,
)
from .core import host, raw, writing  # noqa: E402
