"""What a back end supplies besides, if several threads share a task.

A *warp* is 32 threads that run each instruction together, and a *warpgroup* is four warps. A *team*
is the threads of one task: a whole work-group, or a part of one in a persistent kernel.
"""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ..ir.dtypes import DType, bool_, uint32, unsigned
from ..ir.scalar import Math
from .emitter import Access, Array, Emitter, Register


@dataclass(frozen=True)
class Slice:
    """Sixteen steps of a product's depth, in a matrix that is swizzled in local memory."""

    corner: Access
    transposed: bool  # its rows run along the depth, and its panels along the other axis
    panel: int  # elements from one panel to the next


@dataclass(frozen=True)
class Totals:
    """A thread's share of a warpgroup's product: two rows, and two of every eight columns."""

    array: Array
    columns: int


class GroupEmitter(Emitter):
    emulation_bytes: int  # of local memory, that it may need for itself

    @abstractmethod
    def thread(self) -> Register: ...

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def first_task(self) -> Register:
        """The number of this team's, which may be past the last."""

    @abstractmethod
    def await_inputs(self) -> None:
        """All the teams wait here for the kernels ahead, and so nobody waits before the call."""

    @abstractmethod
    def among_teams(self, count: Register) -> AbstractContextManager[Register]:
        """A loop whose trips are shared out among the teams, which then all meet."""

    def shuffle(self, value: Register, partner: int) -> Register:
        """The value that the thread whose number differs in these bits has."""
        if value.dtype == bool_:
            return self.shuffle_words(value.to(uint32), partner) != 0
        bits = value.view(unsigned(value.dtype.itemsize))
        shuffled = self.shuffle_words(bits.to(uint32), partner).to(bits.dtype)
        if value.dtype.itemsize == 8:
            shuffled |= self.shuffle_words((bits >> 32).to(uint32), partner).to(bits.dtype) << 32
        return shuffled.view(value.dtype)

    @abstractmethod
    def shuffle_words(self, words: Register, partner: int) -> Register: ...

    @abstractmethod
    def extreme(self, op: Math, a: Register, b: Register) -> Register:
        """MAX or MIN of float32, in which -0 is below 0, so that the order does not matter."""

    @abstractmethod
    def load_fragments(self, row: Access, transposed: bool) -> list[Register]:
        """Four 8 by 8 matrices of halves, of which each thread of the warp names one row."""

    @abstractmethod
    def mma(
        self, dtype: DType, a: list[Register], b: list[Register], c: list[Register]
    ) -> list[Register]:
        """`c + a @ b` on fragments of 16 by 16, 16 by 8 and 16 by 8."""

    @abstractmethod
    def release_to_warpgroups(self) -> None:
        """Before a barrier: let `multiply_async` see what this thread wrote to local memory."""

    @abstractmethod
    def multiply_async(
        self, dtype: DType, totals: Totals, lefts: list[Slice] | Array, rights: list[Slice]
    ) -> None:
        """A warpgroup starts to add a product of 64 rows to its totals.

        The left operand may be in registers, as four words of each slice.
        """

    @abstractmethod
    def await_products(self, pending: int, *finished: Totals) -> None:
        """Wait until at most this many are running, after which these totals can be read."""

    @abstractmethod
    def copy_async(self, target: Access, source: Access) -> None:
        """Start to copy 4, 8 or 16 bytes to local memory. Lanes after the mask ends get zeros."""

    @abstractmethod
    def commit_copies(self) -> None: ...

    @abstractmethod
    def await_copies(self, pending: int) -> None:
        """Wait until at most this many committed groups of this thread's copies are in flight."""
