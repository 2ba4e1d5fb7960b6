"""Four processes on the loopback interface, in one job that goes through several cases."""

import json
import multiprocessing
import os
import socket
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from torch_cfd._support import cluster
from torch_cfd._support.sharing import share
from torch_cfd.errors import InputError, ReportedError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and the interface lo")
RANKS = 4
RESULT_BYTES = 2**21


def others_go_on_while_one_is_slow(folder):
    """Task 0 ends only after all the others have been stored."""
    stored = []

    def work(task):
        while task == 0 and not (folder / "rest").exists():
            time.sleep(0.01)
        yield from ((task, part) for part in range(3))

    def store(result):
        stored.append(result)
        if len(stored) == 3 * 11:
            (folder / "rest").touch()

    share(range(12), work, store)
    return stored


def results_held_by_the_leader():
    def work(_):
        if cluster.is_leader():
            time.sleep(0.2)
        else:
            yield from (np.zeros(RESULT_BYTES, np.uint8) for _ in range(4))

    tracemalloc.start()
    share(range(RANKS), work, lambda _: time.sleep(0.02))
    return tracemalloc.get_traced_memory()[1] / RESULT_BYTES


def error_when(rank, failure):
    def work(task):
        if cluster.rank() == rank:
            failure()
        time.sleep(0.01)
        yield task

    try:
        share(range(10**6), work, lambda _: None)
    except ReportedError as error:
        return str(error)


def refuse():
    raise InputError("bad sample")


def member(rank, port, folder: Path):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS))
    cluster.start("cpu")
    outcome = {
        "patience": dist.group.WORLD._get_backend(cluster.start("cpu")).options._timeout.days,
        "stored": others_go_on_while_one_is_slow(folder),
        "held": results_held_by_the_leader(),
        "errors": [error_when(0, refuse), error_when(2, refuse)],
    }
    (folder / f"{rank}.json").write_text(json.dumps(outcome))
    (folder / f"{rank}.death").write_text(error_when(3, lambda: os._exit(1)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=member, args=(rank, port, folder)) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    return folder


def outcome(folder, rank=0):
    return json.loads((folder / f"{rank}.json").read_text())


def test_a_slow_process_holds_up_no_other_and_is_waited_for(folder):
    stored = outcome(folder)["stored"]
    assert stored[-3:] == [[0, 0], [0, 1], [0, 2]]
    assert sorted(stored, key=lambda result: result[0]) == [[task, part] for task in range(12) for part in range(3)]
    assert outcome(folder)["patience"] >= 7


def test_the_leader_holds_one_result_at_a_time(folder):
    assert 1 <= outcome(folder)["held"] < 2.5  # the result, and the bytes that it came in


def test_all_stop_with_the_first_error(folder):
    assert [outcome(folder, rank)["errors"] for rank in range(RANKS)] == [["bad sample"] * 2] * RANKS


def test_a_dead_process_ends_the_job(folder):
    assert "process 3 has stopped" in (folder / "0.death").read_text()
