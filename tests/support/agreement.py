"""Holds explain, copy=False and the trace to one answer."""

import pytest

import tensorway as tw

from support.frameworks import assert_same


def converted(value, target, *kinds):
    """The result, once explain, copy=False and the trace agree that it copies for just these reasons."""
    assert [reason.kind for reason in tw.explain(value, target).reasons] == list(kinds)
    if kinds:
        with pytest.raises(tw.CopyRequiredError):
            tw.convert(value, target, copy=False)
    with tw.trace_copies() as trace:
        result = tw.convert(value, target)
    assert len(trace) == bool(kinds)
    return result


def converted_cell(x, target, copies, read, expected):
    """For a cell of a matrix: the result and a forced copy, both right, once every account agrees."""
    explanation = tw.explain(x, target)
    with tw.trace_copies() as trace:
        result = tw.convert(x, target)
    assert_same(read(result), expected)
    assert explanation.copies is copies
    assert [(each.reason, each.nbytes) for each in trace] == [
        ("; ".join(explanation.reasons), explanation.nbytes)
    ] * copies
    if copies:
        with pytest.raises(tw.CopyRequiredError, match="copy=None"):
            tw.convert(x, target, copy=False)
        with tw.no_copies(), pytest.raises(tw.CopyRequiredError, match="no_copies"):
            tw.convert(x, target)
    else:
        with tw.no_copies():
            assert_same(read(tw.convert(x, target, copy=False)), expected)
    forced = tw.convert(x, target, copy=True)
    assert_same(read(forced), expected)
    return result, forced
