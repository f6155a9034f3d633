"""Devices to test on, and what is left to `--thorough` because PoCL is slow to compile it."""

import gc
import os
import signal

import pytest

import lazygraph as lg
from lazygraph.runtime.opencl import find_devices, is_gpu

THOROUGH = pytest.mark.thorough
OPTIMISED = [
    *("test_expressions", "test_lang", "test_matmul", "test_reductions"),  # aim at generated code
    *("test_replay", "test_sampling"),  # run their kernels for longer than it takes to build them
]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough")


def pytest_configure(config):
    # A process that was started in the background inherits a SIGINT that is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("thorough")])
        items[:] = [x for x in items if not x.get_closest_marker("thorough")]


def pytest_collection_finish():
    # By now PyTorch has made a million objects, which every full collection would scan again.
    gc.freeze()


@pytest.fixture(scope="session")
def is_hurried(request):
    return not request.config.getoption("thorough") and not any(map(is_gpu, find_devices()))


@pytest.fixture(autouse=True)
def quick_builds(request, is_hurried, monkeypatch):
    """PoCL takes half as long over a kernel that it does not optimise."""
    if is_hurried and request.path.stem not in OPTIMISED:
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")


def lacking(reason):
    """A user's machine may lack a driver or a program. CI's may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


def open_opencl():
    try:
        return lg.get_device("opencl")
    except lg.DeviceError as error:
        lacking(error)


def as_default(name):
    if name == "opencl":
        open_opencl()
    with lg.configure(device=name):
        yield name


@pytest.fixture(params=["cpu", "opencl"])
def device(request):
    """The CPU and OpenCL, each as the default device."""
    yield from as_default(request.param)


@pytest.fixture(params=["cpu", pytest.param("opencl", marks=THOROUGH)])
def thorough_device(request):
    """As `device`, for variants of what another test always checks on OpenCL."""
    yield from as_default(request.param)


@pytest.fixture(scope="session")
def graphviz():
    try:
        import pygraphviz  # noqa: F401
    except ImportError as error:
        lacking(error)
