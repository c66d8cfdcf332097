"""KeyboardInterrupt at a chosen moment, where a real signal would come at any."""

import itertools
import sys


def interrupted_everywhere(action):
    """Runs the action once for each Python function that it enters, interrupts it there, and yields."""
    action()  # imports and caches are not the subject
    for moment in itertools.count():
        entered = itertools.count()

        def trace(*_, moment=moment, entered=entered):
            if next(entered) == moment:
                raise KeyboardInterrupt

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            action()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        if next(entered) <= moment:
            assert moment, "the action ran no Python"
            return
        yield
