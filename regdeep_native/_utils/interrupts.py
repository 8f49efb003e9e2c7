"""Lets Ctrl-C through while one long call of torch, NumPy or scikit-learn runs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
# Fewer multiply-adds than this take a fraction of a second on one core.
_LONG = 2**32


def interruptible(work: float, function: Callable[..., _Result], *args: Any) -> _Result:
    """`function(*args)`, which takes about `work` multiply-adds and must change nothing.

    Python serves a signal only between calls, and a factorisation cannot be cut into pieces. So a
    long call on the CPU runs in another thread. After Ctrl-C it ends there, and is not used. The
    thread is a daemon, since an executor's would keep the program from exiting until then.
    """
    if work < _LONG or any(isinstance(arg, Tensor) and not arg.is_cpu for arg in args):
        return function(*args)
    result: Future[_Result] = Future()

    def run() -> None:
        torch.get_num_threads()  # makes a new thread take on the count that the user has set
        try:
            with torch.no_grad():
                result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    # On Windows, Ctrl-C does not end a wait for a lock.
    while not wait([result], timeout=0.1).done:
        pass
    return result.result()
