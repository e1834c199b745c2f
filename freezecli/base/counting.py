"""Say how far a long loop is."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def with_progress(items: Sequence[Item], subject: str, progress: Callable[[str], None]) -> Iterator[Item]:
    """Yield the items, and before each report such as `verifying: call 3 of 20`, for the subject `verifying: call`."""
    for number, item in enumerate(items, start=1):
        progress(f"{subject} {number} of {len(items)}")
        yield item
