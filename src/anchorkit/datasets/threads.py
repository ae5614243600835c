"""Lets one stage of a read work while the stage before it goes on."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_ITEMS_AHEAD = 2


def map_in_thread(
    function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """`map`, with the calls made in order by another thread while this one fetches the next items.

    Few items are under way at once, which bounds memory and the wait on Ctrl-C.
    """
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        waiting: deque[Future[_Result]] = deque()
        for item in items:
            waiting.append(pool.submit(copy_context().run, function, item))
            if len(waiting) > _ITEMS_AHEAD:
                yield waiting.popleft().result()
        for future in waiting:
            yield future.result()
