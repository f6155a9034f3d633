"""Comparing with NumPy, and devices that stand in for processors which the tests may not have."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from conftest import open_opencl

import lazygraph as lg
from lazygraph.codegen.llvm.machine import Machine
from lazygraph.lang.target import HOPPER_TILES
from lazygraph.runtime.cpu import CPU

BASELINE = ("64bit", "cmov", "cx8", "sse", "sse2")
AVX2 = (*BASELINE, "avx", "avx2", "f16c", "fma", "sse3", "sse4.1", "sse4.2", "ssse3")
OLDER_CPUS = {"baseline": ("x86-64", BASELINE), "avx2": ("haswell", AVX2)}


@cache
def open_device(name):
    """The CPU or OpenCL; a CPU with features masked; or OpenCL emulating matrix fragments."""
    if name in OLDER_CPUS:
        host, (cpu, features) = Machine.host(), OLDER_CPUS[name]
        if not host.is_x86 or not set(features) <= set(host.features):
            pytest.skip(f"this processor cannot run {name} code")
        return CPU(Machine(host.triple, cpu, features))
    if name == "fragments":
        real = open_opencl()
        room = min(real.target.local_bytes, 226 << 10)
        hopper = {"mma": True, "warpgroups": True, "shuffles": True, "tiles": HOPPER_TILES}
        target = replace(real.target, local_bytes=room, **hopper)
        return type(real)(name, real.device, target)
    if name == "warpgroups":  # the same, with tiles that stay large however few the tasks are
        usual = open_device("fragments")
        target = replace(usual.target, tiles=replace(HOPPER_TILES, tasks=1))
        return type(usual)(name, usual.device, target)
    return open_opencl() if name == "opencl" else lg.get_device(name)


def small_integers(seed, shape, dtype=np.float32):
    """Sums of their products are exact, in whatever order they are taken."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def assert_same(got, expected, ulps=0, note=""):
    """The same shape, dtype and values, signs of zero included. Any NaN matches any other."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), note
    if got.dtype.kind in "biu":
        wrong = got != expected
    else:
        with np.errstate(all="ignore"):
            a, b = got.astype(float), expected.astype(float)
            distance = abs(a - b) / np.spacing(abs(expected)).astype(float)
        close = np.where(a == b, np.signbit(a) == np.signbit(b), distance <= ulps)
        wrong = ~(close | (np.isnan(a) & np.isnan(b)))
    at = np.argwhere(np.atleast_1d(wrong))[:4].tolist()
    assert not wrong.any(), f"{note} at {at}: got {got[wrong][:4]}, not {expected[wrong][:4]}"
