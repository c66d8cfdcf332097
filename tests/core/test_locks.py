import subprocess
import sys

import pytest

from support import run_python
from support.systems import needs_fork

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


@needs_fork
@pytest.mark.parametrize("error", ["KeyboardInterrupt", "SystemExit"])
def test_a_fork_waits_through_a_signal_and_then_reports_it(error):
    code = f"""
        import os, signal, sys, threading, time, warnings
        from tensorway.plugins import fork_safe_lock
        warnings.simplefilter("ignore")
        reported = []
        sys.unraisablehook = lambda report: reported.append(report.exc_type.__name__)
        lock, inside, handled, whole = fork_safe_lock(), threading.Event(), threading.Event(), []
        main = threading.get_ident()

        def handler(_, frame):
            if not handled.is_set() and frame.f_code.co_name == "__enter__":
                handled.set()
                raise {error}

        def hold():
            with lock:
                inside.set()
                while not handled.wait(0.01):
                    signal.pthread_kill(main, signal.SIGUSR1)
                time.sleep(0.05)
                whole.append(True)

        threading.Thread(target=hold).start()
        inside.wait()
        signal.signal(signal.SIGUSR1, handler)
        if not os.fork():
            os._exit(not (whole and lock.acquire(False)))
        print(*reported, os.wait()[1], lock._is_owned())
    """
    assert run_python(code).split() == [error, "0", "False"]


@needs_fork
def test_ctrl_c_during_the_fork_itself_leaves_no_lock_held():
    code = """
        import _thread, os, signal, sys
        os.register_at_fork(after_in_parent=_thread.interrupt_main)
        from tensorway.plugins import fork_safe_lock
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = id  # it may land in another library's hook
        lock = fork_safe_lock()
        try:
            os.fork() or os._exit(0)
        except KeyboardInterrupt:
            pass
        print(os.wait()[1], lock._is_owned())
    """
    assert run_python(code) == "0 False"
