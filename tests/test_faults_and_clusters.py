"""Real processes: kills, and two torchrun agents that act as two nodes on the loopback interface."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import h5py
import psutil
import pytest
import torch
from helpers import TINY_MODEL, error, flags

import fno

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and the interface lo")
GENERATE = "data-gen forced-turbulence --grid 24 --resolution 16 --warmup 1 --frames 4 --dtype float64 --device cpu"


def start_nodes(line, *more):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    name, *arguments = line.split()
    agent = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = ["--no-python", str(Path(sys.executable).with_name(name)), *arguments, *map(str, more)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return [subprocess.Popen([*agent, f"--node-rank={rank}", *command], env=environment) for rank in (0, 1)]


def on_two_nodes(line, *more):
    assert [node.wait(300) for node in start_nodes(line, *more)] == [0, 0]


def vorticity(path):
    with h5py.File(path) as file:
        return file["vorticity"][:]


def weights(folder):
    return torch.nn.utils.parameters_to_vector(fno.load(folder).parameters())


def test_killed_commands_lose_nothing():
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.faults", "--kills", "2"], cwd=Path(__file__).parents[1], text=True
    )
    assert printed.count("0 with a wrong result") == 5


def test_two_nodes_generate_the_same_samples(run):
    run(GENERATE, "--samples", 5, "--out", "one.h5")
    on_two_nodes(GENERATE, "--samples", 5, "--out", "two.h5")
    assert error(vorticity("two.h5"), vorticity("one.h5")) < 1e-13


def test_a_rerun_with_another_number_of_workers_completes_a_killed_job(run):
    line = GENERATE + " --samples 1500"
    nodes = start_nodes(line)
    while not Path("runs/data.h5.partial").exists():
        assert all(node.poll() is None for node in nodes)
        time.sleep(0.01)
    psutil.Process(nodes[1].pid).children()[0].kill()
    assert all(node.wait(300) != 0 for node in nodes)
    assert not Path("runs/data.h5").exists()
    run(line)
    run(GENERATE, "--samples", 3, "--first-sample", 1497, "--out", "tail.h5")
    assert error(vorticity("runs/data.h5")[-3:], vorticity("tail.h5")) < 1e-13


def test_two_nodes_train_and_finetune_alike(run, dataset):
    settings = [dataset, "--epochs", 2, "--batch-size", 3, "--device", "cpu", *flags(TINY_MODEL)]
    run("fno train --out one", *settings)
    run("fno train --out two --stop-after 1", *settings)
    on_two_nodes("fno train --out two", *settings)
    assert error(weights("two"), weights("one")) < 1e-5
    run("finetune --model one --out one.h5 --data", dataset)
    on_two_nodes("finetune --device cpu --model one --out two.h5 --data", dataset)
    assert error(vorticity("two.h5"), vorticity("one.h5")) < 1e-13
