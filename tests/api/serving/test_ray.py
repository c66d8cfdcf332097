"""examples/ray_inference.py on real clusters."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

EXAMPLE = ROOT / "examples" / "ray_inference.py"
HEAD, SECOND = "10.213.0.1", "10.213.0.2"
KILLING = f"""
import os, runpy, signal, sys
import ray

sys.argv[1:] = ["--address", os.environ["RAY_ADDRESS"]]
example = runpy.run_path({str(EXAMPLE)!r})
example["main"]()
print("--")
ray.init()
for index, line in enumerate(example["predictions"](actors=2, batches=16)):
    print(line)
    if index == 3:
        os.kill(int(os.environ["SECOND_NODE"]), signal.SIGKILL)
print("--", sorted((node["NodeManagerAddress"], node["Alive"]) for node in ray.nodes()))
"""


def run(*command):
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def nodes_of_right_answers(text):
    ending = ": right, and read in place"
    return [line.removesuffix(ending).split()[-1] for line in text.splitlines() if line.endswith(ending)]


def test_ray_actors_read_tensors_in_place():
    assert nodes_of_right_answers(run(EXAMPLE)) == ["127.0.0.1"] * 6


@pytest.mark.namespaces
def test_two_nodes_give_right_answers_though_one_is_killed_in_mid_run():
    whole, killed, states = run(Path(__file__).with_name("two_nodes.py"), "-c", KILLING).split("\n--")
    assert sorted(nodes_of_right_answers(whole)) == [HEAD] * 3 + [SECOND] * 3
    nodes = nodes_of_right_answers(killed)
    assert (len(nodes), set(nodes[:4]), set(nodes[-4:])) == (16, {HEAD, SECOND}, {HEAD})
    assert str([(HEAD, True), (SECOND, False)]) in states
