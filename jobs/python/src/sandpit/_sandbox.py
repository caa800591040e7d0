"""Live sandboxes, from their creation to their end."""

from __future__ import annotations

import uuid
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from . import _protocol as protocol
from ._errors import SandpitError
from ._files import AsyncFiles
from ._job import prepare
from ._processes import AsyncProcess
from ._result import Result, known_fields
from ._wire import Place, Wire

ALIVE = ("queued", "running", "paused")


@dataclass(frozen=True)
class SandboxState:
    """`state` is queued, running, paused or ended. Every field is in `raw`."""

    id: str
    queue: str
    state: str
    reason: str = ""
    message: str = ""
    kept: str = ""
    worker: str = ""
    expires_at: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    raw: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Snapshot:
    """Give its id as a sandbox's `from_`. `kept` is memory or files."""

    id: str
    queue: str
    sandbox: str
    kept: str
    expires_at: str = ""
    raw: dict[str, Any] = field(default_factory=dict, repr=False)


class AsyncSandbox:
    """A live sandbox. `state` is as it was last seen. Any use of a paused one resumes it."""

    def __init__(self, wire: Wire, raw: dict[str, Any]) -> None:
        self._wire = wire
        self._note(raw)
        self._place = Place(wire, "/v1/sandboxes/" + protocol.segment(self.id), self.queue)
        self._processes = self._place.below("/processes")
        self.files = AsyncFiles(self._place.below("/files"))

    async def __aenter__(self) -> AsyncSandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.end()

    @property
    def id(self) -> str:
        return self.state.id

    @property
    def queue(self) -> str:
        return self.state.queue

    async def run(self, /, command: str | list[str] | None = None, **fields: Any) -> Result:
        """Run a command, or `code`, as a job, and wait for its result. With `context`, variables last."""
        return await self._wire.run(self._job(command, fields))

    async def submit(self, /, command: str | list[str] | None = None, **fields: Any) -> str:
        """Start such a job, and give its id, for the client's `stream`, `wait` and `cancel`."""
        return await self._wire.submit(self._job(command, fields))

    async def start(self, command: str | list[str], *, terminal: tuple[int, int] | None = None,
                    **fields: Any) -> AsyncProcess:
        """Start a process in the background. `terminal` is rows and columns."""
        if terminal:
            fields["terminal"] = {"rows": terminal[0], "columns": terminal[1]}
        body = protocol.encode({"command": command, **fields}, "process")
        return AsyncProcess(self._processes, await self._processes.ask("POST", "", body, repeatable=False))

    async def process(self, id_or_tag: int | str) -> AsyncProcess:
        """Give a process that was started earlier."""
        name = protocol.segment(str(id_or_tag) if isinstance(id_or_tag, int) else "tag:" + id_or_tag)
        return AsyncProcess(self._processes, await self._processes.ask("GET", "/" + name))

    async def processes(self) -> list[AsyncProcess]:
        """Give those that run, and some that have ended lately."""
        return [AsyncProcess(self._processes, raw) for raw in (await self._processes.ask("GET"))["processes"] or []]

    async def link(self, port: int, *, ttl_s: float = 3600) -> str:
        """Give a URL that opens a port inside, without a token, until it expires. It ends with a slash."""
        link = await self._place.ask("POST", "/links", protocol.encode({"port": port, "ttl_s": ttl_s}, "link"))
        return self._wire.url + str(link["path"])

    async def usage(self) -> list[dict[str, Any]]:
        """Give its recent use of CPU, memory and disk, oldest first."""
        return list((await self._place.ask("GET", "/samples"))["samples"] or [])

    async def refresh(self) -> SandboxState:
        return self._note(await self._place.ask("GET"))

    async def extend(self, ttl_s: float) -> SandboxState:
        """Set its life from now."""
        return self._note(await self._place.ask("POST", "/extend", protocol.encode({"ttl_s": ttl_s}, "ttl_s")))

    async def pause(self, *, files_only: bool = False) -> SandboxState:
        """Stop its programs and its clock. The state's `kept` says what would survive a move to another worker."""
        return self._note(await self._place.ask("POST", "/pause", protocol.encode({"files_only": files_only}, "pause")))

    async def resume(self) -> SandboxState:
        """Wait until it runs."""
        while self._note(await self._place.ask("POST", "/resume", wait_s=protocol.WAIT_S)).state != "running":
            pass
        return self.state

    async def snapshot(self, snapshot_id: str | None = None) -> Snapshot:
        """Save it as it is now. It runs on."""
        body = protocol.encode({"id": snapshot_id or uuid.uuid4().hex}, "snapshot")
        return _snapshot(await self._place.ask("POST", "/snapshots", body))

    def fork(self, **fields: Any) -> Starting:
        """Create a sandbox that starts as this one is now."""
        return Starting(self._fork(fields))

    async def end(self) -> SandboxState:
        return self._note(await self._place.ask("DELETE"))

    async def _fork(self, fields: dict[str, Any]) -> AsyncSandbox:
        snapshot = await self.snapshot()
        try:
            return await create(self._wire, {**fields, "from": snapshot.id, "queue": self.queue})
        finally:
            with suppress(SandpitError):  # It then expires.
                await remove_snapshot(self._wire, snapshot.id, self.queue)

    def _job(self, command: str | list[str] | None, fields: dict[str, Any]) -> dict[str, Any]:
        job: dict[str, Any] = {**fields, "sandbox": self.id, "queue": self.queue}
        if "timeout_s" in job:
            job["limits"] = {**job.get("limits", {}), "timeout_s": job.pop("timeout_s")}
        return job if command is None else {**job, "command": command}

    def _note(self, raw: dict[str, Any]) -> SandboxState:
        self.state = SandboxState(**known_fields(SandboxState, raw))
        return self.state


class Starting(Coroutine[Any, Any, AsyncSandbox]):
    """A sandbox on its way. Await it, or use it in `async with`, which ends it afterwards."""

    def __init__(self, creating: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._creating = creating

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._creating.__await__()

    # With these three it can be made a task.
    def send(self, value: Any) -> Any:
        return self._creating.send(value)

    def throw(self, *arguments: Any) -> Any:
        return self._creating.throw(*arguments)

    def close(self) -> None:
        self._creating.close()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = await self._creating
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.end()


async def create(wire: Wire, fields: dict[str, Any]) -> AsyncSandbox:
    wanted = prepare(None, fields)
    place = Place(wire, "/v1/sandboxes", wanted.get("queue") or wire.queue)
    raw = await place.ask("POST", "", protocol.encode(wanted, "sandbox"), wait_s=protocol.WAIT_S)
    sandbox = AsyncSandbox(wire, raw)
    if sandbox.state.state != "running":
        await sandbox.resume()
    return sandbox


async def find(wire: Wire, sandbox_id: str, queue: str | None) -> AsyncSandbox:
    place = Place(wire, "/v1/sandboxes/" + protocol.segment(sandbox_id), queue or wire.queue)
    return AsyncSandbox(wire, await place.ask("GET"))


async def search(wire: Wire, labels: dict[str, str] | None, states: Iterable[str],
                 queue: str | None) -> AsyncGenerator[AsyncSandbox, None]:
    place, cursor = Place(wire, "/v1/sandboxes", queue or wire.queue), None
    pairs = [f"{name}={value}" for name, value in (labels or {}).items()]
    wanted = states if isinstance(states, str) else ",".join(states)
    while True:
        page = await place.ask("GET", label=pairs or None, state=wanted, cursor=cursor)
        for raw in page["sandboxes"]:
            yield AsyncSandbox(wire, raw)
        if not (cursor := page["next_cursor"]):
            return


async def snapshots(wire: Wire, queue: str | None) -> list[Snapshot]:
    return [_snapshot(raw) for raw in (await Place(wire, "/v1/snapshots", queue or wire.queue).ask("GET"))["snapshots"]]


async def remove_snapshot(wire: Wire, snapshot_id: str, queue: str | None) -> None:
    await Place(wire, "/v1/snapshots/" + protocol.segment(snapshot_id), queue or wire.queue).ask("DELETE")


def _snapshot(raw: dict[str, Any]) -> Snapshot:
    return Snapshot(**known_fields(Snapshot, raw))
