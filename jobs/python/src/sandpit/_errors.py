"""Errors. What a program does is never one: that is a Result."""

from __future__ import annotations

import httpx


class SandpitError(Exception):
    """A call was refused, or failed. `field` names the field at fault, and `job_id` the job, where there is one."""

    def __init__(self, message: str, status: int | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.job_id: str | None = None


class InvalidJobError(SandpitError):
    """The job cannot run as it is written."""


class ConflictError(InvalidJobError):
    """Another job or sandbox has this id, or the call does not fit the present state."""


class NotFoundError(SandpitError):
    """There is no such job, queue, artifact, sandbox, file or process."""


class SandboxEndedError(NotFoundError):
    """The live sandbox has ended."""


class QuotaError(SandpitError):
    """The queue has spent a budget. The message says which, and when it resets or what frees it."""


class UnavailableError(SandpitError):
    """The gateway was away, or the queue full, for all of `retry_for`. The job may still run."""


_BY_STATUS: dict[int, type[SandpitError]] = {
    400: InvalidJobError, 413: InvalidJobError, 422: InvalidJobError, 409: ConflictError,
    404: NotFoundError, 410: NotFoundError,
    408: UnavailableError, 429: UnavailableError, 502: UnavailableError, 503: UnavailableError, 504: UnavailableError,
}


def check(response: httpx.Response) -> httpx.Response:
    """Raise the problem that a response holds, if any. Its body must have been read."""
    if response.is_success:
        return response
    kind = _BY_STATUS.get(response.status_code, SandpitError)
    try:
        problem = response.json()
        message, field = problem["detail"], problem.get("field")
        if problem.get("quota"):
            kind = QuotaError
    except (ValueError, KeyError, TypeError):
        message, field = f"HTTP {response.status_code} {response.reason_phrase}", None
    raise kind(message, response.status_code, field)
