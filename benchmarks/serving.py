"""A batch to a worker and an answer back; decoding and encoding a request; and collating a batch."""

import json
import time
from statistics import median

import numpy as np
import torch
import torch.multiprocessing
import tritonclient.http
from timing import nanoseconds, print_machine, table

import tensorway as tw
from tensorway import serving

SHAPE = (42, 3, 224, 224)  # 25.3 MB of float32
ROUNDS, MESSAGES = 12, 8


def worker(pipe):
    """Answers with the batch's last element, so that each way is seen to deliver."""
    torch.set_num_threads(1)
    while (batch := pipe.recv()) is not None:
        answer = float((batch if isinstance(batch, np.ndarray) else batch.numpy())[-1, -1, -1, -1])
        del batch
        pipe.send(answer)


def ways(pool):
    """Each gives the message for a batch that ends in a mark. Making the rest of the batch is not timed."""
    batch, reused = np.ones(SHAPE, np.float32), torch.ones(SHAPE).share_memory_()
    info, reused_array = tw.as_tensor(batch).info, reused.numpy()

    def marked(mark, array=batch):
        array[-1, -1, -1, -1] = mark
        return array

    def in_place(mark):
        tensor = pool.empty(info)
        marked(mark, tensor.numpy())
        return tensor

    def torch_in_place(mark):
        marked(mark, reused_array)
        return reused

    return {
        "pickle": marked,
        "`pool.put`": lambda mark: pool.put(marked(mark)),
        "`pool.empty`, written in place": in_place,
        "PyTorch, a new shared tensor": lambda mark: torch.from_numpy(marked(mark)),
        "PyTorch, copied into one shared tensor": lambda mark: reused.copy_(torch.from_numpy(marked(mark))),
        "PyTorch, one shared tensor written in place": torch_in_place,
    }


def round_trips():
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=worker, args=(theirs,), daemon=True)
    process.start()
    with serving.SharedPool(64 * 2**20) as pool:
        makers = ways(pool)
        times = {name: [] for name in makers}
        for _ in range(ROUNDS):
            for name, make in makers.items():
                for mark in range(MESSAGES):
                    start = time.perf_counter()
                    pipe.send(make(mark))
                    answer = pipe.recv()
                    times[name].append(time.perf_counter() - start)
                    assert answer == mark
    pipe.send(None)
    process.join()
    typical = {name: median(each[MESSAGES:]) for name, each in times.items()}
    rows = [[name, f"{each * 1e3:.2f}", f"{typical['pickle'] / each:.0f}×"] for name, each in typical.items()]
    table(["25 MB to a worker, and an answer", "ms", "as fast as pickle"], rows)


def by_hand(body, headers):
    """The least that a decoder can do. It checks nothing."""
    length = int(headers["Inference-Header-Content-Length"])
    (tensor,) = json.loads(body[:length])["inputs"]
    return np.frombuffer(body, np.float32, offset=length).reshape(tensor["shape"])


def decoding():
    names = {"serving": serving, "by_hand": by_hand, "Result": tritonclient.http.InferResult}
    sizes = {"1 kB": 250, "1 MB": 250_000, "100 MB": 25_000_000}
    calls = {}
    for count in sizes.values():
        x = np.ones(count, np.float32)
        request, response = (
            serving.encode_request({"x": x}),
            serving.encode_response({"x": x}, model_name="m", binary=True),
        )
        offset = int(response.headers["Inference-Header-Content-Length"])
        names |= {f"q{count}": request.body, f"h{count}": request.headers, f"r{count}": response.body}
        names[f"rh{count}"] = response.headers
        calls[count] = [
            f"serving.decode_request(q{count}, h{count}).inputs['x'].numpy()",
            f"by_hand(q{count}, h{count})",
            f"serving.decode_response(r{count}, rh{count}).outputs['x'].numpy()",
            f"Result.from_response_body(r{count}, header_length={offset}).as_numpy('x')",
        ]
    times = nanoseconds([call for each in calls.values() for call in each], names, rounds=30)
    rows = [[size, *(f"{times[call] / 1000:,.1f}" for call in calls[count])] for size, count in sizes.items()]
    table(
        ["binary body, µs", "`decode_request`", "unchecked, by hand", "`decode_response`", "tritonclient"],
        rows,
    )


def padded_by_torch(sequences):
    lengths = torch.tensor([len(each) for each in sequences])
    batch = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    return batch, torch.arange(batch.shape[1]) < lengths[:, None]


def collating():
    rows, lengths = [], np.random.default_rng(0).integers(16, 512, 32).tolist()
    for label, tail, dtype in (
        ("token ids", (), torch.int64),
        ("768 float32 features", (768,), torch.float32),
    ):
        names = {"serving": serving, "peer": padded_by_torch}
        names["xs"] = [torch.ones((length, *tail), dtype=dtype) for length in lengths]
        ours, peer = nanoseconds(["serving.collate(xs, stack=True)", "peer(xs)"], names, rounds=50).values()
        rows.append([label, f"{ours / 1000:,.0f}", f"{peer / 1000:,.0f}", f"{ours / peer:.2f}×"])
    table(["32 sequences of 16 to 512", "`collate`, µs", "`pad_sequence` and a mask, µs", "ratio"], rows)


def padded_by_numpy(sequences):
    shape = len(sequences), max(map(len, sequences))
    batch, mask = np.zeros(shape, np.int64), np.zeros(shape, bool)
    for at, each in enumerate(sequences):
        batch[at, : len(each)] = each
        mask[at, : len(each)] = True
    return batch, mask


def small_batches():
    lengths = [12, 40, 33, 64, 20, 9, 50, 27]
    names = {
        "serving": serving,
        "peer": padded_by_numpy,
        "lengths": lengths,
        "y": np.ones((8, 64, 384), "f4"),
    }
    names["xs"] = list(map(np.arange, lengths))
    names["batch"] = serving.collate(names["xs"])
    rows = []
    for label, *calls in (
        ("`collate`", "serving.collate(xs)", "peer(xs)"),
        ("`split`", "serving.split(y, batch, trim=True)", "[y[at, :n] for at, n in enumerate(lengths)]"),
    ):
        ours, peer = nanoseconds(calls, names, rounds=50).values()
        rows.append([label, f"{ours / 1000:.1f}", f"{peer / 1000:.1f}", f"{ours / peer:.2f}×"])
    table(["8 rows of token ids", "µs", "a NumPy loop, µs", "ratio"], rows)


def main():
    print_machine()
    torch.set_num_threads(1)
    tw.set_num_threads(1)
    round_trips()
    decoding()
    collating()
    small_batches()


if __name__ == "__main__":
    main()
