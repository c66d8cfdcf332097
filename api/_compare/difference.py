"""Measures how far one tensor is from another, a piece at a time and in double precision."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from tensorway.core import _native, pickling
from tensorway.core.backends import registry
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import ArgumentError, TensorwayError, UnsupportedError, located
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU
from tensorway.core.types.dtypes import DType

Array: TypeAlias = np.ndarray[Any, Any]

# rtol, and atol for values of magnitude 1. They allow for the rounding of a whole model, not of one step.
DEFAULTS = {
    dtypes.float64: 1e-7,
    dtypes.complex128: 1e-7,
    dtypes.float32: 1e-4,
    dtypes.complex64: 1e-4,
    dtypes.float16: 1e-2,
    dtypes.bfloat16: 5e-2,
} | {each: 0.125 for each in dtypes.FLOATS if each.bits <= 8}

_PIECE = 1 << 16
_SAMPLES = 256
_MASK = 1e30
"""Attention masks add the lowest float, which stands for minus infinity and would drown every sum."""

_READ = Reason("it is compared on the host", "copy", asked=True)


@dataclass(frozen=True, slots=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    check_dtype: bool = True

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            is_number = isinstance(value, int | float | np.floating) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 <= value < math.inf):
                raise ArgumentError(f"{name} must be a finite number that is 0 or more, not {value!r}")


@pickling.record
@dataclass(frozen=True, slots=True)
class Difference:
    """How one output or layer differs. The figures are None where there are no values to compare."""

    name: str
    problems: tuple[str, ...] = ()
    """Of "values", "nan", "inf", "shape", "dtype", "missing" (from the candidate) and "extra"."""
    reference_shape: tuple[int, ...] | None = None
    candidate_shape: tuple[int, ...] | None = None
    reference_dtype: str | None = None
    candidate_dtype: str | None = None
    max_abs_error: float | None = None
    max_abs_index: tuple[int, ...] | None = None
    max_rel_error: float | None = None
    """Over the elements where the reference is not 0."""
    max_rel_index: tuple[int, ...] | None = None
    error: float | None = None
    """The norm of the difference over the norm of the reference."""
    cosine: float | None = None
    out_of_tolerance: float | None = None
    """The share of the elements, from 0 to 1."""
    nan_mismatches: int = 0
    inf_mismatches: int = 0
    shared_nans: int = 0
    rtol: float | None = None
    atol: float | None = None

    @property
    def ok(self) -> bool:
        return not self.problems


@pickling.record
@dataclass(frozen=True, slots=True)
class Layer(Difference):
    """The difference at one layer, which is named by its module path or its ONNX value name."""

    onnx_name: str | None = None
    fused: tuple[str, ...] = ()
    """Other modules that the export merged with it. A fault may lie in any of them."""
    growth: float = 0.0
    """Its `error`, less the largest among the layers that feed it. 0 for a value inside a module."""
    suspects: tuple[str, ...] = ()
    """If it diverges, the unmatched modules that ran before it, nearest first. They may hold the fault."""
    module: str | None = None
    """The path of its module, if the model says."""
    nodes: tuple[str, ...] = ()
    """The ONNX nodes that compute it. In a quantized model, all those to exclude for it to run in float."""
    effect: float | None = None
    """In a quantized model, the `error` at the output if this layer alone were quantized."""
    weights: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The `error` of each of its quantized weights, by name."""

    @property
    def weight_error(self) -> float | None:
        return max(self.weights.values(), default=None)


def as_array(name: str, value: object) -> Array:
    """A tensor as an array on the host, and strings or Python values as NumPy holds them."""
    is_other = isinstance(value, np.ndarray) and dtype_of(value) is None
    if is_other or not _native.is_tensor(value):
        return np.asarray(value)
    try:
        view, numpy = _native.read(value), registry.backend("numpy")
        if view._metadata and view._metadata.quant:  # its integers alone are not its values
            return _native.hand_off(view, numpy, dtype=dtypes.float32, device=CPU)  # type: ignore[no-any-return]
        why = _READ if view.device.on_host and numpy.obstacles(view) else None
        return _native.hand_off(view, numpy, device=CPU, why=why)  # type: ignore[no-any-return]
    except TensorwayError as error:
        raise located(error, f"tensor {name!r}") from error.__cause__


def dtype_of(array: Array) -> DType | None:
    """None for strings, dates, records and objects, which are equal or not."""
    try:
        return dtypes.dtype(array.dtype)
    except UnsupportedError:
        return None


def _dtype_name(array: Array) -> str:
    return "string" if array.dtype.kind in "OU" else str(dtype_of(array) or array.dtype)


def absent(name: str, reference: Array | None, candidate: Array | None) -> Difference:
    return replace(
        _described(name, reference, candidate), problems=("extra" if reference is None else "missing",)
    )


def _described(name: str, a: Array | None, b: Array | None) -> Difference:
    shapes = (None if each is None else each.shape for each in (a, b))
    names = (None if each is None else _dtype_name(each) for each in (a, b))
    return Difference(name, (), *shapes, *names)  # type: ignore[arg-type]


def measure(name: str, a: Array, b: Array, tolerance: Tolerance) -> Difference:
    """`a` is the reference."""
    found, kinds = _described(name, a, b), (dtype_of(a), dtype_of(b))
    problems = []
    if found.reference_dtype != found.candidate_dtype and (tolerance.check_dtype or None in kinds):
        problems.append("dtype")
    if a.shape != b.shape:
        return replace(found, problems=("shape", *problems))
    if not a.size or (problems and None in kinds):
        return replace(found, problems=tuple(problems))
    if kinds[0] is None or kinds[1] is None:
        share = float(np.mean(_unequal(a, b)))
        return replace(found, problems=("values",) if share else (), out_of_tolerance=share)

    with np.errstate(all="ignore"):
        figures, wrong = _figures(a, b, max(DEFAULTS.get(each, 0.0) for each in kinds if each), tolerance)
    counts = {"values": wrong, "nan": figures["nan_mismatches"], "inf": figures["inf_mismatches"]}
    return replace(found, problems=(*(word for word, count in counts.items() if count), *problems), **figures)


def distance(found: Difference) -> float:
    """Its `error`, or infinity where that leaves something out."""
    return math.inf if found.error is None or found.nan_mismatches or found.inf_mismatches else found.error


def is_float(array: Array) -> bool:
    return dtype_of(array) in dtypes.FLOATS


def _unequal(a: Array, b: Array) -> Array:
    """NaN equals NaN, and NaT NaT, in each field of a record too."""
    if a.dtype.names and a.dtype.names == b.dtype.names:
        fields = [_unequal(a[name], b[name]).reshape(*a.shape, -1).any(-1) for name in a.dtype.names]
        return np.asarray(np.any(fields, 0))
    return np.asarray((a != b) & ((a == a) | (b == b)))


@dataclass(slots=True)
class _Piece:
    start: int
    a: Array
    b: Array
    """Both are 0 where either is not finite, or both hold the same mask."""
    gap: Array
    nans: int = 0
    infs: int = 0
    shared_nans: int = 0


def _pieces(first: Array, second: Array) -> Iterator[_Piece]:
    wide = np.complex128 if "c" in (first.dtype.kind, second.dtype.kind) else np.float64
    long_integers = all(each.dtype.kind in "iu" and each.itemsize == 8 for each in (first, second))
    flat = [each.reshape(-1) if each.flags.c_contiguous else each.flat for each in (first, second)]
    for start in range(0, first.size, _PIECE):
        x, y = (each[start : start + _PIECE] for each in flat)
        a, b = x.astype(wide), y.astype(wide)
        piece = _Piece(start, a, b, np.abs(a - b))
        if long_integers:  # beyond 2**53, different integers are the same double
            high, low = ((x >> 32).astype(wide) - (y >> 32), (x & 0xFFFFFFFF).astype(wide) - (y & 0xFFFFFFFF))
            piece.gap = np.abs(high * 2**32 + low)
        elif not (np.abs(a).max() < _MASK and np.isfinite(piece.gap.max())):
            nan_a, nan_b, same = np.isnan(a), np.isnan(b), a == b
            odd = ~(np.isfinite(a) & np.isfinite(b))
            piece.nans, piece.shared_nans = int((nan_a != nan_b).sum()), int((nan_a & nan_b).sum())
            piece.infs = int((odd & ~(nan_a | nan_b | same)).sum())
            odd |= same & (np.abs(a) >= _MASK)
            a[odd] = b[odd] = piece.gap[odd] = 0
        yield piece


def _norm(values: Array) -> float:
    # Not BLAS, whose threads would fight the frameworks' own over pieces this small.
    sizes = np.abs(values)
    largest = float(sizes.max())
    return largest * math.sqrt(np.square(sizes / largest).sum()) if 0 < largest < math.inf else largest


def _small_slices(a: Array, typical: float) -> dict[int, Array]:
    """For each axis that has slices far smaller than the whole, the size that sets each slice's atol.

    A detector's scores lie beside its coordinates, whose rounding must not excuse them.
    """
    found = {}
    for axis, length in enumerate(a.shape if typical > 1 and a.dtype.kind != "c" else ()):
        if a.size >= 4 * length:  # a shorter slice may be small by chance
            others = tuple(other for other in range(a.ndim) if other != axis)
            ends = (extreme.reduce(a, others).astype(np.float64) for extreme in (np.fmax, np.fmin))
            peaks = np.maximum(*map(np.abs, ends))
            if (far := peaks < typical / 30).any():
                found[axis] = np.where(far, np.maximum(peaks, 1), typical)
    return found


def _figures(a: Array, b: Array, default: float, tolerance: Tolerance) -> tuple[dict[str, Any], int]:
    norm_a = norm_b = norm_gap = 0.0
    samples = []
    for piece in _pieces(a, b):
        norm_a, norm_b = math.hypot(norm_a, _norm(piece.a)), math.hypot(norm_b, _norm(piece.b))
        norm_gap = math.hypot(norm_gap, _norm(piece.gap))
        differing = piece.a[piece.gap > 0]
        samples.append(np.abs(differing[:: (differing.size // _SAMPLES) | 1]))

    # The default atol follows the values' size, but a few huge values must not excuse the others.
    sizes = np.sort(np.concatenate(samples))
    median = float(sizes[(sizes.size - 1) // 2]) if sizes.size else 0.0
    typical = min(norm_a / math.sqrt(a.size), max(1.0, median)) or 1.0
    error = norm_gap / (norm_a or norm_b or 1.0)
    # Rounding in a deep float32 model has a long tail: ResNet-50 has an error of 2e-6, and elements at 2e-4.
    unit = default * (10 if default == DEFAULTS[dtypes.float32] and error < default / 5 else 1)
    rtol = default if tolerance.rtol is None else float(tolerance.rtol)
    atol = unit * typical if tolerance.atol is None else float(tolerance.atol)

    small = _small_slices(a, typical) if norm_gap and unit and tolerance.atol is None else {}

    wrong = nans = infs = shared_nans = 0
    dot, worst_abs, worst_rel = 0.0, (0.0, 0), (0.0, 0)
    for piece in _pieces(a, b):
        nans, infs, shared_nans = nans + piece.nans, infs + piece.infs, shared_nans + piece.shared_nans
        if not norm_gap:
            continue
        size = np.abs(piece.a)
        allowed: Any = atol
        for axis, sizes in small.items():
            at = (
                np.arange(piece.start, piece.start + size.size)
                // math.prod(a.shape[axis + 1 :])
                % a.shape[axis]
            )
            allowed = np.minimum(allowed, unit * sizes[at])
        wrong += int(np.count_nonzero(piece.gap > allowed + rtol * size))
        worst_abs = _worse(worst_abs, piece.gap, piece.start)
        worst_rel = _worse(worst_rel, np.where(size > 0, piece.gap / size, 0), piece.start)
        if norm_a and norm_b:
            dot += float(((piece.a / norm_a).conj() * (piece.b / norm_b)).sum().real)

    def index(worst: tuple[float, int]) -> tuple[int, ...] | None:
        return tuple(map(int, np.unravel_index(worst[1], a.shape))) if worst[0] else None

    figures = {
        "max_abs_error": worst_abs[0],
        "max_abs_index": index(worst_abs),
        "max_rel_error": worst_rel[0],
        "max_rel_index": index(worst_rel),
        "error": error,
        "cosine": None if not (norm_a and norm_b) else max(-1.0, min(1.0, dot)) if norm_gap else 1.0,
        "out_of_tolerance": (wrong + nans + infs) / a.size,
        "nan_mismatches": nans,
        "inf_mismatches": infs,
        "shared_nans": shared_nans,
        "rtol": rtol,
        "atol": atol,
    }
    return figures, wrong


def _worse(worst: tuple[float, int], errors: Array, start: int) -> tuple[float, int]:
    at = int(errors.argmax())
    return (float(errors[at]), start + at) if errors[at] > worst[0] else worst
