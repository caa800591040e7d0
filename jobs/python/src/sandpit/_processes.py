"""Processes that run in the background of a live sandbox."""

from __future__ import annotations

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from . import _protocol as protocol
from ._errors import UnavailableError
from ._result import known_fields
from ._wire import Place


@dataclass(frozen=True)
class ProcessState:
    """`pid` is the number that programs in the sandbox see. Every field is in `raw`."""

    id: int
    pid: int
    command: list[str] = field(default_factory=list)
    tag: str = ""
    terminal: bool = False
    written: int = 0
    ended: bool = False
    raw: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class ProcessOutput:
    """An offset past the end of the piece before shows that output was lost."""

    offset: int
    stderr: bool
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(frozen=True)
class ProcessExit:
    """`exit_code` is -1 if a signal ended it. `limit` is the one that it ran into, if any."""

    exit_code: int
    signal: str = ""
    limit: str = ""
    raw: dict[str, Any] = field(default_factory=dict, repr=False)


class AsyncProcess:
    """It belongs to its sandbox, and outlives this object. `state` is as it was last seen."""

    def __init__(self, processes: Place, raw: dict[str, Any]) -> None:
        self.state = ProcessState(**known_fields(ProcessState, raw))
        self._place = processes.below(f"/{self.state.id}")
        self._exit: ProcessExit | None = None

    @property
    def id(self) -> int:
        return self.state.id

    async def refresh(self) -> ProcessState:
        self.state = ProcessState(**known_fields(ProcessState, await self._place.ask("GET")))
        return self.state

    async def output(self, offset: int = 0) -> AsyncGenerator[ProcessOutput, None]:
        """Yield its output, from an offset or the oldest that is kept, until it ends. A lost connection is resumed."""
        wire = self._place.wire
        retries = protocol.Retries(wire.retry_for)
        while True:
            try:
                start: dict[str, Any] = {"from": offset}
                async with aclosing(wire.frames(self._place.request("GET", "/output", **start))) as frames:
                    async for frame in frames:
                        if piece := frame.get("output"):
                            data = base64.b64decode(piece["data"] or "")
                            offset = piece["offset"] + len(data)
                            yield ProcessOutput(piece["offset"], piece.get("stderr", False), data)
                        elif "exit" in frame:
                            self._exit = ProcessExit(**known_fields(ProcessExit, frame["exit"]))
                            return
                        retries.reset()
            except UnavailableError as fault:
                await wire.sleep(retries.pause_after(fault))

    async def wait(self) -> ProcessExit:
        while self._exit is None:
            async for _ in self.output(self.state.written):
                pass
        return self._exit

    async def send(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """Write to its terminal, or to a stdin that was opened with `open_stdin`. `close` then ends the input."""
        body = data.encode() if isinstance(data, str) else data
        await self._place.ask("POST", "/input", body, repeatable=False, close=close)

    async def resize(self, rows: int, columns: int) -> None:
        await self._place.ask("POST", "/resize", protocol.encode({"rows": rows, "columns": columns}, "size"))

    async def signal(self, name: str) -> None:
        """Send a signal, such as SIGINT, to its process group."""
        await self._place.ask("POST", "/signal", protocol.encode({"signal": name}, "signal"), repeatable=False)

    async def kill(self) -> None:
        """Return once it, and all that it started, are dead."""
        await self._place.ask("DELETE")
