"""Keeps a fitted estimator whole when a later fit fails."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def undone_on_failure(estimator: Any) -> Iterator[None]:
    """Puts back the attributes, which a fit must replace and never change in place."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise
