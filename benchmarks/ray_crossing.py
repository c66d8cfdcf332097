"""What it costs to send a tensor to an actor on another Ray node, beside one on the same node.

python tests/api/serving/two_nodes.py benchmarks/ray_crossing.py
"""

import time
from statistics import median

import numpy as np
import ray
from timing import table

import tensorway as tw

SIZES, ROUNDS = {"4 kB": 2**10, "2 MB": 2**19, "25 MB": 42 * 3 * 224 * 224}, 15


@ray.remote
class Reader:
    def last(self, x):
        return float((x if isinstance(x, np.ndarray) else x.numpy())[-1])


def main():
    ray.init()
    here = ray.util.get_node_ip_address()
    (there,) = {node["NodeManagerAddress"] for node in ray.nodes()} - {here}
    near, far = (Reader.options(resources={f"node:{each}": 0.01}).remote() for each in (here, there))
    ways = [(actor, wrap) for actor in (near, far) for wrap in (tw.as_tensor, np.asarray)]
    rows = []
    for label, count in SIZES.items():
        x, times = np.ones(count, np.float32), [[] for _ in ways]
        for mark in range(ROUNDS):
            x[-1] = mark
            for (actor, wrap), found in zip(ways, times, strict=True):
                start = time.perf_counter()
                answer = ray.get(actor.last.remote(ray.put(wrap(x))))
                found.append(time.perf_counter() - start)
                assert answer == mark
        rows.append([label, *(f"{median(each[3:]) * 1e3:.1f}" for each in times)])
    columns = [f"{place}, {kind}" for place in ("same node", "other node") for kind in ("`Tensor`", "NumPy")]
    table(["put, read by an actor, and answered, ms", *columns], rows)


if __name__ == "__main__":
    main()
