"""Keeps records by name, as watches show them."""

from typing import TypeVar

R = TypeVar("R")


def index(records: dict[str, R], key: str, record: R, present: bool) -> None:
    """An empty key is left out."""
    if key and present:
        records[key] = record
    elif records.get(key) is record:  # a relist shows a namesake before it removes this one
        del records[key]
