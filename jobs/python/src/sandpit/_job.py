"""The shape of a job. The gateway validates it, so these types only guide editors and type checkers."""

from __future__ import annotations

import base64
import uuid
from typing import Any, Literal, TypedDict


class Limits(TypedDict, total=False):
    timeout_s: float
    cpu_s: float
    memory_mb: int
    cpus: float
    pids: int
    disk_mb: int
    output_bytes: int


class Network(TypedDict):
    allow: list[str]


class File(TypedDict, total=False):
    path: str
    content: str | bytes
    base64: str
    executable: bool


class Step(TypedDict, total=False):
    command: str | list[str]
    name: str
    kind: Literal["build", "run"]
    stdin: str
    env: dict[str, str]
    limits: Limits
    network: Network
    continue_on_failure: bool


class Test(TypedDict, total=False):
    name: str
    stdin: str | bytes
    stdin_base64: str
    args: list[str]
    expect: str | bytes
    expect_base64: str
    limits: Limits


class Check(TypedDict, total=False):
    mode: Literal["lines", "tokens", "exact"]
    tolerance: float


# "from" is a keyword, so it cannot stand in a class body.
_Origin = TypedDict("_Origin", {"from": str}, total=False)


class Job(_Origin, total=False):
    id: str
    queue: str
    language: str
    code: str
    command: str | list[str]
    kind: Literal["build", "run"]
    build_only: bool
    steps: list[Step]
    template: str
    image: str
    cwd: str
    user: str
    writable_root: bool
    sandbox: str
    context: str
    files: list[File]
    stdin: str | bytes
    stdin_base64: str
    env: dict[str, str]
    artifacts: list[str]
    tests: list[Test]
    check: Check
    stop_on_failure: bool
    limits: Limits
    build_limits: Limits
    network: Network
    secrets: list[str]
    runtime: str
    reuse: str
    keep_workspace: bool
    remove: list[str]
    caches: list[str]
    start_within_s: float
    max_attempts: int
    labels: dict[str, str]


def prepare(job: Job | None, fields: dict[str, Any]) -> dict[str, Any]:
    """Give the job as JSON values, with an id: that is what makes a retry safe. The caller's own are not changed."""
    prepared: dict[str, Any] = {**(job or {}), **fields}
    if "from_" in prepared:
        prepared["from"] = prepared.pop("from_")
    prepared["id"] = prepared.get("id") or uuid.uuid4().hex
    if isinstance(prepared.get("files"), (list, tuple)):
        prepared["files"] = [_encode_bytes(file, "content", "base64") for file in prepared["files"]]
    if isinstance(prepared.get("tests"), (list, tuple)):
        prepared["tests"] = [
            _encode_bytes(_encode_bytes(test, "stdin", "stdin_base64"), "expect", "expect_base64")
            for test in prepared["tests"]
        ]
    encoded: dict[str, Any] = _encode_bytes(prepared, "stdin", "stdin_base64")
    return encoded


def _encode_bytes(fields: Any, name: str, encoded_name: str) -> Any:
    if not isinstance(fields, dict) or not isinstance(fields.get(name), (bytes, bytearray)):
        return fields
    rest = {key: value for key, value in fields.items() if key != name}
    return {**rest, encoded_name: base64.b64encode(fields[name]).decode()}
