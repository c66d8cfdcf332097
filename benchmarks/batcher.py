"""A model behind a socket, under a load from another process: the Batcher beside its alternatives.

    python benchmarks/batcher.py [minilm] [mlp]

Each client sends its next request when it has its answer, and checks that answer. All the servers share one
ONNX Runtime session, and take turns.
"""

import asyncio
import multiprocessing
import selectors
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
from timing import print_machine, table

CLIENTS, MAX_BATCH, MAX_WAIT = (1, 8, 64), 32, 0.002


class MiniLM:
    title, rounds, seconds = "MiniLM, 8 to 128 tokens", 3, 2.0
    pad = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), 0)

    def source(self):
        from huggingface_hub import hf_hub_download

        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    def requests(self, random):
        lengths = np.exp(random.uniform(np.log(8), np.log(128), 97)).astype(int)
        return [random.integers(1000, 30_000, length).tobytes() for length in lengths]

    def inputs(self, data):
        ids = np.frombuffer(data, np.int64)[None]
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    def reply(self, output):
        return output[0].mean(0).tobytes()

    def run_batch(self, session, requests):
        lengths = [each["input_ids"].shape[1] for each in requests]
        batch = {name: np.zeros((len(requests), max(lengths)), np.int64) for name in self.pad}
        for at, request in enumerate(requests):
            for name, x in request.items():
                batch[name][at, : lengths[at]] = x[0]
        (output,) = session.run(None, batch)
        return [output[at : at + 1, :length] for at, length in enumerate(lengths)]


class MLP:
    title, rounds, seconds, pad = "MLP, 256 → 512 → 512 → 10", 13, 0.25, None

    def source(self):
        from onnx import TensorProto, helper, numpy_helper

        random, widths, nodes, weights = np.random.default_rng(0), (256, 512, 512, 10), [], []
        for at in range(3):
            matrix = random.standard_normal(widths[at : at + 2], np.float32) / 16
            weights.append(numpy_helper.from_array(matrix, f"w{at}"))
            nodes.append(helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"h{at}"]))
            nodes.append(helper.make_node("Relu", [f"h{at}"], [f"x{at + 1}"]))
        x, y = (
            helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ["n", widths[at]]) for at in (0, 3)
        )
        graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def requests(self, random):
        return [each.tobytes() for each in random.standard_normal((97, 256), np.float32)]

    def inputs(self, data):
        return {"x0": np.frombuffer(data, np.float32)[None]}

    def reply(self, output):
        return output.tobytes()

    def run_batch(self, session, requests):
        (output,) = session.run(None, {"x0": np.concatenate([each["x0"] for each in requests])})
        return [output[at : at + 1] for at in range(len(requests))]


def load(pipe, cases):
    """For each order, the answers per second and their latencies."""
    while order := pipe.recv():
        path, clients, seconds = order
        selector, latencies, answers, sent = selectors.DefaultSelector(), [], [], 0

        def send(connection, state):
            nonlocal sent
            state[:] = sent % len(cases), time.perf_counter()
            connection.send(cases[state[0]][0])
            sent += 1

        connections = [socket.socket(socket.AF_UNIX) for _ in range(clients)]
        for connection in connections:
            connection.connect(path)
        start = time.perf_counter()
        for connection in connections:
            send(connection, selector.register(connection, selectors.EVENT_READ, []).data)
        while len(latencies) < sent:
            ready = selector.select(60)
            assert ready, "the server does not answer"
            for key, _ in ready:
                answers.append((key.data[0], key.fileobj.recv(2**16)))
                latencies.append((now := time.perf_counter()) - key.data[1])
                if now - start < seconds:
                    send(key.fileobj, key.data)
        for connection in connections:
            connection.close()
        got = np.frombuffer(b"".join(answer for _, answer in answers), np.float32)
        expected = np.frombuffer(b"".join(cases[at][1] for at, _ in answers), np.float32)
        np.testing.assert_allclose(got, expected, atol=1e-3)
        pipe.send((sent / (now - start), latencies))


def by_hand(task, session):
    """As services usually write it: a queue, a task that gathers a batch, and a thread that runs it."""
    queue, loop, thread = asyncio.Queue(), asyncio.get_running_loop(), ThreadPoolExecutor(1)

    async def gather():
        while True:
            batch = [await queue.get()]
            if queue.qsize() + 1 < MAX_BATCH:
                await asyncio.sleep(MAX_WAIT)
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), MAX_BATCH - 1))]
            outputs = await loop.run_in_executor(thread, task.run_batch, session, [x for x, _ in batch])
            for (_, future), output in zip(batch, outputs, strict=True):
                future.set_result(output)

    async def infer(inputs):
        queue.put_nowait((inputs, future := loop.create_future()))
        return await future

    infer.task = asyncio.create_task(gather())
    return infer


def ways(task, session, batcher):
    """For each way, what starts it."""
    import batched

    loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(2)

    async def ours(inputs):
        return (await batcher(inputs))[0]

    async def on_the_loop(inputs):
        return session.run(None, inputs)[0]

    async def on_threads(inputs):
        return (await loop.run_in_executor(threads, session.run, None, inputs))[0]

    library = batched.aio.dynamically(batch_size=MAX_BATCH, timeout_ms=MAX_WAIT * 1000)
    return {
        "`Batcher`": lambda: ours,
        "a call each, blocking the loop": lambda: on_the_loop,
        "a call each, on two threads": lambda: on_threads,
        "a hand-written batcher": lambda: by_hand(task, session),
        "the `batched` library": lambda: library(lambda requests: task.run_batch(session, requests)),
    }


async def compare(task, folder):
    import onnxruntime

    import tensorway as tw
    from tensorway import serving

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the load needs a core too
    session = onnxruntime.InferenceSession(task.source(), options)
    requests = task.requests(np.random.default_rng(0))
    cases = [(data, task.reply(session.run(None, task.inputs(data))[0])) for data in requests]
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=load, args=(theirs, cases), daemon=True)
    process.start()
    theirs.close()

    async def serve(reader, writer):
        while data := await reader.read(2**16):  # a client has one request under way
            writer.write(task.reply(await infer(task.inputs(data))))
        writer.close()

    batcher = serving.Batcher(tw.Model(session), max_batch=MAX_BATCH, max_wait=MAX_WAIT, pad=task.pad)
    async with batcher, await asyncio.start_unix_server(serve, path := f"{folder}/socket"):
        servers = ways(task, session, batcher)
        results = {(clients, name): [] for clients in CLIENTS for name in servers}
        for _ in range(task.rounds):
            for (clients, name), found in results.items():
                before = asyncio.all_tasks()
                infer = ways(task, session, batcher)[name]()
                pipe.send((path, clients, task.seconds))
                found.append(await asyncio.to_thread(pipe.recv))
                await asyncio.sleep(0.01)  # for the connections to close
                for left in (
                    asyncio.all_tasks() - before
                ):  # `batched` would go on polling, and slow the others
                    left.cancel()
    pipe.send(None)
    process.join()
    assert batcher.stats.fallback is None

    def cell(found):
        middle, tail = np.percentile([each for _, latencies in found for each in latencies], [50, 99]) * 1e3
        return f"{median(rate for rate, _ in found):,.0f}/s, {middle:,.2f}, {tail:,.2f}"

    rows = [[name, *(cell(results[clients, name]) for clients in CLIENTS)] for name in servers]
    table([f"{task.title}: answers, median ms, p99 ms", *(f"clients: {each}" for each in CLIENTS)], rows)
    if task.pad:
        await lone_caller(task, session, requests)


async def lone_caller(task, session, requests):
    """Each request in each way, back to back, which shows a difference that the rounds above blur."""
    import tensorway as tw
    from tensorway import serving

    async def direct(inputs):
        return session.run(None, inputs)

    def on_a_thread(inputs):
        return asyncio.get_running_loop().run_in_executor(thread, session.run, None, inputs)

    thread, ratios = ThreadPoolExecutor(1), []
    async with serving.Batcher(tw.Model(session), pad=task.pad) as batcher:
        calls = [direct, batcher, on_a_thread]
        for at, data in enumerate(requests * 3):
            inputs, times = task.inputs(data), np.zeros(3)
            for way in np.roll(range(3), at):
                start = time.perf_counter()
                await calls[way](inputs)
                times[way] = time.perf_counter() - start
            ratios.append(times[1:] / times[0])
    ours, threaded = np.median(ratios, axis=0)
    print(f"\nA lone caller, beside session.run: the Batcher {ours:.3f}×, a plain thread {threaded:.3f}×")


def main():
    print_machine()
    for name in sys.argv[1:] or ("minilm", "mlp"):
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(compare({"minilm": MiniLM, "mlp": MLP}[name](), folder))


if __name__ == "__main__":
    main()
