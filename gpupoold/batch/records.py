"""Files and batches, as they are stored and as the API shows them."""

import secrets
import time
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import attrs

from gpupoold.api import Json

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
KEPT_FOR = 30 * 24 * 3600  # a file unless it says otherwise, and a batch that has ended


class Status(StrEnum):
    """OpenAI's `finalizing` takes one transaction here, so no batch is ever seen in it."""

    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


UNFINISHED = (Status.VALIDATING, Status.IN_PROGRESS, Status.CANCELLING)


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(6)}"


class Problem(NamedTuple):
    """Why a batch was refused."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Usage(NamedTuple):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


@attrs.frozen
class Submitter:
    """Whom a batch runs for. It holds no secret, and outlasts a token or a change of keys."""

    owner: str
    team: str  # for metrics
    name: str  # these two as in the gateway's `Caller`
    claimed: tuple[str, ...] | None


@attrs.frozen
class File:
    id: str
    owner: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int

    def shown(self) -> Json:
        fields = attrs.asdict(self, filter=attrs.filters.exclude("owner"))
        return {"object": "file", **fields, "status": "processed"}


@attrs.frozen
class Results:
    """A batch's output file or its error file. Bytes past `size` were never committed."""

    file_id: str = attrs.field(factory=lambda: new_id("file-"))
    lines: int = 0
    size: int = 0


@attrs.frozen
class Batch:
    id: str
    submitter: Submitter
    endpoint: str
    input_file_id: str
    completion_window: str
    created_at: int
    expires_at: int
    metadata: Mapping[str, str] | None = None
    results_kept_for: int = KEPT_FOR
    status: Status = Status.VALIDATING
    entered: Mapping[str, int] = attrs.field(factory=dict)  # when, for each status
    problems: tuple[Problem, ...] = ()
    total: int = 0  # until it is validated
    model: str | None = None  # if all its lines have the same
    output: Results = attrs.field(factory=Results)
    errors: Results = attrs.field(factory=Results)
    usage: Usage = attrs.field(factory=Usage)

    @property
    def owner(self) -> str:
        return self.submitter.owner

    @property
    def left(self) -> int:
        return self.total - self.output.lines - self.errors.lines

    def enter(self, status: Status, now: float) -> "Batch":
        passed = ["finalizing"] if status is Status.COMPLETED else []
        entered = dict.fromkeys([*passed, status.value], int(now))
        return attrs.evolve(self, status=status, entered={**self.entered, **entered})

    def shown(self) -> Json:
        """The specification allows no null for what is not known yet, so that is left out."""
        usage, has_ended = self.usage, self.status not in UNFINISHED
        problems = [each._asdict() for each in self.problems]
        optional = {
            "model": self.model,
            "errors": problems and {"object": "list", "data": problems},
            "output_file_id": has_ended and self.output.lines and self.output.file_id,
            "error_file_id": has_ended and self.errors.lines and self.errors.file_id,
        }
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "input_file_id": self.input_file_id,
            "completion_window": self.completion_window,
            "status": self.status.value,
            **{name: value for name, value in optional.items() if value},
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            **{f"{status}_at": at for status, at in self.entered.items()},
            "request_counts": {
                "total": self.total,
                "completed": self.output.lines,
                "failed": self.errors.lines,
            },
            "usage": {
                "input_tokens": usage.input,
                "input_tokens_details": {"cached_tokens": usage.cached},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.input + usage.output,
            },
            "metadata": self.metadata,
        }
