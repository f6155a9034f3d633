"""Several processes that compute together. Needs the `mpi` extra, and an MPI to launch them.

Importing this joins the job: the process takes its share of the machine, and from then on an
uncaught exception ends every rank.
"""

from .collectives import all_gather, all_reduce, broadcast, broadcast_object
from .exchange import barrier
from .job import rank, size
from .training import average_gradients, replicate

__all__ = [
    "all_gather",
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast",
    "broadcast_object",
    "rank",
    "replicate",
    "size",
]
