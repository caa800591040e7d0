"""Unpacks archives such as a hostile image's tar could make."""

import io
import os
import tarfile
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import sandpit
from sandpit import _folders


def archive(*entries: tuple[str, bytes, str]) -> bytes:
    """Each entry is a name, a type, and a file's text or a link's target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, kind, text in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = kind, 0o6777
            entry.size, entry.linkname = (len(text), "") if kind == tarfile.REGTYPE else (0, text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


class FoldersTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.top = Path(scratch.name)

    def test_nothing_leaves_the_folder(self) -> None:
        out, secret = self.top / "out", self.top / "secret"
        out.mkdir()
        secret.write_text("mine")
        (out / "old-link").symlink_to(secret)
        (out / "old-folder").symlink_to(self.top)
        file, link, hard = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
        safe = [("old-link", file, "new"), ("here", link, "."), ("a/up", link, "../old-link"),
                ("copy", hard, "old-link")]
        hostile = [
            ("../secret", file, "x"), (str(secret), file, "x"), ("old-folder/secret", file, "x"), ("here/b", file, "x"),
            ("absolute", link, str(secret)), ("above", link, "../secret"), ("around", link, "here/../secret"),
            ("taken", hard, "../secret"), ("through", hard, "old-folder/secret"), ("a", link, "."), (".", link, "a"),
            ("pipe", tarfile.FIFOTYPE, ""), (".GIT/hooks/pre-commit", file, "x"),
        ]
        left_out = _folders.unpack(archive(*safe, *hostile), out, git=False, max_mb=1)
        self.assertEqual(list(left_out), [name for name, _, _ in hostile])
        self.assertEqual((secret.read_text(), sorted(os.listdir(self.top))), ("mine", ["out", "secret"]))
        self.assertEqual(sorted(os.listdir(out)), ["a", "copy", "here", "old-folder", "old-link"])
        self.assertEqual([(out / name).read_text() for name in ("old-link", "a/up", "copy")], ["new"] * 3)
        self.assertEqual((out / "copy").stat().st_mode & 0o7777, 0o755)

    def test_limits_and_damage_are_named(self) -> None:
        large = ("large", tarfile.REGTYPE, "x" * (600 << 10))
        for packed, words in (
            (archive(large, ("again", tarfile.LNKTYPE, "large")), "max_mb"),
            (archive(("a" * 100_000, tarfile.REGTYPE, "")), "damaged"),
            (archive(large)[:300], "damaged"),
        ):
            with self.assertRaisesRegex(sandpit.SandpitError, words):
                _folders.unpack(packed, self.top, git=False, max_mb=1)
        (self.top / "noise").write_bytes(os.urandom(2 << 20))
        with mock.patch.object(_folders, "MAX_UPLOAD_MB", 1), self.assertRaisesRegex(sandpit.InvalidJobError, "1 MiB"):
            _folders.upload_job(self.top, ".", False, (), {})
        with self.assertRaisesRegex(sandpit.InvalidJobError, "no .git"):
            _folders.upload_job(self.top, ".", True, (), {})
