"""Steps that Ctrl-C cannot part.

Python runs a signal's handler only between bytecodes, so never within a call that stays in C. A finalizer
that is written in Python can be cut short, and the KeyboardInterrupt is then lost too.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import call

Step = Callable[[], object]


def in_one_call(*steps: Step, then: Iterable[object] = ()) -> Callable[[], list[object]]:
    """A function, good for one call, that takes the steps, exhausts `then`, and returns all they gave.

    Each must be built in, or a `partial` or an iterator over such functions.
    """
    return partial(list, chain(map(call, steps), then))
