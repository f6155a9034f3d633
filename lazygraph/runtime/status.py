"""What the host knows of a buffer's contents, while a device may still be at work on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

if TYPE_CHECKING:
    from .faults import Message

T = TypeVar("T")


class Fault(NamedTuple):
    """Why a buffer's contents are not the program's."""

    message: Message
    lasting: bool  # otherwise a write was skipped, and the buffer is usable once that is reported


class Later(ABC, Generic[T]):
    """What a device will tell the host, once it is through the work that was queued before."""

    @property
    @abstractmethod
    def is_ready(self) -> bool: ...

    @abstractmethod
    def result(self) -> T:
        """Waits if it must."""


class Demand:
    """Shared by the buffers that one result of a plan has, run after run."""

    runs = 0  # how many more will expect the host to read it


class Status:
    """Each buffer has one. Holding it keeps no device memory."""

    fault: Fault | None = None
    copy: Later[np.ndarray] | None = None  # of the whole buffer, on its way to the host
    demand: Demand | None = None


Written = Container[Status]  # tells which buffers a run writes
