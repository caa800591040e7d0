"""Client for Sandpit, which runs untrusted code in sandboxes. Only the names listed here are offered to users."""

from ._async_client import AsyncClient
from ._client import Client
from ._errors import ConflictError, InvalidJobError, NotFoundError, SandpitError, UnavailableError
from ._job import File, Job, Limits, Network, Step
from ._result import Frame, Result

__all__ = [
    "AsyncClient", "Client",
    "File", "Job", "Limits", "Network", "Step",
    "Frame", "Result",
    "ConflictError", "InvalidJobError", "NotFoundError", "SandpitError", "UnavailableError",
]
