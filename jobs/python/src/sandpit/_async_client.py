"""The client for asyncio."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Any

import httpx

from . import _folders as folders
from . import _protocol as protocol
from . import _sandbox as live
from ._errors import InvalidJobError, check
from ._job import Job, prepare
from ._result import Frame, Result, read_result
from ._sandbox import AsyncSandbox, Snapshot, Starting
from ._wire import AsyncWire


class AsyncClient:
    """Client for asyncio, with the same arguments and methods. Cancelling a call leaves its job running."""

    def __init__(self, url: str | None = None, token: str | None = None, *, queue: str | None = None,
                 retry_for: float = 120) -> None:
        self._http = httpx.AsyncClient(**protocol.http_options(url, token))
        self._queue, self._retry_for = queue, retry_for
        self._wire = AsyncWire(self._http, self.run, self.submit, queue, retry_for)

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def run(self, job: Job | None = None, /, **fields: Any) -> Result:
        state = await self._result(protocol.submit(prepare(job, fields), self._queue, wait=True))
        return state if state.finished else await self.wait(state.id, queue=state.queue)

    async def submit(self, job: Job | None = None, /, **fields: Any) -> str:
        return (await self._result(protocol.submit(prepare(job, fields), self._queue, wait=False))).id

    async def get(self, job_id: str, *, queue: str | None = None) -> Result:
        return await self._result(protocol.about("GET", job_id, queue or self._queue))

    async def wait(self, job_id: str, *, queue: str | None = None) -> Result:
        call = protocol.about("GET", job_id, queue or self._queue, wait=True)
        while not (state := await self._result(call)).finished:
            pass
        return state

    async def replay(self, job_id: str, *, queue: str | None = None) -> Result:
        state = await self._result(protocol.replay(job_id, queue or self._queue))
        return state if state.finished else await self.wait(state.id, queue=state.queue)

    async def cancel(self, job_id: str, *, queue: str | None = None) -> None:
        await self._send(protocol.about("POST", job_id, queue or self._queue, "/cancel"))

    async def release(self, job_id: str, *, queue: str | None = None) -> None:
        await self._send(protocol.about("DELETE", job_id, queue or self._queue, "/workspace"))

    async def artifact(self, result: Result, path: str) -> bytes:
        found = protocol.artifact(result, path)
        return found if isinstance(found, bytes) else (await self._send(found)).content

    async def upload(self, folder: folders.Folder, to: str = ".", *, git: bool = False, exclude: Iterable[str] = (),
                     **fields: Any) -> Result:
        job = await asyncio.to_thread(folders.upload_job, folder, to, git, exclude, fields)
        return folders.check_uploaded(await self.run(**job))

    async def download(self, origin: Result | str, folder: folders.Folder, path: str = ".", *, git: bool = False,
                       max_mb: int = 4096, **fields: Any) -> dict[str, str]:
        packed = folders.check_packed(await self.run(**folders.download_job(origin, path, git, fields)))
        archive = await self.artifact(packed, folders.ARCHIVE)
        return await asyncio.to_thread(folders.unpack, archive, folder, git, max_mb)

    async def stream(self, job_id: str, *, queue: str | None = None, after: int = 0) -> AsyncIterator[Frame]:
        events = protocol.Events(job_id, queue or self._queue, after)
        retries = protocol.Retries(self._retry_for, job_id)
        while not events.ended:
            try:
                async with self._http.stream(**events.arguments()) as response:
                    if not response.is_success:
                        await response.aread()
                    async for chunk in check(response).aiter_bytes():
                        retries.reset()
                        for frame in events.feed(chunk):
                            yield frame
                events.check_ended()
            except protocol.PASSING_FAULTS as fault:
                await asyncio.sleep(retries.pause_after(fault))

    async def map(self, jobs: Iterable[Job], *, concurrency: int = 16) -> AsyncIterator[Result]:
        protocol.check_concurrency(concurrency)
        slots = asyncio.Semaphore(concurrency)
        pending: deque[asyncio.Task[Result]] = deque()
        try:
            for job in jobs:
                pending.append(asyncio.create_task(self._run_or_reject(prepare(job, {}), slots)))
                if len(pending) >= concurrency * protocol.LOOKAHEAD:
                    yield await pending.popleft()
            while pending:
                yield await pending.popleft()
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)

    def sandbox(self, **fields: Any) -> Starting:
        return Starting(live.create(self._wire, fields))

    async def get_sandbox(self, sandbox_id: str, *, queue: str | None = None) -> AsyncSandbox:
        return await live.find(self._wire, sandbox_id, queue)

    def sandboxes(self, *, labels: dict[str, str] | None = None, states: Iterable[str] = live.ALIVE,
                  queue: str | None = None) -> AsyncIterator[AsyncSandbox]:
        return live.search(self._wire, labels, states, queue)

    async def snapshots(self, *, queue: str | None = None) -> list[Snapshot]:
        return await live.snapshots(self._wire, queue)

    async def remove_snapshot(self, snapshot_id: str, *, queue: str | None = None) -> None:
        await live.remove_snapshot(self._wire, snapshot_id, queue)

    async def _run_or_reject(self, job: dict[str, Any], slots: asyncio.Semaphore) -> Result:
        async with slots:
            try:
                return await self.run(**job)
            except InvalidJobError as error:
                return protocol.rejection(job, self._queue, error)

    async def _result(self, call: protocol.Call) -> Result:
        return read_result((await self._send(call)).json())

    async def _send(self, call: protocol.Call) -> httpx.Response:
        retries = protocol.Retries(self._retry_for, call.job_id)
        while True:
            try:
                return check(await self._http.request(**call.arguments()))
            except protocol.PASSING_FAULTS as fault:
                await asyncio.sleep(retries.pause_after(fault))
