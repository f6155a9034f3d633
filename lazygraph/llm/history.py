"""Which tokens a model's state has seen, and how it goes back to an earlier one.

A positional cache, such as attention's, is cut short by forgetting its tail. A recurrent state
cannot be rewound, so a few copies of it are kept. Those hold none of the caches, and so each is
valid only while the tokens before it are: a snapshot is always of a prefix of `History.tokens`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import lazygraph as lg

MAX_SNAPSHOTS = 6
_TAIL = 32  # tokens: a prompt that was edited once is likely to be edited again this near its end


class Snapshot(NamedTuple):
    position: int
    tensors: list[lg.Tensor]
    hidden: lg.Tensor | None  # at the end of a prompt: what the next token is chosen from


class Resumption(NamedTuple):
    """What is left to do for a prompt."""

    parts: list[range]  # of the tokens to read, with a snapshot due before each
    hidden: lg.Tensor | None  # if there are none


class History:
    def __init__(self, state: Sequence[Any]) -> None:
        """`state` has a tuple of tensors for each layer. A cache's class says `is_positional`."""
        layers = (layer for layer in state if not getattr(layer, "is_positional", False))
        recurrent = [tensor for layer in layers for tensor in layer]
        self._is_recurrent = bool(recurrent)
        self.tokens: list[int] = []
        self.version = 0  # counts changes
        self.snapshots: list[Snapshot] = []  # in order of position
        self._is_sure = True  # False if a change was interrupted, and the state is anywhere

        def load(values: Sequence[Any]) -> None:
            for tensor, value in zip(recurrent, values):
                tensor.assign(value)

        self._save = lg.jit(lambda: [tensor.copy() for tensor in recurrent])
        self._load, self._clear = lg.jit(load), lg.jit(lambda: load([0] * len(recurrent)))

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The block changes the state, and then `tokens` to match."""
        self._is_sure, self.version = False, self.version + 1
        yield
        self._is_sure = True

    def reset(self) -> None:
        self._rewind(0, None)

    def _rewind(self, position: int, snapshot: Snapshot | None) -> None:
        with self.changing():
            self.snapshots = [kept for kept in self.snapshots if kept.position <= position]
            del self.tokens[position:]
            if self._is_recurrent and snapshot:
                self._load(snapshot.tensors)
            elif self._is_recurrent:
                self._clear()

    def resume(self, prompt: list[int]) -> Resumption:
        """Go to the latest state that is on the way to the end of a prompt."""
        held, end = len(self.tokens), len(prompt)
        differences = (at for at, (a, b) in enumerate(zip(self.tokens, prompt)) if a != b)
        shared = next(differences, min(held, end))
        if self._is_sure and shared == held < end:  # the prompt only goes on from the state
            return Resumption([range(held, end)], None)
        reach = min(shared, end - 1)  # the last token is read again, unless its output was kept
        for snapshot in reversed(self.snapshots):
            if snapshot.position == shared == end and snapshot.hidden is not None:
                self._rewind(end, snapshot)
                return Resumption([], snapshot.hidden)
        if not self._is_recurrent:
            self._rewind(reach, None)
            return Resumption([range(reach, end)], None)
        nearest = next((x for x in reversed(self.snapshots) if x.position <= reach), None)
        cuts = [nearest.position if nearest else 0]
        self._rewind(cuts[0], nearest)
        # Each cut costs a pass over the weights, so only a prompt that forks from another has any.
        for cut in (min(shared, end - _TAIL), end - _TAIL) if shared else ():
            if cut >= cuts[-1] + _TAIL:
                cuts.append(cut)
        return Resumption([range(*pair) for pair in pairwise([*cuts, end])], None)

    def take_snapshot(self, hidden: lg.Tensor | None = None) -> None:
        position, kept = len(self.tokens), self.snapshots
        if not position or (kept and kept[-1].position == position):
            return
        if len(kept) == MAX_SNAPSHOTS:
            del kept[_least_missed([snapshot.position for snapshot in kept], position)]
        kept.append(Snapshot(position, self._save() if self._is_recurrent else [], hidden))


def _least_missed(positions: list[int], end: int) -> int:
    """Which snapshot to drop: the one that leaves the least gap, for its distance from the end.

    So those near the end stay close together, and older ones thin out.
    """
    marks = [0, *positions, end]
    gaps = [(after - before) / (end - before) for before, after in zip(marks, marks[2:])]
    return gaps.index(min(gaps))
