"""Errors of our own. Bad shapes, dtypes and indices raise what NumPy raises."""


class DeviceError(RuntimeError):
    """A device is missing or cannot do what was asked of it."""


class KernelError(ValueError):
    """A custom kernel breaks a rule of the tile language."""


class TraceError(RuntimeError):
    """A function under `jit` did something that a replay could not repeat."""


class StaleError(RuntimeError):
    """A plan or a raw UOp refers to a state that has since been replaced."""


class CompilerError(AssertionError):
    """A bug in lazygraph, never the user's fault."""
