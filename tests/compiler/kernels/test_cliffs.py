"""Cliffs are found where they are, and the usual blocks of many architectures have none."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.compiler import cliffs as sweep
from tests.helpers.oracle import Case
from trivet.compiler.ir import F16, Buffer, apply
from trivet.compiler.ir.builder import Builder
from trivet.compiler.kernels.cliffs import Roofline
from trivet.compiler.kernels.counters import Access, Requests, counters_of
from trivet.targets import named

HOPPER = named("sm_90")


@pytest.mark.parametrize(("stride", "lanes", "sectors", "lines"), [(1, 32, 2, 1), (64, 32, 32, 32), (8, 16, 8, 2)])
def test_requests_are_counted_as_a_cache_sees_them(stride, lanes, sectors, lines):
    x, y = Buffer("x", F16, 1 << 20, "input"), Buffer("y", F16, 1 << 20, "output")
    b = Builder("copy", HOPPER, [x, y], groups=5, threads=64)
    for i in b.serial(3):
        place = (b.group * 3 + i) * 64 + b.thread
        with b.when(b.lane < lanes):
            b.store(y[place], x[b.let("source", place * stride)])
    requests = counters_of(b.finish(), HOPPER, ()).requests[Access(x, 2)]
    assert requests == Requests(30, 30 * 2 * lanes, 30 * sectors, 30 * lines)
