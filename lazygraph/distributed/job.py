"""This process as one rank of an MPI job."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any, NoReturn

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:  # the second, when mpi4py finds no MPI to load
    raise ImportError(
        "lazygraph.distributed needs lazygraph's mpi extra, and an MPI such as Open MPI: "
        + str(error).splitlines()[0]
    ) from error

from .placement import take_share

world = MPI.COMM_WORLD.Dup()  # so that the program's own messages never meet ours


def rank() -> int:
    """This process's number, from 0."""
    return world.rank


def size() -> int:
    """The number of processes, which is 1 without a launcher."""
    return world.size


def abort(message: str) -> NoReturn:
    """End every rank. Merely exiting would leave the others waiting for this one."""
    with suppress(OSError, ValueError):  # a closed stream must not keep the job alive
        print(f"lazygraph: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    MPI.COMM_WORLD.Abort(1)


def _report(*raised: Any, usual: Any = sys.excepthook) -> None:
    usual(*raised)
    if not MPI.Is_finalized():
        abort(f"rank {rank()} raised {raised[0].__name__}, which ends the job")


if size() > 1:
    sys.excepthook = _report
take_share(world.Split_type(MPI.COMM_TYPE_SHARED))
