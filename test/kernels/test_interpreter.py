"""What the checking interpreter reports. `test_lang.py` checks the values that it computes."""

import inspect
import re

import numpy as np
import pytest

import lazygraph as lg
from lazygraph import lang


def line(kernel, text):
    """A pattern for the place of the kernel's line that contains this text."""
    lines, first = inspect.getsourcelines(kernel)
    (number,) = (at for at, source in enumerate(lines, first) if text in source)
    return re.escape(f"{__file__}:{number}")


def test_out_of_range():
    @lg.kernel
    def overrun(out, x):
        i = lang.tile(8, 4)
        ahead = x[i + 1]
        out[i] = ahead

    out = np.zeros(8)
    with pytest.raises(IndexError, match=line(overrun, "i + 1") + ": in task 1,"):
        lang.interpret(overrun, out, np.ones(8))
    assert not out.any()


def test_two_tasks_write_one_element():
    @lg.kernel
    def total(out, x):
        out[0] = lang.sum(x[lang.tile(8, 4)])

    place = line(total, "lang.sum")
    with pytest.raises(
        lg.KernelError, match=rf"{place}: task 1 writes out\[0\].*writes at {place}"
    ):
        lang.interpret(total, np.zeros(1), np.ones(8))


@pytest.mark.parametrize(
    ("step", "message"), [(-1, r"reads x\[3\].*writes"), (1, r"x\[4\].*reads")]
)
def test_one_task_reads_what_another_writes(step, message):
    @lg.kernel
    def shift(x):
        i = lang.tile(8, 4)
        x[i] = x.load(i + step, mask=(i + step >= 0) & (i + step < 8))

    with pytest.raises(lg.KernelError, match=message):
        lang.interpret(shift, np.arange(8))


def test_the_last_of_several_readers_may_not_write():
    @lg.kernel
    def late(out, x):
        task = lang.task(2)
        out[task] = x[0]
        with lang.when(task == 1):
            x[0] = 5

    with pytest.raises(lg.KernelError, match=f"{line(late, '= 5')}.*reads at {line(late, 'k] =')}"):
        lang.interpret(late, np.zeros(2), np.zeros(1))


def test_one_store_gives_an_element_two_values():
    @lg.kernel
    def collide(out, x):
        i = lang.span(4)
        out[i // 2] = x[i]

    lang.interpret(collide, np.zeros(2), np.array([1.0, 1, 2, 2]))
    with pytest.raises(lg.KernelError, match=r"gives out\[1\] different values"):
        lang.interpret(collide, np.zeros(2), np.array([1.0, 1, 2, 3]))


def test_uninitialised_memory():
    @lg.kernel
    def accumulate(out, cleared):
        out[1, lang.span(cleared)] = 0
        out[1, lang.span(3)] += 1

    out = np.ma.masked_all((2, 3))
    with pytest.raises(lg.KernelError, match=line(accumulate, "+=") + r": out\[1, 2\] is read"):
        lang.interpret(accumulate, out, 2)
    lang.interpret(accumulate, out, 3)
    assert out.tolist() == [[None] * 3, [1] * 3]


def test_views_and_containers():
    @lg.kernel
    def copy(targets, sources):
        i = lang.tile(4, 1)
        for target in targets:
            target[i] = sources["x"][i]

    x = np.arange(8)
    lang.interpret(copy, [x[::2], x[::-2]], sources={"x": x[:4]})
    assert x.tolist() == [0, 3, 1, 2, 2, 1, 3, 0]
    with pytest.raises(ValueError, match=r"targets\[0\] and targets\[1\], which overlap"):
        lang.interpret(copy, [x[:4], x[3:7]], sources={"x": x[:4]})
