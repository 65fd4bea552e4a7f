"""A branch on an invented value takes the side that lets the program go on."""

import pickle
import sys

import pytest

from tlpool.adapter.simulated_gpu import invented

GOING_ON = [
    "assert x > 5",
    "assert not x",
    "assert 2 < x < 3 and x != 1, f'{x}'",
    "assert x > 5 or x < -5",
    "if x == 1: raise ValueError",
    "if x == 1:\n for i in range(3): print(i)\n raise ValueError",
    "if x != 1: pass\nelse: sys.exit(1)",
    "is_bad = x < 5\nif is_bad: pytest.fail('bad')",
    "while x > 0: pass",
    "while True:\n if x > 5: break",
    "def done(): return True if x > 5 else False\nwhile not done(): pass",
    "for _ in iter(int, 1):\n if x > 5: break",
]


@pytest.mark.parametrize("value", [1, 1.0])
@pytest.mark.parametrize("code", GOING_ON)
def test_it_neither_fails_nor_loops(code, value):
    names = {"x": invented.number(value), "sys": sys, "pytest": pytest}
    exec(f"{code}\nended = True", names)
    assert names["ended"]


def test_where_both_sides_go_on_the_value_decides():
    x = invented.number(1)
    assert ["small" if x < 5 else "large", "odd" if x == 1 else "even"] == ["small", "odd"]


def test_a_float_stays_invented_through_arithmetic_and_an_integer_does_not():
    zero = invented.number(0.0)
    assert isinstance(abs(1 - 2 * zero) ** 2, invented.InventedFloat) and float(1 / zero) == invented.FLOAT
    assert type(invented.number(1) + 1) is int


def test_invented_values_print_hash_and_pickle_as_plain_ones():
    values = invented.number([True, 1, 0.5])
    assert repr(values) == "[True, 1, 0.5]" and list(map(hash, values)) == [1, 1, hash(0.5)]
    assert list(map(type, pickle.loads(pickle.dumps(values)))) == [bool, int, float]


def test_a_check_for_nan_does_not_end_a_for_loop():
    is_nan = invented.number(False)
    assert not [step for step in range(100) if is_nan]
