"""Python values between ranks. Every rank must make the same calls in the same order."""

import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from burnish import signals
from burnish.distributed.faults import as_text, from_text
from burnish.distributed.group import alone, world
from burnish.errors import BurnishError, Interrupted

Item = TypeVar("Item")
Result = TypeVar("Result")

_LONGEST_STEP = timedelta(minutes=30)


def all_gather(value: Result) -> list[Result]:
    """Every rank's value, in rank order."""
    if world().size == 1:
        return [value]
    from torch import distributed

    values: list[Any] = [None] * world().size
    distributed.all_gather_object(values, value, world().host)
    return values


def broadcast(value: Result) -> Result:
    if world().size == 1:
        return value
    from torch import distributed

    held = [value]
    distributed.broadcast_object_list(held, 0, world().host)
    return value if world().rank == 0 else held[0]


def total(*numbers: int) -> Sequence[int]:
    return numbers if world().size == 1 else _reduced(numbers, "SUM")


def largest(*numbers: int) -> Sequence[int]:
    return numbers if world().size == 1 else _reduced(numbers, "MAX")


def together(work: Callable[[], Result]) -> list[Result]:
    """Each rank does its own `work`, and gets the results of all. An error on one is raised on all."""
    if world().size == 1:
        return [work()]
    result, error = None, None
    try:
        with alone():
            result = work()
    except (BurnishError, Interrupted) as failure:
        error = failure
    outcomes = all_gather((result, error and _portable(error)))
    if first := error or next((failure for _, failure in outcomes if failure), None):
        raise first
    return [result for result, _ in outcomes]  # type: ignore[misc]


def on_rank_zero(work: Callable[[], Result]) -> Result:
    """The first rank does `work`, and all get its result."""
    return together(work if world().rank == 0 else lambda: None)[0]  # type: ignore[arg-type, return-value]


def in_turn(work: Callable[[], Result]) -> Result:
    """Every rank does `work`, but each node's first rank before the others, which then find its cache filled."""
    results: list[Result] = []
    for has_turn in (world().local_rank == 0, world().local_rank > 0):
        together(lambda: results.append(work()) if has_turn else None)  # noqa: B023
    return results[0]


def divided(items: Sequence[Item], work: Callable[[Sequence[Item]], Sequence[Result]]) -> Sequence[Result]:
    """`work(items)`, which gives a result for each item, with each rank doing every n-th."""
    rank, size = world().rank, world().size
    if size == 1:
        return work(items)

    def own_share() -> Sequence[Result]:
        with signals.stop_at_once():
            return work(items[rank::size]) if rank < len(items) else []

    shares = together(own_share)
    return [shares[position % size][position // size] for position in range(len(items))]


def _reduced(numbers: Sequence[int], operation: str) -> list[int]:
    import torch
    from torch import distributed

    values = torch.tensor(numbers, dtype=torch.long, device="cpu")
    work: Any = distributed.all_reduce(values, getattr(distributed.ReduceOp, operation), world().host, async_op=True)
    work.wait(_LONGEST_STEP)  # a node that loses its power closes no connection
    return values.tolist()


def _portable(error: BaseException) -> BaseException:
    """An exception with arguments of its own may not survive pickling."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return from_text(as_text(error))
