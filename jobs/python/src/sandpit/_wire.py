"""How the code of live sandboxes reaches the gateway.

That code is written once, as coroutines, and waits only through a Wire. The blocking client's wire never suspends,
so there the coroutines run to their end without an event loop.
"""

from __future__ import annotations

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, Union

import httpx

from . import _protocol as protocol
from ._errors import NotFoundError, SandboxEndedError, SandpitError, UnavailableError, check
from ._result import Result

T = TypeVar("T")
# A function gives the body in pieces, anew for each try.
Body = Union[bytes, Callable[[], Iterator[bytes]], None]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    # A parameter that is None is left out.
    params: dict[str, Any] = field(default_factory=dict)
    body: Body = None
    # Whether it does no harm to send the request again, when the first may have arrived.
    repeatable: bool = True

    def may_follow(self, fault: Exception) -> bool:
        refused = isinstance(fault, UnavailableError) and fault.status == 429 and not callable(self.body)
        return self.repeatable or refused or isinstance(fault, (httpx.ConnectError, httpx.ConnectTimeout))


@dataclass(frozen=True)
class Place:
    """A part of the API, in one queue."""

    wire: Wire
    path: str
    queue: str | None

    def below(self, path: str) -> Place:
        return Place(self.wire, self.path + path, self.queue)

    def request(self, method: str, path: str = "", body: Body = None, /, *, repeatable: bool = True,
                **params: Any) -> Request:
        return Request(method, self.path + path, {"queue": self.queue, **params}, body, repeatable)

    async def ask(self, method: str, path: str = "", body: Body = None, /, *, repeatable: bool = True,
                  **params: Any) -> Any:
        """Give the JSON of the answer, if it has any."""
        request = self.request(method, path, body, repeatable=repeatable, **params)

        async def read(chunks: AsyncIterator[bytes]) -> Any:
            return json.loads(b"".join([chunk async for chunk in chunks]) or b"null")

        return await self.wire.exchange(request, read)


class Wire(ABC):
    def __init__(self, url: httpx.URL, queue: str | None, retry_for: float) -> None:
        self.url, self.queue, self.retry_for = str(url).rstrip("/"), queue, retry_for

    @abstractmethod
    async def run(self, job: dict[str, Any]) -> Result: ...

    @abstractmethod
    async def submit(self, job: dict[str, Any]) -> str: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def aside(self, work: Callable[[], T]) -> T:
        """Do work that blocks, such as on a local file."""

    @abstractmethod
    async def _send(self, request: Request, params: dict[str, Any]) -> httpx.Response: ...

    @abstractmethod
    def _chunks(self, response: httpx.Response) -> AsyncGenerator[bytes, None]: ...

    @abstractmethod
    async def _read(self, response: httpx.Response) -> None: ...

    @abstractmethod
    async def _close(self, response: httpx.Response) -> None: ...

    @asynccontextmanager
    async def _open(self, request: Request) -> AsyncIterator[AsyncIterator[bytes]]:
        params = {name: value for name, value in request.params.items() if value is not None}
        response = await self._send(request, params)
        try:
            if not response.is_success:
                await self._read(response)
                _check(response)
            async with aclosing(self._chunks(response)) as chunks:
                yield chunks
        finally:
            await self._close(response)

    async def exchange(self, request: Request, read: Callable[[AsyncIterator[bytes]], Awaitable[T]]) -> T:
        """Send a request, and read its answer. After a passing fault both begin again, if that is safe."""
        retries = protocol.Retries(self.retry_for)
        while True:
            try:
                async with self._open(request) as chunks:
                    return await read(chunks)
            except protocol.PASSING_FAULTS as fault:
                if not request.may_follow(fault):
                    raise _broken(fault) from fault
                await self.sleep(retries.pause_after(fault))

    async def stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        """Yield an answer in pieces. A fault after the first raises UnavailableError."""
        retries, begun = protocol.Retries(self.retry_for), False
        while True:
            try:
                async with self._open(request) as chunks:
                    async for chunk in chunks:
                        begun = True
                        yield chunk
                return
            except protocol.PASSING_FAULTS as fault:
                if begun:
                    raise _broken(fault) from fault
                await self.sleep(retries.pause_after(fault))

    async def frames(self, request: Request) -> AsyncGenerator[dict[str, Any], None]:
        """Yield the lines of a process's output, or of a watch. The end of the stream raises UnavailableError."""
        rest = b""
        async with aclosing(self.stream(request)) as chunks:
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                for frame in map(json.loads, filter(None, lines)):
                    if failure := frame.get("failure"):
                        raise _FAILURES.get(failure["error"], SandpitError)(failure["message"])
                    yield frame
        raise UnavailableError("the stream broke off")


_FAILURES: dict[str, type[SandpitError]] = {"not_found": NotFoundError, "unavailable": UnavailableError}


def _check(response: httpx.Response) -> None:
    try:
        check(response)
    except NotFoundError as error:
        if error.status == 410:
            raise SandboxEndedError(str(error), error.status) from None
        raise


def _broken(fault: Exception) -> UnavailableError:
    status = fault.status if isinstance(fault, UnavailableError) else None
    return UnavailableError(f"the call broke off, and cannot safely be repeated: {fault!r}", status)


class AsyncWire(Wire):
    def __init__(self, http: httpx.AsyncClient, run: Callable[..., Awaitable[Result]],
                 submit: Callable[..., Awaitable[str]], queue: str | None, retry_for: float) -> None:
        super().__init__(http.base_url, queue, retry_for)
        self._http, self._run, self._submit = http, run, submit

    async def run(self, job: dict[str, Any]) -> Result:
        return await self._run(job)

    async def submit(self, job: dict[str, Any]) -> str:
        return await self._submit(job)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def aside(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def _send(self, request: Request, params: dict[str, Any]) -> httpx.Response:
        content = self._pieces(request.body()) if callable(request.body) else request.body
        built = self._http.build_request(request.method, request.path, params=params, content=content)
        return await self._http.send(built, stream=True)

    async def _pieces(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        while (piece := await self.aside(lambda: next(pieces, None))) is not None:
            yield piece

    async def _chunks(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        async for chunk in response.aiter_bytes():
            yield chunk

    async def _read(self, response: httpx.Response) -> None:
        await response.aread()

    async def _close(self, response: httpx.Response) -> None:
        await response.aclose()
