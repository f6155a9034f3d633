"""The machine code of the CPU's thread pool, which runs a whole table without Python.

All tasks are numbered in one sequence. Those of a *phase*, a row that waits and the next ones that
do not, are divided into a share for each thread, so that each streams through memory of its own.
A thread claims tasks by advancing a share's ticket, its own first and then the others', and adds
them to `done` when it has run them. A phase starts when `done` has reached its first number. So
threads wait for work and never for each other: one that is descheduled holds up nothing but the
tasks that it has claimed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from .table import HEADER, Launch

# The pool's state is an array of words, with a cache line or more for each field.
# After these comes a ticket for each thread.
FIELDS = (
    "epoch",  # counts the runs that were shared, which is what an idle worker watches
    "open",  # while it is not zero, a worker may join the run
    "active",  # workers that may be reading the table, for whom the caller waits
    "sleepers",
    "start",  # the number of the run's first task
    "done",  # tasks, over all runs
    "table",
    "rows",
    "errors",
    "scratch",
    "scratch_bytes",  # of each thread
    "threads",
    "started",  # workers, which take their numbers from it
    "mutex",
    "condition",
)
FIELD_WORDS = 16
_SPINS_PER_YIELD = 256
_SPINS_BEFORE_SLEEP = 60_000  # about a millisecond, which outlasts the Python between two tokens

WORD, INT, POINTER, VOID = ir.IntType(64), ir.IntType(32), ir.PointerType(), ir.VoidType()
_KERNEL = ir.FunctionType(VOID, [WORD, WORD, POINTER, POINTER, POINTER, WORD])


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
        operand = WORD(value) if isinstance(value, int) else value
        return self.atomic_rmw(op, self.field(name), operand, "seq_cst")

    def variable(self, initial: Any) -> Any:
        with self.goto_entry_block():
            slot = self.alloca(WORD)
        self.store(initial, slot)
        return slot

    def choose(self, relation: str, a: Any, b: Any) -> Any:
        """The greater of two, or the lesser."""
        return self.select(self.icmp_signed(relation, a, b), a, b)

    def increase(self, variable: Any, amount: Any) -> None:
        self.store(self.add(self.load(variable), amount), variable)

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


class _Position(NamedTuple):
    """Of a row in the table."""

    number: Any
    address: Any
    first: Any  # the number of its first task


class _Cursor:
    """A position that moves on, row by row."""

    def __init__(self, f: _Function, start: _Position) -> None:
        self.f, self.variables = f, [f.variable(value) for value in start]

    def position(self) -> _Position:
        return _Position(*(self.f.load(variable) for variable in self.variables))

    def word(self, at: int) -> Any:
        return self.f.word(self.f.inttoptr(self.position().address, POINTER), at)

    def header(self, name: str) -> Any:
        return self.f.load(self.word(Launch._fields.index(name)), typ=WORD)

    def stop(self) -> Any:
        return self.f.add(self.position().first, self.header("tasks"))

    def advance(self) -> None:
        nbytes = self.f.mul(self.f.add(self.header("words"), WORD(HEADER)), WORD(8))
        for variable, step in zip(self.variables, _Position(WORD(1), nbytes, self.header("tasks"))):
            self.f.increase(variable, step)


def _run_share(f: _Function, row: _Cursor, ticket: Any, low: Any, high: Any, previous: Any) -> None:
    """Claim and run what is left of tasks `low` to `high`. `previous` is the last row that ran."""
    scratch = f.add(f.read("scratch"), f.mul(f.arguments[0], f.read("scratch_bytes")))
    seen, ran = f.variable(WORD(0)), f.variable(WORD(0))

    def unclaimed() -> Any:
        f.store(f.load_atomic(ticket, "seq_cst", 8, typ=WORD), seen)
        return f.choose(">", f.load(seen), low)

    with f.while_(unclaimed, "<", high) as task:
        with f.while_(row.stop, "<=", task):
            row.advance()
        # Long runs at first, and short ones to finish level.
        end = f.choose("<", f.sdiv(f.add(f.add(task, high), WORD(1)), WORD(2)), row.stop())
        with f.if_then(f.extract_value(f.cmpxchg(ticket, f.load(seen), end, "seq_cst"), 1)):
            number, _, first = row.position()
            error = f.gep(f.inttoptr(f.read("errors"), POINTER), [number], source_etype=INT)
            arguments = [f.sub(task, first), f.sub(end, first), row.word(HEADER)]
            arguments += [f.inttoptr(scratch, POINTER), error, f.sub(number, f.load(previous))]
            f.call(f.inttoptr(row.header("entry"), _KERNEL.as_pointer()), arguments)
            f.store(number, previous)
            f.increase(ran, f.sub(end, task))
    with f.if_then(f.icmp_signed(">", f.load(ran), WORD(0))):
        f.change("add", "done", f.load(ran))


def _work(module: ir.Module) -> ir.Function:
    """`work(state, thread)`: run tasks until none is left. Gives the number after the last."""
    f = _Function(module, "work", WORD, WORD)
    threads, rows, previous = f.read("threads"), f.read("rows"), f.variable(WORD(-1))
    row = _Cursor(f, _Position(WORD(0), f.read("table"), f.read("start")))

    def waits() -> Any:
        """Whether the row starts a phase, as the end of the table does too."""
        found = f.variable(WORD(1))
        with f.if_then(f.icmp_signed("<", row.position().number, rows)):
            f.store(row.header("waits"), found)
        return f.load(found)

    with f.while_(lambda: row.position().number, "<", rows):
        head = row.position()
        row.advance()
        with f.while_(waits, "==", WORD(0)):
            row.advance()
        first, stop, turn = head.first, row.position().first, f.variable(WORD(0))
        f.wait_while("done", "<", first)
        with f.while_(lambda: f.load(turn), "<", threads) as taken:
            owner = f.urem(f.add(f.arguments[0], taken), threads)
            later = (f.sub(threads, n) for n in (owner, f.add(owner, WORD(1))))
            low, high = (f.sub(stop, f.udiv(f.mul(f.sub(stop, first), n), threads)) for n in later)
            ticket = f.word(f.state, f.mul(f.add(owner, WORD(len(FIELDS))), WORD(FIELD_WORDS)))
            _run_share(f, _Cursor(f, head), ticket, low, high, previous)
            is_over = f.icmp_signed(">=", f.read("done"), stop)
            f.increase(turn, f.select(is_over, threads, WORD(1)))
    f.ret(row.position().first)
    return f.function


def _join(f: _Function, work: ir.Function) -> None:
    """The caller works too, until the run is over."""
    f.wait_while("done", "<", f.call(work, [f.state, WORD(0)]))
    f.change("xchg", "open", 0)
    f.wait_while("active", ">", WORD(0))


def _finish(module: ir.Module, work: ir.Function) -> None:
    """`finish(state)`: end the run that was left unfinished, if that is still to do."""
    f = _Function(module, "finish", VOID)
    with f.if_then(f.icmp_signed("!=", f.read("open"), WORD(0))):
        _join(f, work)
    f.ret_void()


def _is_parallel(f: _Function, table: Any, rows: Any) -> Any:
    """Whether any phase has several tasks. If none has, workers would only get in the way."""
    row, tasks = _Cursor(f, _Position(WORD(0), table, WORD(0))), f.variable(WORD(0))

    def number() -> Any:
        return f.select(f.icmp_signed(">", f.load(tasks), WORD(1)), rows, row.position().number)

    with f.while_(number, "<", rows):
        waits = f.icmp_signed("!=", row.header("waits"), WORD(0))
        f.store(f.add(f.select(waits, WORD(0), f.load(tasks)), row.header("tasks")), tasks)
        row.advance()
    return f.icmp_signed(">", f.load(tasks), WORD(1))


def _run(module: ir.Module, work: ir.Function) -> None:
    """`run(state, table, rows, errors, leaves)`. If the caller `leaves`, it must `finish`."""
    f = _Function(module, "run", VOID, WORD, WORD, WORD, WORD)
    table, rows, errors, leaves = f.arguments
    fields = {"table": table, "rows": rows, "errors": errors, "start": f.read("done")}
    for name, value in fields.items():
        f.store(value, f.field(name))
    leaves = f.icmp_signed("!=", leaves, WORD(0))
    with f.if_then(f.or_(leaves, _is_parallel(f, table, rows))):
        f.change("xchg", "open", 1)
        f.change("add", "epoch", 1)
        with f.if_then(f.icmp_signed(">", f.read("sleepers"), WORD(0))), f.locked():
            f.extern("pthread_cond_broadcast", f.field("condition"))
    with f.if_then(f.not_(leaves)):
        _join(f, work)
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
    _finish(module, work)
    _serve(module, work)
    return str(module)
