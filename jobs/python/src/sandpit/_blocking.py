"""Live sandboxes for the blocking client: the coroutines of their async forms, on a wire that never suspends."""

from __future__ import annotations

import functools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

import httpx

from ._files import AsyncFiles, FileEvent
from ._processes import AsyncProcess, ProcessOutput, ProcessState
from ._result import Result
from ._sandbox import AsyncSandbox, SandboxState
from ._wire import Request, Wire

P = ParamSpec("P")
T = TypeVar("T")


class BlockingWire(Wire):
    def __init__(self, http: httpx.Client, run: Callable[..., Result], submit: Callable[..., str], queue: str | None,
                 retry_for: float) -> None:
        super().__init__(http.base_url, queue, retry_for)
        self._http, self._run, self._submit = http, run, submit

    async def run(self, job: dict[str, Any]) -> Result:
        return self._run(job)

    async def submit(self, job: dict[str, Any]) -> str:
        return self._submit(job)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def aside(self, work: Callable[[], T]) -> T:
        return work()

    async def _send(self, request: Request, params: dict[str, Any]) -> httpx.Response:
        content = request.body() if callable(request.body) else request.body
        built = self._http.build_request(request.method, request.path, params=params, content=content)
        return self._http.send(built, stream=True)

    async def _chunks(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        for chunk in response.iter_bytes():
            yield chunk

    async def _read(self, response: httpx.Response) -> None:
        response.read()

    async def _close(self, response: httpx.Response) -> None:
        response.close()


def finish(waiting: Awaitable[T]) -> T:
    """Run what waits only on a BlockingWire."""
    try:
        next(waiting.__await__())
    except StopIteration as end:
        value: T = end.value
        return value
    raise RuntimeError("a blocking call waited for an event loop")


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._inner, *args, **kwargs))
    return call


class Files:
    """A sandbox's files. A relative path starts at /workspace, and ~ is the user's home."""

    def __init__(self, inner: AsyncFiles) -> None:
        self._inner = inner

    def as_user(self, user: str) -> Files:
        return Files(self._inner.as_user(user))

    def stream(self, path: str) -> Generator[bytes, None, None]:
        return iterate(self._inner.stream(path))

    def watch(self, path: str = ".", *, recursive: bool = False) -> Generator[FileEvent, None, None]:
        return iterate(finish(self._inner.watch(path, recursive=recursive)))

    write = _blocking(AsyncFiles.write)
    read = _blocking(AsyncFiles.read)
    read_text = _blocking(AsyncFiles.read_text)
    upload = _blocking(AsyncFiles.upload)
    download = _blocking(AsyncFiles.download)
    stat = _blocking(AsyncFiles.stat)
    list = _blocking(AsyncFiles.list)
    mkdir = _blocking(AsyncFiles.mkdir)
    move = _blocking(AsyncFiles.move)
    remove = _blocking(AsyncFiles.remove)


class Process:
    """A process in the background of a sandbox. It outlives this object."""

    def __init__(self, inner: AsyncProcess) -> None:
        self._inner, self.id = inner, inner.id

    @property
    def state(self) -> ProcessState:
        return self._inner.state

    def output(self, offset: int = 0) -> Generator[ProcessOutput, None, None]:
        return iterate(self._inner.output(offset))

    refresh = _blocking(AsyncProcess.refresh)
    wait = _blocking(AsyncProcess.wait)
    send = _blocking(AsyncProcess.send)
    resize = _blocking(AsyncProcess.resize)
    signal = _blocking(AsyncProcess.signal)
    kill = _blocking(AsyncProcess.kill)


class Sandbox:
    """A live sandbox. A `with` block ends it. Any use of a paused one resumes it."""

    def __init__(self, inner: AsyncSandbox) -> None:
        self._inner, self.id, self.queue, self.files = inner, inner.id, inner.queue, Files(inner.files)

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    @property
    def state(self) -> SandboxState:
        return self._inner.state

    def start(self, command: str | list[str], *, terminal: tuple[int, int] | None = None, **fields: Any) -> Process:
        return Process(finish(self._inner.start(command, terminal=terminal, **fields)))

    def process(self, id_or_tag: int | str) -> Process:
        return Process(finish(self._inner.process(id_or_tag)))

    def processes(self) -> list[Process]:
        return [Process(found) for found in finish(self._inner.processes())]

    def fork(self, **fields: Any) -> Sandbox:
        return Sandbox(finish(self._inner.fork(**fields)))

    run = _blocking(AsyncSandbox.run)
    submit = _blocking(AsyncSandbox.submit)
    link = _blocking(AsyncSandbox.link)
    usage = _blocking(AsyncSandbox.usage)
    refresh = _blocking(AsyncSandbox.refresh)
    extend = _blocking(AsyncSandbox.extend)
    pause = _blocking(AsyncSandbox.pause)
    resume = _blocking(AsyncSandbox.resume)
    snapshot = _blocking(AsyncSandbox.snapshot)
    end = _blocking(AsyncSandbox.end)
