"""The objects that cannot be read or judged, in whole or in part."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from gpupoold.policy.reasons import Cause, Why

# Where an object was set aside. Each has keys of its own.
Stage = Literal[
    "read", "node", "pod", "job", "reclaim", "pool", "workload", "replicas", "rollout", "prefetch"
]


class Note(NamedTuple):
    name: str  # for people, such as "pod team/train-0"
    cause: Cause


class SetAside:
    def __init__(self) -> None:
        self.on_error: Callable[[str, Exception], None] = lambda name, error: None
        self.version = 0
        self._notes = defaultdict[Stage, dict[str, Note]](dict)

    def notes(self) -> set[Note]:
        return {note for notes in self._notes.values() for note in notes.values()}

    def put(self, stage: Stage, key: str, note: Note | None) -> None:
        notes = self._notes[stage]
        self.version += notes.pop(key, None) != note
        if note:
            notes[key] = note

    def keep_only(self, stage: Stage, keys: Container[str]) -> None:
        for key in [key for key in self._notes[stage] if key not in keys]:
            self.put(stage, key, None)

    @contextmanager
    def guard(self, stage: Stage, key: str, name: str) -> Iterator[None]:
        """Confines a fault of ours to the object that brought it out, until it is judged again."""
        try:
            yield
        except Exception as error:
            if key not in self._notes[stage]:
                self.on_error(name, error)
            self.put(stage, key, Note(name, Why.UNJUDGED(type(error).__name__)))
        else:
            self.put(stage, key, None)
