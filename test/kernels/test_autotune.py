"""The autotuner. Its kernels really run, but the tests say how long each took."""

import numpy as np
import pytest

import lazygraph as lg
from lazygraph import lang
from lazygraph.runtime.profile import Profile


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The programs that were timed. Those with blocks of 32 are the fastest."""
    programs, record = [], Profile.record

    def faked(self, program, run):
        programs.extend([program] * (run.name == "scaled"))
        record(self, program, run._replace(seconds=1 if "32 at a time" in program.text else 2))

    monkeypatch.setattr(Profile, "record", faked)
    with lg.configure(cache=str(tmp_path)):
        yield programs


@lg.kernel
def scaled(y, x, block):
    i = lang.tile(y.shape[0], block)
    y[i] = y[i] + x[i] * block  # so that the result shows the choice


def tuned():
    return lg.autotune(block=[16, 32, 64])(scaled)


def test_the_fastest_runs_once_on_the_real_arguments(device, timed):
    y = lg.arange(101) + 1
    tuned()(y[1:], y[:-1])
    np.testing.assert_array_equal(y, np.arange(1, 102) + 32 * np.arange(101))
    assert len(set(timed)) == 3


def test_a_choice_is_kept_on_disk_for_each_shape(device, timed):
    for size, count in [(100, 3), (100, 0), (128, 3)]:
        y = lg.zeros(size)
        timed.clear()
        tuned()(y, lg.ones(size))  # a new tuner, which has nothing in memory
        assert (len(set(timed)), y.tolist()) == (count, [32] * size)


def test_a_given_argument_is_not_tuned(device, timed):
    y = lg.zeros(100)
    tuned()(y, lg.ones(100), block=16)
    assert y.tolist() == [16] * 100 and not timed


def test_tuning_under_jit_is_not_replayed(device, timed):
    kernel, y = tuned(), lg.zeros(200)
    step = lg.jit(lambda x, at: kernel(y[at : at + 100], x + 1))
    for at in (0, 100, 100):
        step(lg.ones(100), lg.variable("at", 0, 100).bind(at))
    assert y.tolist() == [64] * 100 + [128] * 100
    assert step.captures == 1 and len(set(timed)) == 3


def test_a_choice_that_the_device_refuses_is_skipped(device, timed, monkeypatch):
    compile_kernel = lg.get_device(device).kernel

    def refusing(program):
        if "32 at a time" in program.text or "16 at a time" in program.text:
            raise lg.DeviceError("too large")
        return compile_kernel(program)

    y, x = lg.zeros(100).realize(), lg.ones(100).realize()
    monkeypatch.setattr(lg.get_device(device), "kernel", refusing)
    with pytest.raises(lg.DeviceError, match="no choice suits scaled: too large"):
        lg.autotune(block=[16, 32])(scaled)(y, x)
    tuned()(y, x)
    assert y.tolist() == [64] * 100


def test_errors():
    with pytest.raises(TypeError, match=r"above @lg\.kernel"):
        lg.autotune(block=[1])(scaled.__wrapped__)
    for choices in ({"size": [1]}, {"block": []}):
        with pytest.raises(ValueError, match="must be an argument, with at least one value"):
            lg.autotune(**choices)(scaled)
