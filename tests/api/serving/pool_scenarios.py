"""What test_pool_processes.py runs, each in an interpreter of its own, which is safe to fork.

python pool_scenarios.py SCENARIO START_METHOD
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import random
import resource
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait

import numpy as np

import tensorway as tw
from tensorway import serving


def start(context, target, *args):
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs, *args), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def write_through_each_framework(pipe, queue):
    tensor = queue.get()
    with tw.no_copies():
        tensor.numpy()[0] += 10
        tensor.torch()[1] += 10
        pipe.send(tensor.ort().data_ptr() == tensor.address)
        pipe.send(tensor[1:])


def sharing(context):
    queue = context.Queue()
    process, pipe = start(context, write_through_each_framework, queue)
    with serving.SharedPool(1024) as pool:
        tensor = pool.put(np.arange(3))
        queue.put(tensor)
        assert pipe.recv()
        process.join()
        assert tensor.tolist() == [10, 11, 2]
        assert pipe.recv().address == tensor.address + 8


def doubled(pool, tensor):
    return pool.put(tensor.numpy() * 2)


def workers_put_too(context):
    with serving.SharedPool(2**16) as pool, ProcessPoolExecutor(2, context) as workers:
        workers.submit(int).result()  # a forked worker would keep the tensors that exist when it starts
        futures = [workers.submit(doubled, pool, pool.put(np.full(100, n))) for n in range(20)]
        assert [future.result().tolist() for future in futures] == [[2 * n] * 100 for n in range(20)]
        del futures
        assert pool.empty(2**16, "uint8").size


def report_when_told(pipe, pool, tensor):
    pool.close()
    pipe.recv()
    pipe.send(tensor.tolist())
    pipe.recv()
    tensor.close()
    pipe.send("dropped")
    pipe.recv()


def inherited_views(context):
    """A child has the tensor from its start. Neither process's release may stand for the other's."""
    with serving.SharedPool(64, timeout=0) as pool:
        for parent_drops_first in (True, False):
            tensor = pool.put(np.arange(8))
            process, pipe = start(context, report_when_told, pool, tensor)
            if parent_drops_first:
                tensor.close()
            assert pool.available == 0
            pipe.send(None)
            assert pipe.recv() == list(range(8))
            assert pool.available == 0
            pipe.send(None)
            pipe.recv()
            assert pool.available == (64 if parent_drops_first else 0)
            process.kill()
            process.join()
            tensor.close()
            assert pool.available == 64


def contents(number):
    return np.arange(1 + number * 7919 % 97 * 31, dtype=np.int64) * (number + 1)


def check_and_hold(pipe, pool):
    """Holds its last three messages, and checks each when it comes and again when it is dropped."""
    held = []
    while True:
        number, tensor = pipe.recv()
        held.append((number, tensor.numpy()))
        del tensor
        right = all(np.array_equal(array, contents(n)) for n, array in held)
        del held[:-3]
        pipe.send((number, right, pool.put(-held[-1][1])))


def kills(context):
    """10,000 messages, in a pool that holds about fifty, through four workers that are killed at random."""
    chance, todo, done, killed = random.Random(0), list(range(10_000)), set(), 0
    with serving.SharedPool(50 * 12_000, timeout=60, handle_ttl=60) as pool:
        workers = {}  # by pipe: the process, and the message that it has

        def send(pipe):
            number = workers[pipe][1] = todo.pop() if todo else None
            if number is not None:
                pipe.send((number, pool.put(contents(number))))

        def hire():
            process, pipe = start(context, check_and_hold, pool)
            workers[pipe] = [process, None]
            return pipe

        def receive(pipe):
            number, right, answer = pipe.recv()
            assert right
            assert number == workers[pipe][1]
            assert np.array_equal(answer.numpy(), -contents(number))
            done.add(number)

        for pipe in [hire() for _ in range(4)]:
            send(pipe)
        while len(done) < 10_000:
            pipe = chance.choice(wait(list(workers), 60))
            receive(pipe)
            if len(done) % 800 == 0:
                process, _ = workers.pop(pipe)
                process.kill()
                process.join()
                killed += 1
                pipe = hire()
            send(pipe)
        assert pool.available < pool.nbytes
        for process, _ in workers.values():
            process.kill()
            process.join()
        assert (killed, pool.available) == (12, pool.nbytes)


def churn(pipe, pool):
    pipe.send("started")
    for number in range(10**9):
        back = pickle.loads(pickle.dumps(pool.put(contents(number))))
        assert np.array_equal(back.numpy(), contents(number))


def kills_at_any_instruction(context):
    """Workers die inside the pool's own code, with its mutex held or with a handle on its way."""
    chance = random.Random(0)
    with serving.SharedPool(2**20, handle_ttl=60) as pool:
        mine = {number: pickle.dumps(pool.put(contents(number))) for number in range(5)}
        for _ in range(20):
            workers = [start(context, churn, pool) for _ in range(2)]
            for process, pipe in workers:
                pipe.recv()
                time.sleep(chance.random() / 100)
                process.kill()
                process.join()
                assert process.exitcode == -9
        for number, handle in mine.items():
            assert np.array_equal(pickle.loads(handle).numpy(), contents(number))


def die_unread(pipe):
    pipe.recv_bytes()
    os._exit(1)


def lost_message(context):
    process, pipe = start(context, die_unread)
    with serving.SharedPool(64, timeout=30, handle_ttl=0.1) as pool:
        pipe.send(pool.put(np.arange(8)))
        process.join()
        assert pool.available == 0
        assert pool.put(np.ones(8)).tolist() == [1] * 8


def closed_by_a_signal(context):
    """The handler runs at any point of the pool's own code."""
    for number in range(200):
        pool = serving.SharedPool(64)
        signal.signal(signal.SIGALRM, lambda *_, pool=pool: pool.close())
        signal.setitimer(signal.ITIMER_REAL, 0.001 + number * 1e-6)
        with contextlib.suppress(tw.ClosedError):
            while True:
                assert pool.put(np.arange(8)).tolist() == list(range(8))


def interrupts(context):
    """A real signal, at any point of putting a tensor, opening a handle and dropping them."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    chance, values = random.Random(0), np.arange(8)
    with serving.SharedPool(128, timeout=0) as pool:
        kept = pool.put(-values)
        handle = pickle.dumps(kept)
        for _ in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 5e-4))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    pool.put(values)
                    pickle.loads(handle)
                time.sleep(20)
                raise AssertionError("the interrupt was swallowed")
            except KeyboardInterrupt:
                pass
            assert pool.available == 64
        assert kept.tolist() == (-values).tolist()
        del kept
        assert pool.available == 128


def stop_inside(pipe, pool):
    from tensorway.serving._pool.tickets import Tickets

    Tickets.forget = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    pipe.send(pool.put(np.arange(3)).tolist())


def stopped_process(context):
    with serving.SharedPool(1024, timeout=0.01) as pool:
        tensor = pool.put(np.arange(2))
        handle = pickle.dumps(tensor)
        process, pipe = start(context, stop_inside, pool)
        os.waitpid(process.pid, os.WUNTRACED)
        try:
            for call in (lambda: pool.put(np.ones(1)), lambda: pickle.loads(handle)):
                try:
                    call()
                    raise AssertionError("it went past the mutex")
                except TimeoutError as error:
                    assert "stopped" in str(error)  # noqa: PT017
        finally:
            os.kill(process.pid, signal.SIGCONT)
        assert pipe.recv() == [0, 1, 2]
        assert pickle.loads(handle).tolist() == [0, 1]


def put_and_end(pipe, pool):
    pipe.send(pool.put(np.arange(8)))


def sender_that_ended(context):
    with serving.SharedPool(64, timeout=0) as pool:
        process, pipe = start(context, put_and_end, pool)
        process.join()
        with contextlib.suppress(serving.PoolFullError):
            pool.put(np.zeros(8))
        assert pipe.recv().tolist() == list(range(8))


def loader_that_breaks_early(context):
    """The pool holds nine batches, and each epoch leaves up to four unread."""
    from torch.utils.data import DataLoader

    samples = [np.full(1000, number, np.float32) for number in range(64)]
    with serving.SharedPool(9 * 20_032) as pool:
        collate = functools.partial(serving.collate, pool=pool)
        loader = DataLoader(samples, 4, num_workers=2, collate_fn=collate, multiprocessing_context=context)
        for _ in range(8):
            for step, batch in enumerate(loader):
                assert batch.inputs.numpy()[:, -1].tolist() == list(range(4 * step, 4 * step + 4))
                if step == 1:
                    time.sleep(0.05)  # for the workers to get ahead
                    break
        del batch
        assert pool.available == pool.nbytes


def fork_without_descriptors(context):
    with serving.SharedPool(64, timeout=0) as pool:
        tensor = pool.put(np.arange(8))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        if not (child := os.fork()):
            tensor.close()
            os._exit(pool.available)
        assert os.waitpid(child, 0)[1] == pool.available == 0


def owner(context):
    """Prints two handles, and waits for a line."""
    os.umask(0)
    pool = serving.SharedPool(2**24)
    tensor = pool.put(np.arange(1000))
    print(pickle.dumps(tensor).hex(), pickle.dumps(tensor).hex(), flush=True)
    if input() == "close":
        pool.close()
        print("closed", flush=True)
        input()


if __name__ == "__main__":
    globals()[sys.argv[1]](multiprocessing.get_context(sys.argv[2]))
