"""A live sandbox's files. What comes from it is hostile."""

from __future__ import annotations

import io
import os
import tempfile
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from . import _folders as folders
from ._errors import SandpitError
from ._result import known_fields
from ._wire import Place

PIECE_BYTES = 256 << 10


@dataclass(frozen=True)
class FileInfo:
    """Its type is file, folder, link or other. Every field is in `raw`."""

    name: str
    path: str
    type: str
    size: int = 0
    mode: int = 0
    owner: str = ""
    modified_at: str = ""
    target: str = ""
    raw: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class FileEvent:
    """A change. Its op is create, write, remove, rename or chmod, and its name is relative to the watched folder."""

    name: str
    op: str


def _info(raw: dict[str, Any]) -> FileInfo:
    return FileInfo(**known_fields(FileInfo, raw))


def _pieces(file: IO[bytes], start: int | None) -> Iterator[bytes]:
    if start is not None:
        file.seek(start)
    yield from iter(partial(file.read, PIECE_BYTES), b"")


class AsyncFiles:
    """A relative path starts at /workspace, and ~ is the user's home."""

    def __init__(self, place: Place, user: str | None = None) -> None:
        self._place, self._user = place, user

    def as_user(self, user: str) -> AsyncFiles:
        """Give the same files, with another user's rights."""
        return AsyncFiles(self._place, user)

    async def write(self, path: str, content: str | bytes | IO[bytes], *, mode: int | None = None) -> FileInfo:
        """Replace a file once all of the content is there, and make the folders above it. An open file is streamed."""
        data = content.encode() if isinstance(content, str) else content
        file = io.BytesIO(data) if isinstance(data, (bytes, bytearray, memoryview)) else data
        return _info(await self._put(path, file, mode=None if mode is None else f"{mode:o}"))

    async def read(self, path: str, *, max_mb: int = 1024) -> bytes:
        file = io.BytesIO()
        await self._get(path, file, max_mb, type="file")
        return file.getvalue()

    async def read_text(self, path: str, *, max_mb: int = 1024) -> str:
        return (await self.read(path, max_mb=max_mb)).decode(errors="replace")

    def stream(self, path: str) -> AsyncGenerator[bytes, None]:
        """Yield a file in pieces."""
        return self._place.wire.stream(self._place.request("GET", **self._about(path, type="file")))

    async def upload(self, source: folders.Folder, to: str | None = None, *, git: bool = False,
                     exclude: Iterable[str] = ()) -> None:
        """Copy a local file in, by default under its own name, or a folder's content, by default to /workspace."""
        if not Path(source).is_dir():
            with open(source, "rb") as file:
                await self.write(to or Path(source).name, file, mode=os.stat(source).st_mode & 0o777)
            return
        with tempfile.TemporaryFile() as archive:
            await self._place.wire.aside(lambda: folders.pack(source, archive, git, exclude))
            archive.seek(0)
            await self._put(to or ".", archive, archive="tar")

    async def download(self, path: str, to: folders.Folder, *, git: bool = False, max_mb: int = 4096) -> dict[str, str]:
        """Save a file as `to`, or a folder's content in it. Give the entries that were unsafe, each with the reason."""
        if (await self.stat(path, follow=True)).type == "folder":
            with tempfile.TemporaryFile() as archive:
                await self._get(path, archive, max_mb, archive="tar")
                archive.seek(0)
                return await self._place.wire.aside(lambda: folders.unpack(archive, to, git, max_mb))
        unfinished = Path(to).with_name(".sandpit-" + uuid.uuid4().hex)
        try:
            with unfinished.open("xb") as file:
                await self._get(path, file, max_mb, type="file")
            unfinished.replace(Path(to))
        finally:
            unfinished.unlink(missing_ok=True)
        return {}

    async def stat(self, path: str, *, follow: bool = False) -> FileInfo:
        return _info(await self._place.ask("GET", "/stat", **self._about(path, follow=follow)))

    async def mkdir(self, path: str) -> FileInfo:
        """Make a folder, and those above it. It may exist."""
        return _info(await self._place.ask("POST", "/mkdir", **self._about(path)))

    async def move(self, path: str, to: str) -> FileInfo:
        return _info(await self._place.ask("POST", "/move", repeatable=False, **self._about(path, to=to)))

    async def remove(self, path: str) -> None:
        """Remove a path and all below it."""
        await self._place.ask("DELETE", repeatable=False, **self._about(path))

    async def watch(self, path: str = ".", *, recursive: bool = False) -> AsyncGenerator[FileEvent, None]:
        """Return once a folder is being watched. What is returned yields its changes until it is closed."""
        async def events() -> AsyncGenerator[Any, None]:
            request = self._place.request("GET", "/watch", **self._about(path, recursive=recursive))
            async with aclosing(self._place.wire.frames(request)) as frames:
                async for frame in frames:
                    if event := frame.get("event"):
                        yield FileEvent(event["name"], event["op"])
                    elif "watching" in frame:
                        yield None

        watching = events()
        await anext(watching)
        return watching

    async def list(self, path: str = ".", *, depth: int = 1) -> list[FileInfo]:
        listing = await self._place.ask("GET", "/list", **self._about(path, depth=depth))
        return [_info(entry) for entry in listing["entries"] or []]

    def _about(self, path: str, **params: Any) -> dict[str, Any]:
        return {"path": os.fspath(path), "user": self._user, **params}

    async def _put(self, path: str, file: IO[bytes], **params: Any) -> Any:
        if isinstance(file, io.TextIOBase):
            raise TypeError('open the file with the mode "rb"')
        start = file.tell() if file.seekable() else None
        body = partial(_pieces, file, start)
        return await self._place.ask("PUT", "", body, repeatable=start is not None, **self._about(path, **params))

    async def _get(self, path: str, file: IO[bytes], max_mb: int, **params: Any) -> None:
        async def save(chunks: AsyncIterator[bytes]) -> None:
            file.seek(0)
            file.truncate()
            async for chunk in chunks:
                if file.tell() + len(chunk) > max_mb * folders.MB:
                    raise SandpitError(f"{path} holds more than max_mb, {max_mb} MB")
                file.write(chunk)

        await self._place.wire.exchange(self._place.request("GET", **self._about(path, **params)), save)
