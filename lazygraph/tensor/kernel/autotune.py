"""`autotune`: choose a kernel's plain arguments by timing it."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ...errors import DeviceError
from ...ir.integers import greatest
from ...ir.symbol import Symbol
from ...ir.uop import Op
from ...lang.program import Program
from ...runtime.cache import Recent, on_disk
from ...runtime.profile import profile
from ...settings import settings
from .. import creation
from ..core.evaluate import evaluate, lock
from ..core.storage import Storage, tracing
from ..tensor import Tensor
from ..tracing import trees
from ..tracing.untraced import untraced
from . import Launch

Kernel = Callable[..., None]
_RUNS = 5  # The fastest counts, since the first is cold and any may be interrupted.


def autotune(**choices: Iterable[Any]) -> Callable[[Kernel], Kernel]:
    """Decorate a kernel, to call it with whichever combination of these arguments is fastest.

    An argument that the caller gives is not tuned.
    """
    options = {name: list(values) for name, values in choices.items()}

    def decorate(kernel: Kernel) -> Kernel:
        if (function := getattr(kernel, "__wrapped__", None)) is None:
            raise TypeError("autotune: expected a kernel; put @lg.autotune above @lg.kernel")
        signature = inspect.signature(function)
        for name, values in options.items():
            if name not in signature.parameters or not values:
                raise ValueError(f"autotune: {name} must be an argument, with at least one value")
        chosen: Recent[dict[str, Any]] = Recent(256)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> None:
            given = signature.bind_partial(*args, **kwargs).arguments
            free = {name: values for name, values in options.items() if name not in given}

            def launch(choice: dict[str, Any]) -> Launch:
                named = signature.bind(*args, **kwargs, **choice).arguments
                return Launch(function, signature, dict(named))

            def choose() -> dict[str, Any]:
                candidates = [dict(zip(free, row)) for row in itertools.product(*free.values())]
                return candidates[_fastest([*map(launch, candidates)]) if candidates[1:] else 0]

            with lock:
                launch(chosen.get(_kind_of_call(given), choose)).record()

        return call

    return decorate


def _kind_of_call(arguments: dict[str, Any]) -> Hashable:
    """A key that is cheaper than tracing. Offsets and the values of variables are not in it."""
    structure, leaves = trees.flatten(arguments, lambda x: isinstance(x, Tensor | Symbol))
    tensors = (x for x in leaves if isinstance(x, Tensor))
    return structure, *((_layout(x), x.dtype, x.device) for x in tensors)


def _layout(x: Tensor) -> Hashable:
    return tuple(map(greatest, x._view.shape)), x._view.strides


def _fastest(launches: list[Launch]) -> int:
    device, programs = launches[0].device, [launch.trace()[0] for launch in launches]

    def measure() -> bytes:
        seconds, refusal = {}, ""
        for number, (launch, program) in enumerate(zip(launches, programs)):
            try:
                device.kernel(program)
            except DeviceError as error:  # its tiles are too large
                refusal = str(error)
            else:
                seconds[number] = min(_time(launch, program) for _ in range(_RUNS))
        if not seconds:
            raise DeviceError(f"autotune: no choice suits {launches[0].name}: {refusal}")
        return str(min(seconds, key=seconds.__getitem__)).encode()

    layouts = [_layout(x) for x in launches[0].tensors.values()]
    key = ("autotune", device.name, device.description, settings.threads, layouts)
    return int(on_disk("\n".join([repr(key), *(program.text for program in programs)]), measure))


def _time(launch: Launch, program: Program) -> float:
    """The seconds of one run, which leaves the real arguments as they are."""
    storages = {name: x._storage.use() for name, x in launch.tensors.items()}
    written = {storage for at, storage in enumerate(storages.values()) if at in program.written}
    is_traced = tracing.is_active

    @functools.cache  # arguments that share a storage share its stand-in
    def stand_in(storage: Storage) -> Storage:
        state = storage.state
        if is_traced:  # the data is not there yet
            storage = creation.zeros(state.shape, state.dtype, state.device)._storage.use()
        elif storage in written:
            storage = Storage(state.derive(Op.COPY))
        evaluate([storage.state])
        return storage

    def scratch(name: str, x: Tensor) -> Tensor:
        return Tensor._make(stand_in(storages[name]), x._view, x.dtype, x.device, x._packing)

    with untraced():
        Launch(launch.function, launch.signature, launch.visit(scratch)).record()
        with profile() as timed:
            evaluate([stand_in(storage).state for storage in written])
    return timed.seconds
