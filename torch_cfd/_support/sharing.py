"""Share tasks among the processes of a job, and stream their results to the leader.

A process takes the next task when it is free, so none waits for a slower one. The leader works too, and has a thread
for each other process. A result travels only when the leader is ready to store it, so the leader holds one foreign
result at a time, however many processes there are.

    worker                        its thread on the leader
    WANT_TASK              ->
                           <-     a task's number, or STOP
    HAVE_RESULT, a result  ->
                           <-     GO_ON, or STOP
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from torch_cfd._support import cluster
from torch_cfd.errors import ReportedError

Task = TypeVar("Task")
Result = TypeVar("Result")

LEADER = 0
WANT_TASK = -1
HAVE_RESULT = -2
GO_ON = -3
STOP = -4


def share(tasks: Sequence[Task], work: Callable[[Task], Iterable[Result]], store: Callable[[Result], None]) -> None:
    """Do every task on some process. All processes must call this, and all raise the first error that any meets.

    Args:
        tasks: The same on every process.
        work: Yields a task's results. It must not wait for other processes.
        store: Takes each result on the leader, one at a time, and a task's results in their order.
    """
    dispatcher = _Dispatcher(len(tasks), store)
    if cluster.is_leader():
        dispatcher.run(lambda number: work(tasks[number]))
    else:
        _work_for_leader(lambda number: work(tasks[number]))
    cluster.on_leader(dispatcher.raise_failure)


class _Dispatcher(Generic[Result]):
    """The leader's side."""

    def __init__(self, count: int, store: Callable[[Result], None]) -> None:
        self.numbers = iter(range(count))
        self.store = store
        self.lock = threading.Lock()
        self.failures: list[BaseException] = []
        self.lost: list[int] = []

    def run(self, work: Callable[[int], Iterable[Result]]) -> None:
        threads = [threading.Thread(target=self._serve, args=(rank,)) for rank in range(1, cluster.size())]
        for thread in threads:
            thread.start()
        try:
            self._work(work)
            for thread in threads:
                thread.join()
        except BaseException as error:
            self.failures.append(error)  # which stops the others at their next message
            for thread in threads:
                thread.join()
            if not isinstance(error, cluster.SHARED_ERRORS):
                raise
        if self.lost:
            raise ReportedError(f"process {self.lost[0]} has stopped. Run the same command again to continue.")

    def raise_failure(self) -> None:
        if self.failures:
            raise self.failures[0]

    def _work(self, work: Callable[[int], Iterable[Result]]) -> None:
        for number in iter(self._next_number, STOP):
            for result in work(number):
                with self.lock:
                    self.store(result)
                if self._is_stopping():
                    return

    def _is_stopping(self) -> bool:
        return bool(self.failures or self.lost)

    def _next_number(self) -> int:
        with self.lock:
            return STOP if self._is_stopping() else next(self.numbers, STOP)

    def _serve(self, rank: int) -> None:
        reply = GO_ON
        try:
            while reply != STOP:
                reply = self._next_number() if _receive(rank) == WANT_TASK else self._take_result(rank)
                _send(reply, rank)
        except RuntimeError:  # its connection has closed
            self.lost.append(rank)

    def _take_result(self, rank: int) -> int:
        with self.lock:
            box: list[Any] = [None]
            dist.recv_object_list(box, rank, device=torch.device("cpu"))
            try:
                if isinstance(box[0], Exception):
                    raise box[0]
                self.store(box.pop())
            except Exception as error:
                self.failures.append(error)
        return STOP if self._is_stopping() else GO_ON


def _work_for_leader(work: Callable[[int], Iterable[Any]]) -> None:
    try:
        for number in iter(_ask_for_task, STOP):
            for result in work(number):
                if _hand_over(result) == STOP:
                    return
    except cluster.SHARED_ERRORS as error:
        _hand_over(error)


def _ask_for_task() -> int:
    with cluster.in_contact():
        _send(WANT_TASK, LEADER)
        return _receive(LEADER)


def _hand_over(result: object) -> int:
    with cluster.in_contact():
        _send(HAVE_RESULT, LEADER)
        dist.send_object_list([result], LEADER, device=torch.device("cpu"))
        return _receive(LEADER)


def _send(message: int, rank: int) -> None:
    dist.send(torch.tensor([message], device="cpu"), rank)


def _receive(rank: int) -> int:
    message = torch.zeros(1, dtype=torch.int64, device="cpu")
    dist.recv(message, rank)
    return int(message)
