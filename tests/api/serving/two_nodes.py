"""Runs a Python script on the head of a Ray cluster of two nodes, which have no route to anything else.

    python tests/api/serving/two_nodes.py SCRIPT ARGUMENTS...

Each node has its own network, processes and /dev/shm, and so its own object store. One virtual cable joins
them. It needs util-linux's unshare, iproute2's ip, and root or a system that allows user namespaces. All of
it ends with this process.

The script finds the cluster in RAY_ADDRESS. To kill the second node, it kills the process SECOND_NODE.
"""

import os
import runpy
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

HEAD, SECOND, PORT = "10.213.0.1", "10.213.0.2", 6379
HOME = "/dev/shm/home"
EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "ray_inference.py"
ISOLATED = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
ROLE = "TWO_NODES_ROLE"


def call(command):
    subprocess.run(command.split(), check=True)


def isolate(name):
    """No name is looked up outside, and Ray asks no metadata service."""
    assert os.getpid() == 1
    socket.sethostname(name)
    call("mount -t tmpfs tmpfs /dev/shm")
    os.mkdir(HOME)
    files = {"hosts": f"127.0.0.1 localhost\n{HEAD} head\n{SECOND} second\n", "resolv.conf": ""}
    for file, text in files.items():
        Path(HOME, file).write_text(text)
        if Path("/etc", file).exists():
            call(f"mount --bind {HOME}/{file} /etc/{file}")
    call("ip link set lo up")
    runpy.run_path(str(EXAMPLE))["keep_ray_offline"](HOME)


def start_node(address, **settings):
    """`ray start` joins a cluster only if it may probe for the node's address, which the example forbids."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    call(f"ip address add {address}/30 dev cable")
    call("ip link set cable up")
    routes = subprocess.check_output(["ip", "route"], text=True).splitlines()
    assert [line.split()[0] for line in routes] == ["10.213.0.0/30"], routes
    parameters = RayParams(
        node_ip_address=address,
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=512 * 2**20,
        include_dashboard=False,
        temp_dir="/dev/shm/ray",
        **settings,
    )
    return Node(parameters, head=address == HEAD, shutdown_at_exit=False, spawn_reaper=False)


def unroutable(pid):
    """How often something in that process's network tried to reach an address with no route."""
    names, values = (line.split() for line in Path(f"/proc/{pid}/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def second():
    isolate("second")
    print("isolated", flush=True)
    input()
    start_node(SECOND, gcs_address=f"{HEAD}:{PORT}")
    print("started", flush=True)
    sys.stdin.read()


def head():
    isolate("head")
    other = subprocess.Popen(
        [*ISOLATED, sys.executable, __file__],
        env=os.environ | {ROLE: "second"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert other.stdout.readline() == "isolated\n"
    # This process keeps the second network, and so the cable, when that node is killed.
    keeper = subprocess.Popen(["nsenter", f"--net=/proc/{other.pid}/ns/net", "sleep", "infinity"])
    call(f"ip link add cable type veth peer name cable netns {other.pid}")
    start_node(HEAD, gcs_server_port=PORT, _system_config={"health_check_period_ms": 500})
    print(file=other.stdin, flush=True)
    assert other.stdout.readline() == "started\n"
    cluster = {"RAY_ADDRESS": f"{HEAD}:{PORT}", "SECOND_NODE": str(other.pid)}
    status = subprocess.run([sys.executable, *sys.argv[1:]], env=os.environ | cluster).returncode
    assert (unroutable("self"), unroutable(keeper.pid)) == (0, 0), "something tried to leave the cluster"
    sys.exit(status)


def main():
    if missing := [tool for tool in ("unshare", "nsenter", "mount", "ip") if not shutil.which(tool)]:
        sys.exit(f"two Ray nodes need {', '.join(missing)}: install util-linux, mount and iproute2")
    isolated = [*ISOLATED, "--map-root-user"] if os.geteuid() else ISOLATED
    if subprocess.run([*isolated, "true"]).returncode:
        sys.exit("two Ray nodes need namespaces, which this user cannot make: run as root")
    # The nodes have separate home folders, so they get their shared token this way.
    settings = {ROLE: "head", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    os.execvpe(isolated[0], [*isolated, sys.executable, *sys.argv], os.environ | settings)


if __name__ == "__main__":
    {"head": head, "second": second, None: main}[os.environ.get(ROLE)]()
