"""A test that takes `device` runs on the CPU and on OpenCL, each as the default device."""

import os

import pytest

import lazygraph as lg


def open_opencl():
    try:
        return lg.get_device("opencl")
    except lg.DeviceError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(params=["cpu", "opencl"])
def device(request):
    if request.param == "opencl":
        open_opencl()
    with lg.configure(device=request.param):
        yield request.param
