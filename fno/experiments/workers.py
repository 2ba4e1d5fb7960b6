"""Run independent jobs side by side, in processes that end with their parent."""

import multiprocessing
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TypeVar

import torch

from torch_cfd._support.progress import progress

Key = TypeVar("Key")
Result = TypeVar("Result")


def in_parallel(work: Mapping[Key, Callable[[], Result]], jobs: int) -> dict[Key, Result]:
    """Call each function, and return the results under the same keys.

    Args:
        work: Functions that can be pickled.
        jobs: How many run at once. They share torch's threads.
    """
    jobs = min(jobs, len(work))
    results = {}
    with ExitStack() as stack:
        bar = stack.enter_context(progress("runs", len(work), unit="run"))
        outcomes: Iterator[Result] = map(operator.call, work.values())
        if jobs > 1:
            threads = max(1, torch.get_num_threads() // jobs)
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(jobs, _start_worker, (threads,)))
            outcomes = pool.imap(operator.call, work.values())
        for key, outcome in zip(work, outcomes):
            results[key] = outcome
            bar.update()
    return results


def _start_worker(threads: int) -> None:
    """The parent takes Ctrl-C, and a worker ends with it even after a kill."""
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
