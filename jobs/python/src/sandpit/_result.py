"""What comes back: results and live output."""

from __future__ import annotations

import base64
import dataclasses
from dataclasses import dataclass, field
from typing import Any


class _Output:
    """Gives the exact bytes of the two streams. It is no dataclass, so it adds no arguments."""

    stdout: str
    stderr: str
    raw: dict[str, Any]

    @property
    def stdout_bytes(self) -> bytes:
        return _exact(self.stdout, self.raw.get("stdout_base64"))

    @property
    def stderr_bytes(self) -> bytes:
        return _exact(self.stderr, self.raw.get("stderr_base64"))


@dataclass(frozen=True)
class TestResult(_Output):
    """The outcome of one of a job's tests. Every field, newer ones too, is in `raw`."""

    # Otherwise pytest takes the class for a test, wherever it is imported.
    __test__ = False

    name: str
    passed: bool
    status: str
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    signal: str | None = None
    stdout: str = ""
    stderr: str = ""
    wall_ms: float = 0
    cpu_ms: float = 0
    starved_ms: float = 0
    peak_memory_mb: float = 0
    raw: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Result(_Output):
    """A job's outcome, or its state while it is queued or running. Every field, newer ones too, is in `raw`."""

    id: str
    queue: str
    status: str
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    signal: str | None = None
    stdout: str = ""
    stderr: str = ""
    stdout_dropped: int = 0
    stderr_dropped: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list, repr=False)
    artifacts: list[dict[str, Any]] = field(default_factory=list, repr=False)
    egress: list[dict[str, Any]] = field(default_factory=list, repr=False)
    workspace: dict[str, Any] | None = field(default=None, repr=False)
    labels: dict[str, str] = field(default_factory=dict, repr=False)
    attempts: int = 0
    queue_ms: float = 0
    run_ms: float = 0
    cpu_ms: float = 0
    peak_memory_mb: float = 0
    raw: dict[str, Any] = field(default_factory=dict, repr=False)
    tests: list[TestResult] = field(default_factory=list, repr=False)
    tests_passed: int = 0
    displays: list[dict[str, str]] = field(default_factory=list, repr=False)
    cell: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.status == "succeeded"

    @property
    def template(self) -> str:
        """The template that the job ran in, as name:version, or empty."""
        return str(self.raw.get("template", ""))

    @property
    def value(self) -> str | None:
        """The text of the last expression's value, if code that ran in a context had one."""
        index = (self.cell or {}).get("value")
        return None if index is None or index >= len(self.displays) else self.displays[index].get("text/plain")

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "running")


@dataclass(frozen=True)
class Frame:
    """A piece of live output. Its type is start, stdout, stderr or end; a second start marks a retry."""

    type: str
    seq: int
    attempt: int
    step: int
    data: bytes
    status: str | None

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


def read_result(raw: dict[str, Any]) -> Result:
    known = known_fields(Result, raw)
    known["tests"] = [TestResult(**known_fields(TestResult, test)) for test in raw.get("tests") or []]
    return Result(**known)


def known_fields(shape: Any, raw: dict[str, Any]) -> dict[str, Any]:
    """Give the arguments of a dataclass that has the field `raw`."""
    names = [known.name for known in dataclasses.fields(shape)]
    return {**{name: raw[name] for name in names if raw.get(name) is not None}, "raw": raw}


def read_frame(raw: dict[str, Any]) -> Frame:
    data = _exact(raw.get("data", ""), raw.get("base64"))
    return Frame(raw["type"], raw.get("seq", 0), raw["attempt"], raw["step"], data, raw.get("status"))


def _exact(text: str, encoded: str | None) -> bytes:
    return base64.b64decode(encoded) if encoded else text.encode()
