"""The blocking client."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import httpx

from . import _folders as folders
from . import _protocol as protocol
from . import _sandbox as live
from ._blocking import BlockingWire, Sandbox, finish, iterate
from ._errors import InvalidJobError, check
from ._job import Job, prepare
from ._result import Frame, Result, read_result
from ._sandbox import Snapshot


class Client:
    """Runs jobs through a gateway. It is safe to share between threads.

    `url` and `token` default to SANDPIT_URL and SANDPIT_TOKEN. A call that meets an outage or a full queue is
    repeated for `retry_for` seconds; a job keeps its id through that, so it runs once.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, queue: str | None = None,
                 retry_for: float = 120) -> None:
        self._http = httpx.Client(**protocol.http_options(url, token))
        self._queue, self._retry_for = queue, retry_for
        self._wire = BlockingWire(self._http, self.run, self.submit, queue, retry_for)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def run(self, job: Job | None = None, /, **fields: Any) -> Result:
        """Submit a job, given as a dict or as keywords, and wait for its result."""
        state = self._result(protocol.submit(prepare(job, fields), self._queue, wait=True))
        return state if state.finished else self.wait(state.id, queue=state.queue)

    def submit(self, job: Job | None = None, /, **fields: Any) -> str:
        """Queue a job, and give its id."""
        return self._result(protocol.submit(prepare(job, fields), self._queue, wait=False)).id

    def get(self, job_id: str, *, queue: str | None = None) -> Result:
        """Give a job's result, or its state if it has not finished."""
        return self._result(protocol.about("GET", job_id, queue or self._queue))

    def wait(self, job_id: str, *, queue: str | None = None) -> Result:
        """Wait for a submitted job's result."""
        while not (state := self._result(protocol.about("GET", job_id, queue or self._queue, wait=True))).finished:
            pass
        return state

    def replay(self, job_id: str, *, queue: str | None = None) -> Result:
        """Run a recorded job again under a new id, and wait for its result."""
        state = self._result(protocol.replay(job_id, queue or self._queue))
        return state if state.finished else self.wait(state.id, queue=state.queue)

    def cancel(self, job_id: str, *, queue: str | None = None) -> None:
        """Stop a queued or running job. `wait` gives what came of it."""
        self._send(protocol.about("POST", job_id, queue or self._queue, "/cancel"))

    def release(self, job_id: str, *, queue: str | None = None) -> None:
        """Give up the workspace that a job kept."""
        self._send(protocol.about("DELETE", job_id, queue or self._queue, "/workspace"))

    def artifact(self, result: Result, path: str) -> bytes:
        """Give one of a result's artifacts, large or small."""
        found = protocol.artifact(result, path)
        return found if isinstance(found, bytes) else self._send(found).content

    def upload(self, folder: folders.Folder, to: str = ".", *, git: bool = False, exclude: Iterable[str] = (),
               **fields: Any) -> Result:
        """Put a folder into a kept workspace, for later jobs' `from_`. `fields` are those of the job that does it.

        Modes, links and empty folders travel, and .git only with `git`. `exclude` has globs for names or relative
        paths, and .gitignore is not read. It may take 64 MiB when compressed, and adds to an earlier one with `from_`.
        """
        return folders.check_uploaded(self.run(**folders.upload_job(folder, to, git, exclude, fields)))

    def download(self, origin: Result | str, folder: folders.Folder, path: str = ".", *, git: bool = False,
                 max_mb: int = 4096, **fields: Any) -> dict[str, str]:
        """Save a folder that a job kept. Give the entries that were unsafe and so left out, each with the reason.

        It replaces files of the same name, writes through no link, and unpacks to at most `max_mb`.
        """
        packed = folders.check_packed(self.run(**folders.download_job(origin, path, git, fields)))
        return folders.unpack(self.artifact(packed, folders.ARCHIVE), folder, git, max_mb)

    def stream(self, job_id: str, *, queue: str | None = None, after: int = 0) -> Iterator[Frame]:
        """Yield a job's output as it is written, up to the end frame. A dropped connection is resumed."""
        events = protocol.Events(job_id, queue or self._queue, after)
        retries = protocol.Retries(self._retry_for, job_id)
        while not events.ended:
            try:
                with self._http.stream(**events.arguments()) as response:
                    if not response.is_success:
                        response.read()
                    for chunk in check(response).iter_bytes():
                        retries.reset()
                        yield from events.feed(chunk)
                events.check_ended()
            except protocol.PASSING_FAULTS as fault:
                time.sleep(retries.pause_after(fault))

    def map(self, jobs: Iterable[Job], *, concurrency: int = 16) -> Iterator[Result]:
        """Run jobs, at most `concurrency` at once, and yield their results in order. An invalid one is rejected.

        `jobs` is read lazily, up to 8 times `concurrency` ahead.
        """
        protocol.check_concurrency(concurrency)
        pool = ThreadPoolExecutor(concurrency)
        pending: deque[Future[Result]] = deque()
        try:
            for job in jobs:
                pending.append(pool.submit(self._run_or_reject, prepare(job, {})))
                while pending and (pending[0].done() or len(pending) >= concurrency * protocol.LOOKAHEAD):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def sandbox(self, **fields: Any) -> Sandbox:
        """Create a live sandbox, and wait until it runs. A `with` block ends it."""
        return Sandbox(finish(live.create(self._wire, fields)))

    def get_sandbox(self, sandbox_id: str, *, queue: str | None = None) -> Sandbox:
        """Give a sandbox that was created earlier."""
        return Sandbox(finish(live.find(self._wire, sandbox_id, queue)))

    def sandboxes(self, *, labels: dict[str, str] | None = None, states: Iterable[str] = live.ALIVE,
                  queue: str | None = None) -> Iterator[Sandbox]:
        """Yield sandboxes, newest first. By default those that have ended are left out."""
        return (Sandbox(found) for found in iterate(live.search(self._wire, labels, states, queue)))

    def snapshots(self, *, queue: str | None = None) -> list[Snapshot]:
        return finish(live.snapshots(self._wire, queue))

    def remove_snapshot(self, snapshot_id: str, *, queue: str | None = None) -> None:
        finish(live.remove_snapshot(self._wire, snapshot_id, queue))

    def _run_or_reject(self, job: dict[str, Any]) -> Result:
        try:
            return self.run(**job)
        except InvalidJobError as error:
            return protocol.rejection(job, self._queue, error)

    def _result(self, call: protocol.Call) -> Result:
        return read_result(self._send(call).json())

    def _send(self, call: protocol.Call) -> httpx.Response:
        retries = protocol.Retries(self._retry_for, call.job_id)
        while True:
            try:
                return check(self._http.request(**call.arguments()))
            except protocol.PASSING_FAULTS as fault:
                time.sleep(retries.pause_after(fault))
