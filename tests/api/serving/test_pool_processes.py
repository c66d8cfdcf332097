"""SharedPool between real processes, some of which die."""

import gc
import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tensorway import serving

from support import run_python
from support.systems import needs_pool

pytestmark = needs_pool

SCENARIOS = Path(__file__).with_name("pool_scenarios.py")


def run(scenario, method):
    command = [sys.executable, SCENARIOS, scenario, method]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("scenario", ["sharing", "workers_put_too", "inherited_views", "lost_message"])
def test_between_processes(scenario, method):
    run(scenario, method)


def test_ten_thousand_messages_survive_killed_workers():
    run("kills", "fork")


def test_under_a_fork_server():
    run("workers_put_too", "forkserver")


def test_a_kill_inside_the_pools_own_code_harms_no_other_message():
    run("kills_at_any_instruction", "fork")


def test_a_signal_handler_can_close_the_pool():
    run("closed_by_a_signal", "fork")


def test_ctrl_c_is_never_swallowed_and_loses_no_slot():
    run("interrupts", "fork")


def test_a_stopped_process_holds_the_others_up_only_until_their_timeout():
    run("stopped_process", "fork")


def test_a_data_loader_that_breaks_early_does_not_fill_the_pool():
    run("loader_that_breaks_early", "fork")


def test_the_handle_of_any_other_sender_outlives_it_in_a_full_pool():
    run("sender_that_ended", "fork")


def test_a_child_with_no_descriptor_to_spare_leaves_its_parents_locks_alone():
    run("fork_without_descriptors", "fork")


@pytest.fixture
def owner():
    command = [sys.executable, SCENARIOS, "owner", "spawn"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as process:
        process.handles = list(map(bytes.fromhex, process.stdout.readline().split()))
        yield process
        process.kill()


def segments(pid):
    """The status of each file that the process has open in shared memory, by inode."""
    links = [
        link for link in Path(f"/proc/{pid}/fd").iterdir() if str(link.resolve()).startswith("/dev/shm/")
    ]
    return {link.stat().st_ino: link.stat() for link in links}


def test_a_segment_is_reserved_whole_and_is_its_users_alone(owner):
    (status,) = segments(owner.pid).values()
    assert (stat.S_IMODE(status.st_mode), status.st_uid) == (0o600, os.getuid())
    assert status.st_blocks * 512 >= status.st_size > 2**24


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_no_segment_is_left_when_the_owner_ends(owner, ending):
    (status,) = segments(owner.pid).values()
    assert status.st_nlink == 0  # so the kernel frees it with its last descriptor
    owner.kill() if ending == "kill" else owner.stdin.write("exit\n")
    owner.wait()
    assert status.st_ino not in [entry.inode() for entry in os.scandir("/dev/shm")]
    with pytest.raises(serving.StaleHandleError, match="closed"):
        pickle.loads(owner.handles[0])


def test_a_receiver_keeps_its_view_after_the_owner_is_killed_and_then_lets_the_segment_go(owner):
    (inode,) = segments(owner.pid)
    tensor = pickle.loads(owner.handles[0])
    owner.kill()
    owner.wait()
    assert tensor.tolist() == list(range(1000))
    assert inode in segments("self")
    del tensor
    gc.collect()
    assert inode not in segments("self")
    with pytest.raises(serving.StaleHandleError):
        pickle.loads(owner.handles[1])


def test_closing_frees_all_but_the_pages_that_are_held(owner):
    (inode,) = segments(owner.pid)
    tensor = pickle.loads(owner.handles[0])
    owner.stdin.write("close\n")
    assert owner.stdout.readline() == "closed\n"
    assert segments("self")[inode].st_blocks * 512 < 2**22
    assert tensor.tolist() == list(range(1000))


def test_a_receiver_need_import_nothing_first_and_gets_no_framework(owner):
    code = f"""
        import pickle, sys
        print(pickle.loads({owner.handles[0]!r}).numpy().sum())
        print([name for name in ("torch", "onnxruntime", "starlette", "ray") if name in sys.modules])
    """
    assert run_python(code) == "499500\n[]"
