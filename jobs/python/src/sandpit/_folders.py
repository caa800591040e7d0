"""Folders travel as tar archives, which a job unpacks or makes. What comes back is hostile."""

from __future__ import annotations

import fnmatch
import io
import os
import posixpath
import shutil
import stat
import tarfile
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from ._errors import InvalidJobError, SandpitError
from ._result import Result

Folder = str | os.PathLike[str]

MB = 1 << 20
MAX_UPLOAD_MB = 64
MAX_ENTRIES = 1_000_000
# A worker returns 256 MB of artifacts by default. With a little more disk, it is the worker that names the limit.
DOWNLOAD_DISK_MB = 272
ARCHIVE = ".sandpit-folder.tar.gz"
WORKSPACE = "/workspace"


class _Upload(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MAX_UPLOAD_MB * MB:
            raise InvalidJobError(f"the folder passes a job's limit of {MAX_UPLOAD_MB} MiB even when compressed; "
                                  "use exclude, or upload it in parts, each with the last as from_")
        return super().write(data)


def upload_job(folder: Folder, to: str, git: bool, exclude: Iterable[str], fields: dict[str, Any]) -> dict[str, Any]:
    """Give the job that unpacks the folder, and keeps its workspace."""
    packed = _Upload()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as archive:
        disk_bytes = _add(archive, folder, git, exclude)
    job = _job('mkdir -p "$0" && exec tar -xzopf - -C "$0"', to, max(128, disk_bytes // MB + 16), fields)
    return {**job, "stdin": packed.getvalue(), "keep_workspace": True}


def pack(folder: Folder, file: IO[bytes], git: bool, exclude: Iterable[str]) -> None:
    """Write a folder's content as an archive that is not compressed."""
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        _add(archive, folder, git, exclude)


def _add(archive: tarfile.TarFile, folder: Folder, git: bool, exclude: Iterable[str]) -> int:
    """Add a folder's content, and give the room that it takes on a disk."""
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    if git and not Path(folder, ".git").is_dir():
        raise InvalidJobError(f"{folder} has no .git folder; a worktree's or a submodule's lies elsewhere")
    disk_bytes = 0

    def choose(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        nonlocal disk_bytes
        name = posixpath.basename(entry.name)
        if entry.isdev() or (name == ".git" and not git):
            return None
        if any(fnmatch.fnmatchcase(text, pattern.rstrip("/")) for pattern in patterns for text in (name, entry.name)):
            return None
        # Nothing of this machine's users goes along, and a whole second needs no extended header.
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", int(entry.mtime)
        entry.mode &= 0o777
        disk_bytes += entry.size + 4096
        return entry

    for name in sorted(os.listdir(folder)):
        archive.add(Path(folder, name), name, filter=choose)
    return disk_bytes


def check_uploaded(result: Result) -> Result:
    _check(result, "unpack")
    if not (result.workspace or {}).get("kept"):
        raise _failure(result, f"the folder was not kept: {(result.workspace or {}).get('reason')}")
    return result


def download_job(origin: Result | str, path: str, git: bool, fields: dict[str, Any]) -> dict[str, Any]:
    """Give the job that packs a folder of a kept workspace into an artifact."""
    source = {"from": origin.id, "queue": origin.queue} if isinstance(origin, Result) else {"from": origin}
    script = f'exec tar -czf - -C "$0" --exclude={ARCHIVE} {"" if git else "--exclude=.git"} . >{WORKSPACE}/{ARCHIVE}'
    return {**_job(script, path, DOWNLOAD_DISK_MB, {**source, **fields}), "artifacts": [ARCHIVE]}


def check_packed(result: Result) -> Result:
    _check(result, "pack")
    if not result.artifacts:
        raise _failure(result, f"the folder was not returned: {result.raw.get('artifacts_omitted')}")
    return result


def _job(script: str, path: str, disk_mb: int, fields: dict[str, Any]) -> dict[str, Any]:
    limits = {"timeout_s": 300, "disk_mb": disk_mb, **fields.get("limits", {})}
    command = ["/bin/sh", "-c", script, posixpath.join(WORKSPACE, path)]
    return {"language": "bash", **fields, "command": command, "kind": "run", "limits": limits}


def _check(result: Result, verb: str) -> None:
    if not result.ok:
        raise _failure(result, f"cannot {verb} the folder: {result.message} {result.stderr[-500:]!r}")


def _failure(result: Result, message: str) -> SandpitError:
    error = InvalidJobError(message) if result.status == "rejected" else SandpitError(message)
    error.job_id = result.id
    return error


class _LeftOut(Exception):
    """One entry cannot be saved safely."""


def unpack(packed: bytes | IO[bytes], folder: Folder, git: bool, max_mb: int) -> dict[str, str]:
    """Save an archive below a folder, and give the entries that were left out, each with the reason.

    An artifact's bytes are compressed, and a live sandbox's file is not.
    """
    file = io.BytesIO(packed) if isinstance(packed, bytes) else packed
    top = Path(folder)
    top.mkdir(parents=True, exist_ok=True)
    saver = _Saver(top, git, max_mb)
    left_out: dict[str, str] = {}
    try:
        with tarfile.open(fileobj=file, mode="r|gz" if isinstance(packed, bytes) else "r|", tarinfo=_Entry) as archive:
            for count, entry in enumerate(archive):
                if count == MAX_ENTRIES:
                    raise SandpitError(f"the folder has more than {MAX_ENTRIES} entries")
                try:
                    saver.save(archive, entry)
                except _LeftOut as reason:
                    left_out[posixpath.normpath(entry.name)] = str(reason)
    except (tarfile.TarError, zlib.error, EOFError, RecursionError) as error:
        raise SandpitError(f"the folder's archive is damaged: {error}") from error
    return left_out


class _Entry(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        entry = super().frombuf(buf, encoding, errors)
        # tarfile reads a long name or an extended header into memory, whatever its size.
        if not entry.isreg() and entry.size > 64 << 10:
            raise tarfile.ReadError("a header is too large")
        return entry


class _Saver:
    """Writes only below real folders, and replaces a link instead of following it."""

    def __init__(self, top: Path, git: bool, max_mb: int) -> None:
        self._top, self._git, self._max_mb, self._bytes = top, git, max_mb, 0
        self._written: set[Path] = set()

    def save(self, archive: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        parts = self._parts(entry.name)
        if entry.isdir():
            self._folder(parts)
            return
        if not parts:
            raise _LeftOut("it would replace the folder itself")
        target = self._folder(parts[:-1]) / parts[-1]
        if target.is_dir() and not target.is_symlink():
            raise _LeftOut("a folder has its name")
        partial = target.with_name(".sandpit-" + uuid.uuid4().hex)
        try:
            if entry.issym():
                _check_link(entry.linkname, depth=len(parts) - 1)
                partial.symlink_to(entry.linkname)
            else:
                self._write(archive, entry, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        self._written.add(target)

    def _parts(self, name: str) -> list[str]:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        # On Windows, a backslash or a drive would make one part a path of its own.
        if name.startswith("/") or "\0" in name or any(p == ".." or os.path.basename(p) != p for p in parts):
            raise _LeftOut("its path leads out of the folder")
        if not self._git and any(part.lower().rstrip(". ") == ".git" for part in parts):
            raise _LeftOut("its path has .git in it")
        return parts

    def _folder(self, parts: list[str]) -> Path:
        folder = self._top
        for part in parts:
            folder /= part
            if not os.path.lexists(folder):
                folder.mkdir()
            elif not stat.S_ISDIR(folder.lstat().st_mode):
                raise _LeftOut("a link or a file stands where it needs a folder")
        return folder

    def _write(self, archive: tarfile.TarFile, entry: tarfile.TarInfo, path: Path) -> None:
        content: IO[bytes] | None = None
        size = entry.size
        if entry.isreg():
            content = archive.extractfile(entry)
        elif entry.islnk():
            first = self._top.joinpath(*self._parts(entry.linkname))
            if first in self._written and not first.is_symlink():
                content, size = first.open("rb"), first.stat().st_size
        if content is None:
            raise _LeftOut("it is not a plain file")
        with content:
            self._bytes += max(size, 0)
            if self._bytes > self._max_mb * MB:
                raise SandpitError(f"the folder holds more than max_mb, {self._max_mb} MB")
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)
        path.chmod(entry.mode & 0o755 | 0o400)


def _check_link(target: str, depth: int) -> None:
    """Allow .. only at the start, where it climbs real folders. After a link it could climb from anywhere."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    plain = all(os.path.basename(part) == part for part in parts) and "\0" not in target
    if not target or target.startswith("/") or not plain or ups > depth or parts[:ups] != [".."] * ups:
        raise _LeftOut("it is a link that may lead out of the folder")
