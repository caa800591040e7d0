"""Live sandboxes, through both clients."""

import asyncio
import inspect
import io
import os
import tempfile
import unittest
from pathlib import Path

import httpx

import sandpit

# Commands get this long, as the machine may be busy.
PATIENT = {"timeout_s": 120}


class Blocking:
    """Lets the same tests drive what is async."""

    def __init__(self, inner, loop):
        self.inner, self.loop = inner, loop

    def __getattr__(self, name):
        found = getattr(self.inner, name)
        return (lambda *args, **kwargs: self.settle(found(*args, **kwargs))) if callable(found) else self.settle(found)

    def __enter__(self):
        return self.__getattr__("__aenter__")()

    def __exit__(self, *_):
        self.__getattr__("__aexit__")()

    def __iter__(self):
        return self

    def __next__(self):
        async def step():
            return await anext(self.inner, None)

        if (item := self.settle(step())) is None:
            raise StopIteration
        return item

    def settle(self, value):
        if inspect.isawaitable(value):
            value = self.loop.run_until_complete(value)
        if isinstance(value, list):
            return [self.settle(item) for item in value]
        waits = (sandpit.AsyncSandbox, sandpit.AsyncFiles, sandpit.AsyncProcess)
        return Blocking(value, self.loop) if isinstance(value, waits) or inspect.isasyncgen(value) else value


class SandboxTest(unittest.TestCase):
    @classmethod
    def connect(cls, *args):
        client = sandpit.Client(*args)
        cls.addClassCleanup(client.close)
        return client

    @classmethod
    def setUpClass(cls):
        cls.client = cls.connect()
        cls.box = cls.client.sandbox(language="python", labels={"test": cls.__name__}, limits={"disk_mb": 128},
                                     files=[{"path": "given", "content": b"\xff"}], writable_root=False)
        cls.addClassCleanup(cls.box.end)

    def test_commands_and_cells(self):
        self.assertEqual(self.box.run("cat given", **PATIENT).stdout_bytes, b"\xff")
        self.assertEqual(self.client.wait(self.box.submit(["sh", "-c", "exit 3"], **PATIENT)).exit_code, 3)
        self.assertIsNone(self.box.run(code="x = 6", context="main", **PATIENT).value)
        result = self.box.run(code="x * 7", context="main", **PATIENT)
        self.assertEqual((result.value, result.displays, result.cell["count"]), ("42", [{"text/plain": "42"}], 2))

    def test_files(self):
        files, data = self.box.files, os.urandom(1 << 20) + b"end"
        files.mkdir("a")
        changes = files.watch("a")
        self.assertEqual(files.write("é & b", io.BytesIO(data), mode=0o700).mode, 0o700)
        files.move("é & b", "a/b")
        self.assertEqual(next(changes).name, "b")
        self.assertTrue(files.read("a/b") == b"".join(files.stream("a/b")) == data)
        self.assertEqual([(entry.name, entry.size) for entry in files.list("a")], [("b", len(data))])
        with self.assertRaisesRegex(sandpit.SandpitError, "max_mb"):
            files.read("a/b", max_mb=1)
        with self.assertRaises(sandpit.InvalidJobError):
            files.read("a")
        files.remove("a")
        with self.assertRaises(sandpit.NotFoundError):
            files.stat("a")
        files.write("empty", "")
        self.assertEqual(files.read_text("empty"), "")

    def test_trees(self):
        with tempfile.TemporaryDirectory() as scratch:
            source, back = Path(scratch, "source"), Path(scratch, "back")
            (source / "sub").mkdir(parents=True)
            for name in ("sub/run", ".env"):
                (source / name).write_text("text")
            (source / "sub/run").chmod(0o755)
            self.box.files.upload(source, "tree", exclude=[".env"])
            self.box.files.upload(source / "sub/run")
            self.assertTrue(self.box.run("test -x run && ln -s /etc/passwd tree/out", **PATIENT).ok)
            self.assertEqual(list(self.box.files.download("tree", back)), ["out"])
            self.assertEqual((os.listdir(back), (back / "sub/run").stat().st_mode & 0o777), (["sub"], 0o755))
            self.box.files.download("run", back / "one")
            self.assertEqual((back / "one").read_text(), "text")

    def test_a_process_is_found_again_through_lost_connections(self):
        started = self.box.start("cat; seq 100; exit 4", open_stdin=True, tag="a/b")
        started.send("typed\n", close=True)
        self.assertEqual(started.wait().exit_code, 4)
        self.assertIn(started.id, [process.id for process in self.box.processes()])
        process = self.connect(os.environ["FLAKY_URL"]).get_sandbox(self.box.id).process("a/b")
        want = "typed\n" + "".join(f"{n}\n" for n in range(1, 101))
        for _ in range(2):
            self.assertEqual("".join(piece.text for piece in process.output()), want)

    def test_a_server_on_a_terminal_is_reached_by_a_link(self):
        self.box.files.write("page", "served")
        server = self.box.start(["python3", "-m", "http.server", "-b", "127.0.0.1", "8000"], terminal=(24, 80))
        server.resize(30, 100)
        seen, output = "", server.output()
        while "8000" not in seen:
            seen += next(output).text
        self.assertEqual(httpx.get(self.box.link(8000) + "page", timeout=120).text, "served")
        server.signal("SIGTERM")
        self.assertEqual(server.wait().signal, "SIGTERM")

    def test_its_life(self):
        self.box.files.write("note", "before")
        self.assertEqual(self.box.extend(1000).raw["ttl_s"], 1000)
        self.assertEqual([found.id for found in self.client.sandboxes(labels=self.box.state.labels)], [self.box.id])
        with self.box.fork() as fork:
            self.assertEqual(self.client.snapshots(), [])
            self.assertEqual((fork.pause(files_only=True).state, fork.resume().state), ("paused", "running"))
            self.assertEqual(fork.files.read("note"), b"before")
        self.assertEqual(self.client.get_sandbox(fork.id).state.state, "ended")
        self.assertEqual(fork.run("true").reason, "sandbox_ended")
        with self.assertRaises(sandpit.SandboxEndedError):
            fork.files.read("note")
        with self.assertRaises(sandpit.ConflictError):
            self.client.sandbox(id=fork.id, language="bash")


class AsyncSandboxTest(SandboxTest):
    @classmethod
    def setUpClass(cls):
        cls.loop = asyncio.new_event_loop()
        cls.addClassCleanup(cls.loop.close)
        cls.addClassCleanup(lambda: cls.loop.run_until_complete(cls.loop.shutdown_asyncgens()))
        super().setUpClass()

    @classmethod
    def connect(cls, *args):
        client = Blocking(sandpit.AsyncClient(*args), cls.loop)
        cls.addClassCleanup(client.close)
        return client

    def test_async_with_ends_it(self):
        async def use():
            async with self.client.inner.sandbox(language="bash", writable_root=False) as box:
                return box

        self.assertEqual(self.loop.run_until_complete(use()).state.state, "ended")
