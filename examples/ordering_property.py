"""A property test of your own stateful code. Run it with pytest, or as a script.

The code under test is a ring buffer. The property: whatever is pushed, and wherever evaluation
happens, each push gives the sum of the values before it, in every legal order of the kernels.
"""

from hypothesis import given, settings
from hypothesis import strategies as st

import lazygraph as lg
from lazygraph.testing import check_orders

SIZE = 4


class Ring:
    def __init__(self):
        self.values, self.pushed = lg.zeros(SIZE, lg.int32), 0

    def push(self, value):
        at = lg.variable("at", 0, SIZE - 1).bind(self.pushed % SIZE)
        self.pushed += 1
        return self.replace(at, lg.asarray(value, lg.int32))

    @lg.jit
    def replace(self, at, value):
        total = self.values.sum()  # still lazy when the next line overwrites what it reads
        self.values[at] = value
        return total


@settings(max_examples=20, deadline=None)
@given(st.lists(st.tuples(st.integers(-99, 99), st.booleans()), min_size=1, max_size=8))
def test_each_push_sees_the_values_before_it(pushes):
    def build():
        ring, totals = Ring(), []
        for value, evaluates in pushes:
            totals.append(ring.push(value))
            if evaluates:
                ring.values.realize()
        return totals

    values = [value for value, _ in pushes]
    expected = [sum(values[:at][-SIZE:]) for at in range(len(values))]
    assert check_orders(build, orders=8) == expected


if __name__ == "__main__":
    test_each_push_sees_the_values_before_it()
