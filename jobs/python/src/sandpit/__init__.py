"""Client for Sandpit, which runs untrusted code in sandboxes. Only the names listed here are offered to users."""

from ._async_client import AsyncClient
from ._blocking import Files, Process, Sandbox
from ._client import Client
from ._errors import (
    ConflictError, InvalidJobError, NotFoundError, QuotaError, SandboxEndedError, SandpitError, UnavailableError,
)
from ._files import AsyncFiles, FileEvent, FileInfo
from ._job import Check, File, Job, Limits, Network, Step, Test
from ._processes import AsyncProcess, ProcessExit, ProcessOutput, ProcessState
from ._result import Frame, Result, TestResult
from ._sandbox import AsyncSandbox, SandboxState, Snapshot

__all__ = [
    "AsyncClient", "Client",
    "Check", "File", "Job", "Limits", "Network", "Step", "Test",
    "Frame", "Result", "TestResult",
    "AsyncFiles", "AsyncProcess", "AsyncSandbox", "Files", "Process", "Sandbox",
    "FileEvent", "FileInfo", "ProcessExit", "ProcessOutput", "ProcessState", "SandboxState", "Snapshot",
    "ConflictError", "InvalidJobError", "NotFoundError", "QuotaError", "SandboxEndedError", "SandpitError",
    "UnavailableError",
]
