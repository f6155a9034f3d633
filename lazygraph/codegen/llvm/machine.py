"""A processor's features, the target that they make, and compiling for it."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from ...lang.target import CPU_TILES, RegisterBlock, Target

PIPELINE = "O1"  # part of the key of cached code, so change it when `Machine.compile` changes
# A linker keeps 8 KB of each library that it has unloaded, so each takes only this many.
_LIBRARIES_PER_LINKER = 64
_libraries = itertools.count()


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    _initialize()
    # JITLink keeps code and its constants together. The older linker maps them apart, and in a
    # fragmented address space too far apart for 32-bit offsets.
    return llvm.create_lljit_compiler(use_jit_link=True)


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: tuple[str, ...]

    @staticmethod
    def host() -> Machine:
        features = tuple(sorted(name for name, on in llvm.get_host_cpu_features().items() if on))
        return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @cached_property
    def target(self) -> Target:
        if "avx512f" in self.features:
            vector, vectors, rows = 16, 4, 6
        elif self.is_x86:
            vector, vectors, rows = 8 if "avx2" in self.features else 4, 2, 3
        else:
            vector, vectors, rows = 4, 4, 3
        return Target(
            CPU_TILES, 1, vector, block=RegisterBlock(6, vectors), alignment=4, byte_rows=rows
        )

    def compile(self, source: str) -> bytes:
        """An object file."""
        machine, module = self._optimised(source)
        return machine.emit_object(module)

    def assembly(self, source: str) -> str:
        """What `compile` gives, for people to read."""
        machine, module = self._optimised(source)
        return machine.emit_assembly(module)

    def _optimised(self, source: str) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
        _initialize()
        # The named processor only tunes: a virtual machine may hide features that it has.
        known = llvm.get_host_cpu_features() if self.triple == llvm.get_process_triple() else {}
        flags = [f"-{name}" for name in known if name not in self.features]
        flags += [f"+{name}" for name in self.features]
        machine = llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, ",".join(flags), opt=2, reloc="pic", codemodel="small"
        )
        module = llvm.parse_assembly(source, llvm.create_context())
        # Our code is already vectorised and unrolled as it should be.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        # Each builder leaks 1.5 KB, but one that has run keeps pointers into that run's stack.
        builder = llvm.create_pass_builder(machine, tuning)
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        # llvmlite's own `close` resolves to a base class that frees nothing.
        NewPassManager._dispose(passes)
        passes.detach()
        return machine, module


class Library(dict[str, int]):
    """The addresses of symbols. Their code is unloaded when this is dropped."""


def link(image: bytes, *symbols: str) -> Library:
    """Load an object file."""
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    number = next(_libraries)
    linker = _linker(number // _LIBRARIES_PER_LINKER)
    tracker = builder.link(linker, f"library{number}")
    library = Library({symbol: tracker[symbol] for symbol in symbols})
    # Holding the linker here, out of any cycle, makes it outlive the tracker.
    weakref.finalize(library, lambda _: tracker.close(), linker).atexit = False
    return library
