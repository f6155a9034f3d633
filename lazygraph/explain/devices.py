"""The devices of this machine and their features, as `lazygraph devices` prints them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from ..runtime import quotas
from ..runtime.devices import opencl_devices
from .account import size_of

# The families of instructions that matter to speed.
_INSTRUCTIONS = ("avx2", "avx512f", "avx512bf16", "avx512vnni", "avxvnni", "fma", "f16c", "neon")
_DRIVERS = {
    "NVIDIA": "Its driver includes OpenCL. In a container, also write the line "
    "libnvidia-opencl.so.1 to /etc/OpenCL/vendors/nvidia.icd",
    "AMD": "Install ROCm's OpenCL runtime",
    "Intel": "apt install intel-opencl-icd",
    "no GPU": "apt install pocl-opencl-icd runs OpenCL on the CPU, for testing",
}


def survey() -> Group:
    from ..runtime.opencl import is_gpu

    found = opencl_devices()
    rows = {"cpu": _cpu()} | {f"opencl:{n}": _opencl(device) for n, device in enumerate(found)}
    parts: list[Any] = [_table({name: "\n".join(lines) for name, lines in rows.items()})]
    if not any(map(is_gpu, found)):
        missing = "No GPU has an OpenCL driver here." if found else "No OpenCL driver was found."
        parts += [Text(f"\n{missing} To get one:"), _table(_DRIVERS)]
    return Group(*parts)


def _table(rows: dict[str, str]) -> Table:
    columns = Column(style="bold", no_wrap=True), Column(overflow="fold")
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in rows.items():
        table.add_row(*map(Text, row))
    return table


def _cpu() -> Iterator[str]:
    from ..codegen.llvm.machine import Machine

    machine = Machine.host()
    yield f"{machine.cpu} ({machine.triple})"
    yield f"threads: {quotas.threads()}; memory: {size_of(quotas.memory())}"
    present = [name for name in _INSTRUCTIONS if name in machine.features]
    yield ", ".join([f"{32 * machine.target.vector}-bit vectors", *present])


def _opencl(device: Any) -> Iterator[str]:
    from ..runtime.opencl import is_gpu, target_of

    target = target_of(device)
    yield device.name.strip()
    yield f"{device.platform.name}, driver {device.driver_version}"
    yield (
        f"compute units: {device.max_compute_units}; memory: {size_of(device.global_mem_size)}, "
        f"{size_of(device.max_mem_alloc_size)} in one piece, {size_of(target.local_bytes)} local"
    )
    features = {
        "GPU" if is_gpu(device) else "not a GPU": True,
        "float64": "cl_khr_fp64" in device.extensions,
        "tensor cores": target.mma,
    }
    yield ", ".join(name for name, is_present in features.items() if is_present)
