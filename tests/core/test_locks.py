import subprocess
import sys

import pytest

INTERRUPTS = """
import random, signal
from tensorway.plugins import fork_safe_lock

signal.signal(signal.SIGALRM, signal.default_int_handler)
chance, lock = random.Random(0), fork_safe_lock()
for _ in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-4))
        while True:
            with lock:
                assert lock._is_owned()
    except KeyboardInterrupt:
        assert not lock._is_owned()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no timer that signals")
def test_ctrl_c_never_leaves_a_lock_held():
    subprocess.run([sys.executable, "-c", INTERRUPTS], check=True, timeout=120)
