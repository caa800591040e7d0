"""Client for Sandpit, which runs untrusted code in sandboxes. Only the names listed here are offered to users."""

from ._async_client import AsyncClient
from ._client import Client
from ._errors import ConflictError, InvalidJobError, NotFoundError, SandpitError, UnavailableError
from ._job import Check, File, Job, Limits, Network, Step, Test
from ._result import Frame, Result, TestResult

__all__ = [
    "AsyncClient", "Client",
    "Check", "File", "Job", "Limits", "Network", "Step", "Test",
    "Frame", "Result", "TestResult",
    "ConflictError", "InvalidJobError", "NotFoundError", "SandpitError", "UnavailableError",
]
