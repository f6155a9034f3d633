"""Write a program's statements, each with its twin in NumPy.

A statement comes from a *gene*: a few bytes, each of which chooses among whatever is possible at
that point. So any list of genes is a valid program, and stays one as shrinking drops genes or
lowers their bytes. The plainest choice always comes first.

All arithmetic is on square int32 tensors of one size; a *tall* tensor holds two of those. Each
fused kernel has a budget of operations and odd views. That keeps the set of distinct kernels small,
and the time goes to testing their order rather than to compiling them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import NamedTuple, TypeVar

T = TypeVar("T")
GENE_BYTES = 12


class Options(NamedTuple):
    devices: tuple[str, ...]
    side: int
    fusion: int


class Line(NamedTuple):
    lazy: str
    eager: str


@dataclass(eq=False)
class _Storage:
    device: str
    cost: int = 0  # of what a kernel that reads it may have to compute
    is_known: bool = True  # otherwise it may be any other storage


@dataclass(frozen=True)
class _Tensor:
    """A variable, or a view of one. Its text means the same to lazygraph and to NumPy."""

    text: str
    storage: _Storage
    view_cost: int = 0
    is_tall: bool = False

    def __str__(self) -> str:
        return self.text

    @property
    def cost(self) -> int:
        return self.storage.cost + self.view_cost


# Expressions, each with its cost, and listed as often as it should be written.
_FORMS = [
    ("{a}.copy()", 0),
    *[("{a} * {k}", 1), ("{a} - {b}", 1)] * 3,
    ("{a}[{rows}]", 2),
    ("{a} - {a}[0]", 2),
    ("{a} - {b}.sum(1, np.int32, keepdims=True)", 2),
    ("{a}[:, :4] @ {b}[:4]", 2),  # shallow, since NumPy is slow at large products of integers
    ("({a}.view(np.uint8) + 1).view(np.int32)", 2),
]


class Writer:
    def __init__(self, options: Options) -> None:
        self.devices, self.side, self.budget = options
        self.lines: list[Line] = []
        self.tensors: list[_Tensor] = []
        self.functions: list[str] = []
        self.pinned: set[str] = set()  # names that a function may use, and so cannot be deleted
        self.is_traced = False
        self.numbers = count()
        self.genes: Iterator[bytes] = iter(())
        self.choices: Iterator[int] = iter(())
        self.device = self.devices[0]  # of the statement that is being written

    def write(self, genes: Sequence[bytes], ends_together: bool) -> list[Line]:
        self.genes = iter(genes)
        self.move()
        self.upload()
        for gene in self.genes:
            self.statement(gene)
        # Evaluating everything as one plan gives the order of kernels the most room to go wrong.
        if len(self.tensors) > 1 and ends_together:
            self.emit(f"lg.realize({', '.join(map(str, self.tensors))})", "")
        for tensor in reversed(self.tensors):
            self.emit(f"yield {tensor}.numpy()", f"yield {tensor}.copy()")
        uses_variable = any("[at:" in line.lazy for line in self.lines)
        return self.lines if uses_variable else self.lines[1:]

    def statement(self, gene: bytes) -> None:
        self.choices = iter(gene)
        write = self.choose(_ANYWHERE if self.is_traced else _ANYWHERE + _UNTRACED)
        self.device = self.choose(self.tensors).storage.device if self.devices[1:] else self.device
        write(self)

    # Choices

    def choose(self, options: Sequence[T]) -> T:
        return options[next(self.choices, 0) % len(options)]

    def pick(self, tensors: list[_Tensor]) -> _Tensor:
        """Counted from either end, so that those between can be dropped while shrinking."""
        count, from_oldest = divmod(next(self.choices, 0), 2)
        return tensors[(~count if from_oldest else count) % len(tensors)]

    def number(self) -> int:
        return self.choose((3, 5, 7, -9))  # odd, so that a product loses no bits

    def seed(self) -> int:
        return next(self.numbers)

    def nearby(self) -> list[_Tensor]:
        """The newest first, so that a gene keeps its meaning when older ones are dropped."""
        return [x for x in reversed(self.tensors) if x.storage.device == self.device]

    def operand(self, budget: int) -> _Tensor:
        """A square tensor or view to read, within the budget if any is."""
        tensors = self.nearby()
        fitting = [x for x in tensors if x.cost <= budget] or [min(tensors, key=_cost)]
        base = self.pick(fitting)
        return self.square(base, may_be_odd=base.cost < budget)

    def target(self) -> _Tensor:
        """A square tensor or view, whatever it would cost to read."""
        base = self.pick(self.nearby())
        return self.square(base, may_be_odd=base.view_cost < self.budget - 1)

    def square(self, base: _Tensor, may_be_odd: bool) -> _Tensor:
        n = self.side
        if base.is_tall:
            plain = [f"[:{n}]", f"[{n}:]", f"[{n // 2}:{n + n // 2}]"]
            odd = ["[::2]", "[1::2]", f".reshape(-1)[1:{n * n + 1}].reshape({n}, {n})"]
            odd += [f"[at:at + {n}]"] * 2
        else:
            plain, odd = [""] * 4, [".T", "[::-1]"]
        view = self.choose(plain + odd * may_be_odd)
        return _Tensor(f"{base}{view}", base.storage, base.view_cost + (view in odd))

    def value(self, budget: int) -> tuple[str, int]:
        """An expression that makes a new square tensor, and its cost."""
        form, cost = self.choose([entry for entry in _FORMS if entry[1] <= max(budget, 0)])
        a = self.operand(budget - cost)
        b = self.operand(budget - cost - a.cost) if "{b}" in form else None
        if ".view" in form and (a.view_cost or not a.storage.is_known):  # it may be transposed
            form = form.replace("{a}", "{a}.copy()")
        text = form.format(a=a, b=b, k=self.number(), rows=f"picks({self.seed()}, {self.side})")
        return text, cost + _cost(a, b)

    # Output

    def emit(self, lazy: str, eager: str | None = None) -> None:
        indent = "    " * self.is_traced
        eager = lazy if eager is None else eager
        self.lines.append(Line(indent + lazy, eager and indent + eager))

    def bind(self, lazy: str, eager: str, like: _Tensor) -> None:
        self.tensors.append(replace(like, text=f"x{next(self.numbers)}"))
        self.emit(f"{self.tensors[-1]} = {lazy}", f"{self.tensors[-1]} = {eager}")

    def create(self, lazy: str, eager: str, cost: int, is_tall: bool = False) -> None:
        if cost >= self.budget:
            lazy, cost = f"({lazy}).contiguous()", 0
        self.bind(lazy, eager, _Tensor("", _Storage(self.device, cost), 0, is_tall))

    def on_device(self) -> str:
        return "" if self.device == self.devices[0] else f", device={self.device!r}"

    # Statements that make tensors

    def compute(self) -> None:
        text, cost = self.value(self.budget)
        self.create(text, _in_c_order(text), cost)

    def upload(self) -> None:
        is_tall = self.choose((False, True))
        data = f"data({self.seed()}, {self.side * (1 + is_tall)}, {self.side})"
        self.create(f"lg.asarray({data}{self.on_device()})", data, 0, is_tall)

    def constant(self) -> None:
        is_tall = self.choose((False, True))
        text = f"full(({self.side * (1 + is_tall)}, {self.side}), {self.number()}, np.int32"
        self.create(f"lg.{text}{self.on_device()})", f"np.{text})", 1, is_tall)

    def concat(self) -> None:
        a = self.operand(self.budget - 2)
        b = self.operand(self.budget - 2 - a.cost)
        eager = _in_c_order(f"np.concat([{a}, {b}])")
        self.create(f"lg.concat([{a}, {b}])", eager, 2 + _cost(a, b), is_tall=True)

    def view(self) -> None:
        chosen = self.target()
        self.bind(f"{chosen}[...]", f"{chosen}[...]", chosen)

    def transfer(self) -> None:
        if not self.devices[1:]:
            return self.compute()
        source = self.operand(self.budget)
        self.device = self.choose([name for name in self.devices if name != self.device])
        self.create(f"{source}.to_device({self.device!r})", f"{source}.copy()", 0)

    # Statements that write

    def assign(self) -> None:
        target = self.target()
        text, cost = self.value(self.budget - target.view_cost)
        # NumPy itself can slip on a right-hand side that overlaps its target, so it gets a copy.
        self.emit(f"{target}[...] = {text.removesuffix('.copy()')}", f"{target}[...] = {text}")
        is_replaced = target.storage.cost and target.text.isidentifier()  # it stays a lazy value
        target.storage.cost = cost if is_replaced else 0

    def update(self) -> None:
        target = self.target()
        other = self.operand(self.budget - 1 - target.cost)
        self.emit(f"{target}[...] -= {other}", f"{target}[...] -= {other}.copy()")
        target.storage.cost = target.storage.cost and 1 + _cost(target, other)

    def fill(self) -> None:
        target = self.target()
        key = self.choose(["0", "1", "-1", ":, 0", "0, 0"] if not target.view_cost else ["..."])
        self.emit(f"{target}[{key}] = {self.number()}")
        target.storage.cost = 0

    def scatter(self) -> None:
        target = self.target()
        value, size = self.operand(1 - target.view_cost), f"({self.seed()}, {self.side})"
        rows = self.choose([f"picks{size}", f"permutation{size}", f"{value}[:, 0] % {self.side}"])
        self.emit(f"{target}[{rows}] = {value}", f"{target}[{rows}] = {value}.copy()")
        target.storage.cost = 0

    def mask(self) -> None:
        target, other = self.target(), self.operand(self.budget - 2)
        if self.choose((False, True)) or target.cost + other.cost > self.budget - 2:
            rows = f"half({self.seed()}, {self.side})"
            value, mask = f"{other}[:{self.side // 2}]", f"lg.asarray({rows}{self.on_device()})"
            self.emit(f"{target}[{mask}] = {value}", f"{target}[{rows}] = {value}.copy()")
        else:
            self.emit(f"{target}[{other} < 0] = {self.number()}")
        target.storage.cost = 0

    def raw(self) -> None:
        """Stores carried by the AFTER of another tensor, as a layer packs its states."""
        carrier, pairs = self.target(), []
        for _ in range(self.choose((1, 1, 2))):
            target = self.target()
            pairs.append((target, self.operand(self.budget - target.view_cost)))
            target.storage.cost = target.storage.cost and _cost(*pairs[-1])
        targets = ", ".join(f"{target}[...]" for target, _ in pairs)
        self.emit("", f"{targets} = {', '.join(f'{value}.copy()' for _, value in pairs)}")
        stores = ", ".join(f"{target}.uop.store({value}.uop)" for target, value in pairs)
        self.bind(f"lg.Tensor({carrier}.uop.after({stores}))", f"{carrier}[...]", carrier)

    def kernel(self) -> None:
        a, b = self.target(), self.target()
        name = self.choose(["mix", "scan", "exchange"])
        is_apart = a.storage is not b.storage and a.storage.is_known and b.storage.is_known
        if name == "exchange" and is_apart:
            self.emit(f"exchange({a}, {b})", f"{a}[...], {b}[...] = {b} + 1, {a} - 1")
        elif name == "scan":
            self.emit(f"scan({a}, {b})", f"{a}[...] = {b}.cumsum(0, np.int32)")
        else:
            self.emit(f"mix({a}, {b})", f"{a}[...] = {a} * 3 - {b}.T")
        a.storage.cost = 0

    # Statements that a jitted function does not have

    def drop(self) -> None:
        tensor = self.choose(self.tensors[::-1])
        others = [x for x in self.tensors if x is not tensor]
        is_last = all(x.storage.device != self.devices[0] for x in others)
        if tensor.text not in self.pinned and not is_last:
            self.tensors = others
            self.emit(f"del {tensor}")

    def evaluate(self) -> None:
        a, b = self.choose(self.tensors[::-1]), self.choose(self.tensors)
        forms = [f"{a}.realize()", f"lg.realize({a}, {b})", f"(plan := lg.plan({a})).run()"]
        self.emit(self.choose([*forms, f"plan = lg.plan({a})"]), "")

    def read(self) -> None:
        tensor = self.operand(self.budget)
        self.emit(f"yield {tensor}.numpy()", f"yield {tensor}.copy()")

    def move(self) -> None:
        """Bind the run-time integer that slices use. A function sees it as a closure name."""
        at = self.choose(range(0, self.side + 1, self.side // 4))
        self.emit(f"at = lg.variable('at', 0, {self.side}).bind({at})", f"at = {at}")

    def rebind(self) -> None:
        """Give a name a new tensor, which the functions that use the name must see."""
        old = self.choose(self.nearby())
        if not old.is_tall:
            text, cost = self.value(self.budget - 1)
            self.emit(f"{old} = {text}", f"{old} = {_in_c_order(text)}")
            self.tensors[self.tensors.index(old)] = _Tensor(old.text, _Storage(self.device, cost))

    def define(self) -> None:
        name, outer, home = f"f{next(self.numbers)}", self.tensors, self.devices[0]
        self.emit("@lg.jit", "")
        self.emit(f"def {name}(p, q):")
        # A call evaluates all that the function uses, and its names may be rebound to anything.
        unknown = {device: _Storage(device, 0, is_known=False) for device in self.devices}
        self.tensors = [replace(x, storage=unknown[x.storage.device]) for x in outer[-3:]]
        self.pinned |= {x.text for x in self.tensors}
        self.tensors += [_Tensor(text, unknown[home]) for text in "qp"]
        self.is_traced, choices = True, self.choices
        for gene in islice(self.genes, self.choose((1, 2, 3, 4))):
            self.statement(gene)
        self.choices, self.device = choices, home
        self.emit(f"return {self.operand(self.budget - 1)}")
        self.is_traced, self.tensors = False, outer
        self.functions.append(name)
        self.call(name)

    def call(self, name: str | None = None) -> None:
        if not self.functions:
            return self.define()
        name, self.device = name or self.choose(self.functions), self.devices[0]
        # A capture, then replays: with the arguments swapped, and on the function's own result.
        p, q = self.target(), self.target()
        for _ in range(self.choose((1, 2, 3))):
            result = _Tensor("", _Storage(self.device, 0, is_known=False))
            self.bind(f"{name}({p}, {q})", f"{name}({p}, {q})", result)
            p, q = self.choose([(p, q), (q, p), (self.tensors[-1], q)])


def _in_c_order(text: str) -> str:
    """Which views NumPy allows depends on a result's layout, and ours is always C order."""
    return f"np.ascontiguousarray({text})"


def _cost(*tensors: _Tensor | None) -> int:
    return sum(tensor.cost for tensor in tensors if tensor)


# A statement is listed as often as it should be written.
_ANYWHERE: list[Callable[[Writer], None]] = [
    *[Writer.compute] * 6, *[Writer.assign] * 4, *[Writer.update] * 2, *[Writer.kernel] * 3,
    *[Writer.raw] * 2, Writer.upload, Writer.constant, Writer.concat, Writer.view, Writer.fill,
    Writer.scatter, Writer.mask, Writer.transfer,
]  # fmt: skip
_UNTRACED: list[Callable[[Writer], None]] = [
    *[Writer.drop] * 5, *[Writer.call] * 2, Writer.define, Writer.evaluate, Writer.read,
    Writer.move, Writer.rebind,
]  # fmt: skip
