"""All that the two clients share: which requests to make, how to read answers, and when to try again."""

from __future__ import annotations

import base64
import json
import os
import random
import time
import uuid
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx

from ._errors import ConflictError, InvalidJobError, SandpitError, UnavailableError
from ._result import Frame, Result, read_frame, read_result

# A wait is cut into pieces that outlast no proxy's idle timeout.
WAIT_S = 25
# How far `map` may run ahead of a slow job, in multiples of its concurrency.
LOOKAHEAD = 8
PASSING_FAULTS = (httpx.TransportError, UnavailableError)


def http_options(url: str | None, token: str | None) -> dict[str, Any]:
    url = (url or os.environ.get("SANDPIT_URL") or "").strip()
    token = (token or os.environ.get("SANDPIT_TOKEN") or "").strip()
    if not url.startswith(("http://", "https://")):
        raise SandpitError("pass the gateway's http:// or https:// address as url, or set SANDPIT_URL")
    if not token or not token.isascii() or not token.isprintable():
        raise SandpitError("pass a token, or set SANDPIT_TOKEN; `sandpit token create` makes one")
    return {
        "base_url": url,
        "headers": {"Authorization": f"Bearer {token}"},
        "timeout": httpx.Timeout(WAIT_S + 35, connect=10),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=256),
    }


@dataclass(frozen=True)
class Call:
    method: str
    job_id: str
    path: str
    params: dict[str, str | int]
    content: bytes | None = None

    def arguments(self) -> dict[str, Any]:
        headers = {"Content-Type": "application/json"} if self.content else {}
        return {"method": self.method, "url": self.path, "params": self.params, "content": self.content,
                "headers": headers}


def submit(job: dict[str, Any], queue: str | None, wait: bool) -> Call:
    return Call("POST", job["id"], "/v1/jobs", _params(None if job.get("queue") else queue, wait), encode(job, "job"))


def encode(fields: dict[str, Any], what: str) -> bytes:
    try:
        return json.dumps(fields, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise InvalidJobError(f"the {what} is not JSON: {error}") from error


def about(method: str, job_id: str, queue: str | None, suffix: str = "", wait: bool = False) -> Call:
    return Call(method, job_id, f"/v1/jobs/{segment(job_id)}{suffix}", _params(queue, wait))


def replay(job_id: str, queue: str | None) -> Call:
    """The new job's id is made here, so that a call which is repeated runs it once."""
    new_id = uuid.uuid4().hex
    return Call("POST", new_id, f"/v1/jobs/{segment(job_id)}/replay", {**_params(queue, wait=True), "new_id": new_id})


def segment(name: str) -> str:
    """Give an id as a part of a path."""
    if not name:
        raise InvalidJobError("id: is empty", field="id")
    # Dots too, or ".." would be read as a step up the path.
    return quote(name, safe="").replace(".", "%2E")


def artifact(result: Result, path: str) -> bytes | Call:
    """Give a small artifact itself, or the call that fetches a large one."""
    for listed in result.artifacts:
        if listed["path"] == path and "base64" in listed:
            return base64.b64decode(listed["base64"])
    return about("GET", result.id, result.queue, "/artifacts/" + quote(path))


def _params(queue: str | None, wait: bool) -> dict[str, str | int]:
    params: dict[str, str | int] = {"queue": queue} if queue else {}
    return {**params, "wait_s": WAIT_S} if wait else params


def rejection(job: dict[str, Any], queue: str | None, error: InvalidJobError) -> Result:
    """Stand in for the result of a job that the gateway refused, so that one bad job does not end a `map`."""
    reason = "id_conflict" if isinstance(error, ConflictError) else "invalid_job"
    return read_result({"id": job["id"], "queue": job.get("queue") or queue or "", "labels": job.get("labels"),
                        "status": "rejected", "reason": reason, "message": str(error)})


def check_concurrency(concurrency: int) -> None:
    if concurrency < 1:
        raise ValueError("concurrency must be at least 1")


class Retries:
    """Paces the tries at one call. The time counts from the first of a run of faults."""

    def __init__(self, retry_for: float, job_id: str | None = None) -> None:
        self._retry_for = retry_for
        self._job_id = job_id
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._delay = 0.05

    def pause_after(self, fault: Exception) -> float:
        """Give the seconds to wait, or raise UnavailableError."""
        if self._since is None:
            self._since = time.monotonic()
        left = self._since + self._retry_for - time.monotonic()
        if left <= 0:
            error = fault if isinstance(fault, UnavailableError) else UnavailableError(
                f"cannot reach the gateway: {fault!r}")
            error.job_id = self._job_id
            raise error from (None if error is fault else fault)
        self._delay = min(2 * self._delay, 4)
        return min(left, self._delay * random.uniform(0.5, 1.5))


class Events:
    """Reads a job's server-sent events, across reconnects."""

    def __init__(self, job_id: str, queue: str | None, after: int) -> None:
        self._call = about("GET", job_id, queue, "/output")
        self._after = after
        self._rest = b""
        self.ended = False

    def arguments(self) -> dict[str, Any]:
        self._rest = b""
        return {**self._call.arguments(), "headers": {"Last-Event-ID": str(self._after)}}

    def feed(self, chunk: bytes) -> list[Frame]:
        # Split as bytes: text would also be split at the line separators of Unicode, which output may hold.
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        frames = [read_frame(json.loads(line[len(b"data:"):])) for line in lines if line.startswith(b"data:")]
        for frame in frames:
            self._after, self.ended = max(self._after, frame.seq), frame.type == "end"
        return frames

    def check_ended(self) -> None:
        if not self.ended:
            raise UnavailableError("the output stream broke off")
