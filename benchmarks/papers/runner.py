"""Runs the jobs that the studies' parts ask for in a pool of processes, earlier parts first.

A part is a plain function. If it needs results that are not on disk, it raises `MissingResults`,
and is called again from its start once they are there. A stopped command resumes in the same way.
"""

import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from tqdm.auto import tqdm

from .jobs import Data, Job, Setting, write


class Task(NamedTuple):
    job: Job
    setting: Setting
    path: Path  # of its result
    gigabytes: float  # of memory that it needs


class MissingResults(Exception):
    """A part cannot go on until these tasks have run."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks


def together(calls: Mapping[Any, Callable[[], Any]]) -> dict[Any, Any]:
    """Each call's result. The missing results of all calls are asked for at once."""
    results, tasks = {}, list[Task]()
    for name, call in calls.items():
        try:
            results[name] = call()
        except MissingResults as missing:
            tasks += missing.tasks
    if tasks:
        raise MissingResults(tasks)
    return results


def memory(device: torch.device) -> float:
    """The device's whole memory, in GB."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / 2**30
    return psutil.virtual_memory().total / 2**30


class Runner:
    """With several workers, or a deadline, jobs run in processes that each hold the data."""

    def __init__(
        self, data: Data, device: torch.device, workers: int, threads: int, deadline: float | None
    ) -> None:
        self._workers, self._deadline, self._pool = workers, deadline, None
        self._running: dict[futures.Future[None], Task] = {}
        if workers == 1 and deadline is None:
            _set_up(data, device, threads)
            return
        self._memory = memory(device) - workers  # each holds a gigabyte of data and libraries
        # Otherwise glibc returns each step's activations to the system, and asks for them again.
        for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
            os.environ.setdefault(name, str(2**28))
        # Passed as an argument, the images would need more shared memory than a container has.
        self._scratch = tempfile.TemporaryDirectory()
        torch.save(data, file := Path(self._scratch.name, "data.pt"))
        context = multiprocessing.get_context("spawn")
        self._pool = futures.ProcessPoolExecutor(workers, context, _start, (file, device, threads))

    def run(self, parts: Iterable[Callable[[], None]]) -> bool:
        """Whether all of them finished in time."""
        waiting: dict[Callable[[], None], Sequence[Task]] = dict.fromkeys(parts, ())
        with tqdm(desc="Finished", unit=" runs") as bar:
            while True:
                for part, tasks in list(waiting.items()):
                    if all(task.path.exists() for task in tasks):
                        try:
                            part()
                            del waiting[part]
                        except MissingResults as missing:
                            waiting[part] = missing.tasks
                if not waiting or self._left() == 0:
                    return not waiting
                bar.update(self._advance([task for tasks in waiting.values() for task in tasks]))

    def close(self) -> None:
        """Stops the jobs that are running. A network's goes on from its checkpoint next time."""
        if self._pool is not None:
            for worker in multiprocessing.active_children():
                worker.terminate()
            self._pool.shutdown(cancel_futures=True)
            self._scratch.cleanup()

    def _left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def _advance(self, tasks: list[Task]) -> int:
        """Starts the first `tasks` that fit in memory. Returns how many jobs then ended."""
        for task in tasks:
            others = self._running.values()
            if task.path.exists() or any(task.path == other.path for other in others):
                continue
            if self._pool is None:
                _run(task)
                return 1
            needed = task.gigabytes + sum(other.gigabytes for other in others)
            if others and (len(others) == self._workers or needed > self._memory):
                break
            self._running[self._pool.submit(_run, task)] = task
        done, _ = futures.wait(self._running, self._left(), futures.FIRST_COMPLETED)
        for future in done:
            del self._running[future]
            future.result()
        return len(done)


_data: Data


def _set_up(data: Data, device: torch.device, threads: int) -> None:
    global _data
    _data = data.to(device)
    torch.set_num_threads(threads)


def _start(file: Path, device: torch.device, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process serves Ctrl-C
    torch.backends.cudnn.benchmark = True
    _set_up(torch.load(file, weights_only=False, mmap=True), device, threads)


def _run(task: Task) -> None:
    torch.manual_seed(task.setting.get("seed", 0))
    began = time.process_time()
    record = {"setting": task.setting, "result": task.job(_data, **task.setting)}
    text = json.dumps(record | {"seconds": time.process_time() - began})
    write(task.path, lambda partial: partial.write_text(text))
    torch.cuda.empty_cache()  # for the other workers
