"""The machine code of the CPU's thread pool, which runs a whole table without Python.

The tasks of all rows are numbered in one sequence. A thread claims some by advancing `ticket`, and
adds them to `done` when it has run them. A row that waits starts when `done` has reached its first
number. So threads wait for work and never for each other: one that is descheduled holds up nothing
but the tasks that it has claimed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from .device import HEADER

# The pool's state is an array of words, with a cache line or more for each field.
FIELDS = (
    "epoch", "open", "active", "sleepers", "ticket", "done", "table", "rows", "errors",
    "scratch", "scratch_bytes", "threads", "started", "mutex", "condition",
)  # fmt: skip
FIELD_WORDS = 16
_SPINS_PER_YIELD = 256
_SPINS_BEFORE_SLEEP = 20_000

WORD, INT, POINTER, VOID = ir.IntType(64), ir.IntType(32), ir.PointerType(), ir.VoidType()
_KERNEL = ir.FunctionType(VOID, [WORD, WORD, POINTER, POINTER, POINTER])


class _Function(ir.IRBuilder):
    """A function whose first argument is the pool's state."""

    def __init__(self, module: ir.Module, name: str, result: ir.Type, *others: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(result, [POINTER, *others]), name)
        super().__init__(function.append_basic_block())
        self.state, *self.arguments = function.args

    def word(self, base: Any, index: Any) -> Any:
        return self.gep(base, [WORD(index) if isinstance(index, int) else index], source_etype=WORD)

    def field(self, name: str) -> Any:
        return self.word(self.state, FIELDS.index(name) * FIELD_WORDS)

    def read(self, name: str) -> Any:
        return self.load_atomic(self.field(name), "seq_cst", 8, typ=WORD)

    def change(self, op: str, name: str, value: Any) -> Any:
        return self.atomic_rmw(
            op, self.field(name), WORD(value) if isinstance(value, int) else value, "seq_cst"
        )

    def variable(self, initial: Any) -> Any:
        with self.goto_entry_block():
            slot = self.alloca(WORD)
        self.store(initial, slot)
        return slot

    def extern(self, name: str, *arguments: Any, result: ir.Type = INT) -> None:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        self.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), arguments)

    @contextmanager
    def while_(self, left: Callable[[], Any], relation: str, right: Any) -> Iterator[Any]:
        head = self.append_basic_block()
        self.branch(head)
        self.position_at_end(head)
        with self.if_then(self.icmp_signed(relation, seen := left(), right)):
            yield seen
            self.branch(head)

    @contextmanager
    def spin(self, name: str, relation: str, value: Any) -> Iterator[Any]:
        """Loop while a field compares so. The body sees how many trips there have been."""
        count = self.variable(WORD(0))
        with self.while_(lambda: self.read(name), relation, value):
            if self.module.triple.startswith("x86_64"):
                self.extern("llvm.x86.sse2.pause", result=VOID)
            self.store(trips := self.add(self.load(count), WORD(1)), count)
            due = self.icmp_signed("==", self.urem(trips, WORD(_SPINS_PER_YIELD)), WORD(0))
            with self.if_then(due):
                self.extern("sched_yield")
            yield trips

    def wait_while(self, name: str, relation: str, value: Any) -> None:
        with self.spin(name, relation, value):
            pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.extern("pthread_mutex_lock", self.field("mutex"))
        yield
        self.extern("pthread_mutex_unlock", self.field("mutex"))


def _work(module: ir.Module) -> ir.Function:
    """`work(state, thread)`: run tasks until none is left. Gives the number that there were."""
    f = _Function(module, "work", WORD, WORD)
    scratch = f.inttoptr(
        f.add(f.read("scratch"), f.mul(f.arguments[0], f.read("scratch_bytes"))), POINTER
    )
    table, errors = (f.inttoptr(f.read(name), POINTER) for name in ("table", "errors"))
    shares = f.mul(f.read("threads"), WORD(2))
    index, at, start, gate = (f.variable(WORD(0)) for _ in range(4))
    with f.while_(lambda: f.load(index), "<", f.read("rows")) as number:
        row, first = f.word(table, f.load(at)), f.load(start)
        entry, tasks, waits, words = (f.load(f.word(row, n), typ=WORD) for n in range(HEADER))
        f.store(f.select(f.icmp_signed("!=", waits, WORD(0)), first, f.load(gate)), gate)
        stop = f.add(first, tasks)
        with f.while_(lambda: f.read("ticket"), "<", stop) as ticket:
            f.wait_while("done", "<", f.load(gate))
            # Long runs at first, which stream through memory, and short ones to finish level.
            count = f.add(f.sdiv(f.sub(f.sub(stop, ticket), WORD(1)), shares), WORD(1))
            claim = f.cmpxchg(f.field("ticket"), ticket, f.add(ticket, count), "seq_cst")
            with f.if_then(f.extract_value(claim, 1)):
                task, error = f.sub(ticket, first), f.gep(errors, [number], source_etype=INT)
                arguments = [task, f.add(task, count), f.word(row, HEADER), scratch, error]
                f.call(f.inttoptr(entry, _KERNEL.as_pointer()), arguments)
                f.change("add", "done", count)
        f.store(stop, start)
        f.store(f.add(f.load(at), f.add(words, WORD(HEADER))), at)
        f.store(f.add(number, WORD(1)), index)
    f.ret(f.load(start))
    return f.function


def _run(module: ir.Module, work: ir.Function) -> None:
    """`run(state, table, rows, errors, share)`: the caller works too, and alone unless `share`."""
    f = _Function(module, "run", VOID, WORD, WORD, WORD, WORD)
    for name, value in zip(
        ("table", "rows", "errors", "ticket", "done"), [*f.arguments[:3], WORD(0), WORD(0)]
    ):
        f.store(value, f.field(name))
    with f.if_then(f.icmp_signed("!=", f.arguments[3], WORD(0))):
        f.change("xchg", "open", 1)
        f.change("add", "epoch", 1)
        with f.if_then(f.icmp_signed(">", f.read("sleepers"), WORD(0))), f.locked():
            f.extern("pthread_cond_broadcast", f.field("condition"))
    f.wait_while("done", "<", f.call(work, [f.state, WORD(0)]))
    f.change("xchg", "open", 0)
    f.wait_while("active", ">", WORD(0))
    f.ret_void()


def _serve(module: ir.Module, work: ir.Function) -> None:
    """`serve(state)`: a worker's whole life."""
    f = _Function(module, "serve", VOID)
    thread, seen = f.add(f.change("add", "started", 1), WORD(1)), f.variable(WORD(0))
    with f.while_(lambda: WORD(0), "==", WORD(0)):
        last = f.load(seen)
        with f.spin("epoch", "==", last) as trips:
            idle = f.icmp_signed(">", trips, WORD(_SPINS_BEFORE_SLEEP))
            with f.if_then(idle), f.locked():
                f.change("add", "sleepers", 1)
                with f.while_(lambda: f.read("epoch"), "==", last):
                    f.extern("pthread_cond_wait", f.field("condition"), f.field("mutex"))
                f.change("sub", "sleepers", 1)
        f.store(f.read("epoch"), seen)
        f.change("add", "active", 1)
        with f.if_then(f.icmp_signed("!=", f.read("open"), WORD(0))):
            f.call(work, [f.state, thread])
        f.change("sub", "active", 1)
    f.ret_void()


def pool_source(triple: str) -> str:
    module = ir.Module("pool")
    module.triple = triple
    work = _work(module)
    _run(module, work)
    _serve(module, work)
    return str(module)
