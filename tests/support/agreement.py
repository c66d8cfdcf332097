"""Holds explain, copy=False and the trace to one answer."""

import pytest

import tensorway as tw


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
