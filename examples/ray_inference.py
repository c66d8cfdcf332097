"""Runs a Model in Ray actors. Tensors cross Ray's object store, and are read there with no copy.

python examples/ray_inference.py                  # a cluster on loopback, for this run alone
python examples/ray_inference.py --address auto   # a cluster that is already running
"""

import argparse
import os
import site
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tensorway as tw

WEIGHTS = np.random.default_rng(0).standard_normal((1024, 256), np.float32)


def build_model():
    """As bytes, which reach actors on machines that lack the file."""
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weights"], ["y"])],
        "projection",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 1024])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 256])],
        [numpy_helper.from_array(WEIGHTS, "weights")],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10
    ).SerializeToString()


def keep_ray_offline(home):
    """Makes the nodes that this process starts contact nothing else. Call it before importing ray."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too: no probe for the node's address
    # Even with statistics off, Ray 2.61 asks the clouds' metadata services where it runs, unless this
    # file is in the home folder.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    os.environ["HOME"] = home


def start_local_cluster(home):
    keep_ray_offline(home)
    import ray

    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # a TPU would be looked up in a metadata service too
        object_store_memory=256 * 2**20,
        include_dashboard=False,
    )


class Predictor:
    def __init__(self, source):
        self.model = tw.Model(source)

    def predict(self, x):
        import ray

        # x is a read-only Tensor on this node's object store, and ONNX Runtime reads it there.
        with tw.no_copies():
            return self.model(x).y, ray.util.get_node_ip_address()


def predictions(actors, batches):
    """Checks each answer, and yields a line about it."""
    import ray

    # If a node dies, Ray starts its actor on another, and runs the calls whose answers were lost again.
    actor = ray.remote(scheduling_strategy="SPREAD", num_cpus=1, max_restarts=3, max_task_retries=3)(
        Predictor
    )
    source, pending = ray.put(build_model()), deque()
    predictors = [actor.remote(source) for _ in range(actors)]
    for index in range(batches):
        x = np.random.default_rng(index).standard_normal((512, 1024), np.float32)
        # A Tensor, unlike a torch.Tensor or an OrtValue, goes into the store as one raw buffer.
        pending.append((x, predictors[index % actors].predict.remote(ray.put(tw.as_tensor(x)))))
        while len(pending) > (2 * actors if index < batches - 1 else 0):
            x, answer = pending.popleft()
            y, node = ray.get(answer)
            np.testing.assert_allclose(y.numpy(copy=False), x @ WEIGHTS, rtol=1e-3, atol=1e-3)
            shared = y.readonly and ray.get(answer)[0].address == y.address
            yield f"{y.shape} from {node}: right, and {'read in place' if shared else 'copied'}"


def main():
    parser = argparse.ArgumentParser(description="Run a small model in Ray actors.")
    parser.add_argument("--address", help="a running cluster's; by default a local one is started")
    address = parser.parse_args().address
    with tempfile.TemporaryDirectory() as home:
        if address is None:
            start_local_cluster(home)
        import ray

        try:
            if address is not None:
                ray.init(address)
            for line in predictions(actors=2, batches=6):
                print(line)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
