"""Casts against exact arithmetic, on the values that ml_dtypes and NumPy say each code stands for."""

import bisect
import math
import warnings
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import tensorway as tw

from support.frameworks import COMPLEX, DTYPES, FLOAT8, INTEGERS, SUB_BYTE, assert_same, np_dtype, sample

pytestmark = pytest.mark.usefixtures("instruction_set")

NARROW = ["float16", "bfloat16", *FLOAT8, "float4_e2m1fn"]
ALL_INTEGERS = [*INTEGERS, "int4", "uint4", "int2", "uint2"]


def every_value(name):
    bits = SUB_BYTE.get(name, 8 * np_dtype(name).itemsize)
    return np.arange(2**bits, dtype=f"u{np_dtype(name).itemsize}").view(np_dtype(name))


def as_doubles(array):
    with warnings.catch_warnings(action="ignore"):
        return array.astype(np.float64)


@cache
def ladder(name):
    """The format's values from its smallest up, and then the step that overflows, if it has infinity."""
    values = np.unique(np.abs(as_doubles(every_value(name))))
    steps = values[np.isfinite(values)].tolist()
    return [*steps, 2 * steps[-1] - steps[-2]] if name in ("float16", "bfloat16") else steps


def nearest(number, name):
    steps, size = ladder(name), abs(number)
    above = min(max(bisect.bisect_left(steps, size), 1), len(steps) - 1)
    twice, middle = 2 * Fraction(min(size, steps[-1])), Fraction(steps[above - 1]) + Fraction(steps[above])
    up = twice > middle or (twice == middle and (above % 2 == 0 or name == "float8_e8m0fnu"))
    index = above if up else above - 1
    overflows = index == len(steps) - 1 and name in ("float16", "bfloat16")
    return math.copysign(math.inf if overflows else steps[index], number)


@pytest.mark.parametrize("name", NARROW)
def test_every_code_widens_exactly_and_narrows_back(name):
    codes = every_value(name)
    expected = as_doubles(codes)
    wide = tw.cast(codes, "float64")
    np.testing.assert_array_equal(wide, expected)
    finite = np.isfinite(expected)
    assert_same(wide[finite], expected[finite])
    assert_same(tw.cast(expected[finite], name), codes[finite])


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("source", [np.float64, np.float32])
def test_floats_round_once_to_nearest_even(name, source):
    steps = np.array(ladder(name))
    ties = (steps[:-1] + steps[1:]) / 2
    ties = np.concatenate([ties[:300], ties[300:-300:37], ties[-300:]]).astype(source)
    extremes = np.array([0, np.finfo(source).smallest_subnormal, np.finfo(source).max, np.inf], source)
    numbers = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), extremes])
    if name != "float8_e8m0fnu":
        numbers = np.concatenate([numbers, -numbers])
    result = as_doubles(tw.cast(numbers, name))
    np.testing.assert_array_equal(result, [nearest(number, name) for number in numbers.tolist()])
    if "uz" not in name:
        np.testing.assert_array_equal(np.signbit(result), np.signbit(numbers))


@pytest.mark.parametrize("name", NARROW)
def test_nan_stays_nan_where_there_is_one(name):
    result = as_doubles(tw.cast(np.array([np.nan, -np.nan]), name))
    np.testing.assert_array_equal(result, [0, 0] if name == "float4_e2m1fn" else [np.nan, np.nan])


def test_a_negative_number_has_no_e8m0_form():
    assert np.isnan(as_doubles(tw.cast(np.array([-1.0, -1e-300, -0.0]), "float8_e8m0fnu"))).all()


@pytest.mark.parametrize("name", NARROW)
def test_large_integers_round_once(name):
    numbers = [
        2**top + 2 ** (top - below) + nudge
        for top in (12, 54, 62)
        for below in (1, 8, 11)
        for nudge in (-1, 0, 1)
    ]
    for array in (np.array(numbers, np.int64), np.array([*numbers, 2**64 - 1], np.uint64)):
        assert as_doubles(tw.cast(array, name)).tolist() == [
            nearest(number, name) for number in array.tolist()
        ]


def test_an_integer_rounds_once_to_float32():
    assert tw.cast(np.array([-(2**60 + 2**36 + 1)]), "float32").tolist() == [-(2**60 + 2**37)]


@pytest.mark.parametrize("name", ALL_INTEGERS)
@pytest.mark.parametrize("source", ["float64", "float32", "float16", "bfloat16"])
def test_floats_truncate_and_saturate_to_integers(name, source):
    limits = ml_dtypes.iinfo(np_dtype(name))
    low, high = int(limits.min), int(limits.max)
    edges = np.array([low, high, high + 1], np.float64)
    numbers = [
        *edges,
        *np.nextafter(edges, 0),
        *(edges + 0.9),
        *(edges - 1.1),
        0.99,
        -0.99,
        1.5,
        -1.5,
        1e30,
        -1e30,
    ]
    with warnings.catch_warnings(action="ignore"):
        array = np.array([*numbers, np.inf, -np.inf, np.nan]).astype(np_dtype(source))
    expected = [0 if math.isnan(x) else int(min(max(x, low), high)) for x in as_doubles(array).tolist()]
    assert tw.cast(array, name).tolist() == expected
    assert tw.cast(np.tile(array, 9), name).tolist() == expected * 9  # long enough for vectors


@pytest.mark.parametrize("source", ALL_INTEGERS)
@pytest.mark.parametrize("name", ALL_INTEGERS)
def test_integers_wrap(source, name):
    given, wanted = ml_dtypes.iinfo(np_dtype(source)), ml_dtypes.iinfo(np_dtype(name))
    numbers = [int(given.min), int(given.min) + 1, 0, 1, int(given.max) // 3, int(given.max)]
    expected = [(number - int(wanted.min)) % 2**wanted.bits + int(wanted.min) for number in numbers]
    assert tw.cast(np.array(numbers, np_dtype(source)), name).tolist() == expected


def test_anything_but_zero_is_true():
    assert tw.cast(np.array([0, -0.0, 1e-320, np.nan]), "bool").tolist() == [False, False, True, True]
    assert tw.cast(np.array([0, 1j, 1]), "bool").tolist() == [False, True, True]
    assert tw.cast(np.array([0, 256, 2**40]), "bool").tolist() == [False, True, True]
    assert tw.cast(np.array([0, 2], np.uint8).view(bool), "int8").tolist() == [0, 1]


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("name", DTYPES)
def test_every_pair_of_dtypes_casts_unless_it_would_drop_an_imaginary_part(source, name):
    bits = np.ones(601, bool) if "float8_e8m0fnu" in (source, name) else sample("bool", 601)
    array = bits.astype(np.float32).astype(np_dtype(source))
    if source in COMPLEX and name not in (*COMPLEX, "bool"):
        with pytest.raises(tw.UnsupportedError, match="imaginary"):
            tw.cast(array, name)
    else:
        expected = bits.astype(np.float32).astype(np_dtype(name))
        assert_same(tw.cast(array, name), expected)
        assert_same(tw.cast(tw.as_tensor(array), name).numpy(), expected)


def test_a_copy_keeps_every_bit_of_a_nan():
    codes = every_value("float16")
    assert_same(tw.convert(codes[::-1], "numpy", copy=True), codes[::-1])


@pytest.mark.parametrize("name", SUB_BYTE)
def test_stray_high_bits_read_as_ml_dtypes_reads_them(name):
    array = np.arange(256, dtype=np.uint8).view(np_dtype(name))
    np.testing.assert_array_equal(tw.cast(tw.as_tensor(array), "float64").numpy(), as_doubles(array))
