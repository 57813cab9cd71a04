"""Keeps records by name, and counts of them, as watches show them."""

from collections import Counter
from typing import TypeVar

R = TypeVar("R")


def index(records: dict[str, R], key: str, record: R, present: bool) -> None:
    """An empty key is left out."""
    if key and present:
        records[key] = record
    elif records.get(key) is record:  # a relist shows a namesake before it removes this one
        del records[key]


def tally(counter: Counter[R], key: R, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
