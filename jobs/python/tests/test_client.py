"""Runs against a real gateway; python_test.go starts one, and installs the built wheel first."""

import asyncio
import inspect
import os
import socket
import tempfile
import unittest
from pathlib import Path

import sandpit

# A proxy in front of the gateway that cuts every other answer short.
FLAKY_URL = os.environ["FLAKY_URL"]


def bash(code, **fields):
    return {"language": "bash", "code": code, **fields}


class Blocking:
    """Lets the same tests drive an AsyncClient."""

    def __init__(self, client):
        self.client, self.loop = client, asyncio.new_event_loop()

    def __getattr__(self, name):
        def call(*args, **kwargs):
            answer = getattr(self.client, name)(*args, **kwargs)
            return self.iterate(answer) if inspect.isasyncgen(answer) else self.loop.run_until_complete(answer)
        return call

    def iterate(self, generator):
        while (item := self.loop.run_until_complete(anext(generator, None))) is not None:
            yield item

    def close(self):
        self.loop.run_until_complete(self.client.close())
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()


class ClientTest(unittest.TestCase):
    make = sandpit.Client

    def connect(self, *args, **kwargs):
        client = self.make(*args, **kwargs)
        self.addCleanup(client.close)
        return client

    def test_bytes_go_in_and_come_out(self):
        client, data = self.connect(), b"\x00\xff" * (520 << 10)  # just too large to be inline
        job = bash("cat; cp in 'big #1'; echo s > small", stdin=b"\xfe", files=[{"path": "in", "content": data}])
        result = client.run(job, artifacts=["big*", "small"], keep_workspace=True)
        self.assertEqual((result.ok, result.exit_code, result.stdout_bytes), (True, 0, b"\xfe"))
        self.assertTrue(client.artifact(result, "big #1") == data)
        self.assertEqual(client.artifact(result, "small"), b"s\n")
        self.assertEqual(job["stdin"], b"\xfe")
        self.assertEqual(client.run(bash("cat small"), from_=result.id).stdout, "s\n")
        client.release(result.id)
        self.assertEqual(client.run(bash(":"), from_=result.id).status, "rejected")

    def test_a_folder_goes_in_and_comes_out(self) -> None:
        client, scratch = self.connect(), tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        source, plain, whole = (Path(scratch.name, name) for name in ("source", "plain", "whole"))
        for name in ("a/b é/empty", ".git/refs"):
            (source / name).mkdir(parents=True)
        for name in ("a/b é/data", ".git/HEAD", ".env"):
            (source / name).write_bytes(b"\0\xff\r\n")
        (source / "a/b é/data").chmod(0o755)
        (source / "link").symlink_to("a/b é/data")
        uploaded = client.upload(source, "app", git=True, exclude=[".env"])
        changed = client.run(language="bash", command="test -x link && ln link hard && ln -s /etc/passwd out",
                             cwd="app", from_=uploaded.id, keep_workspace=True)
        self.assertEqual(list(client.download(changed, plain, "app")), ["out"])
        self.assertEqual(sorted(os.listdir(plain)), ["a", "hard", "link"])
        self.assertEqual((plain / "hard").read_bytes(), b"\0\xff\r\n")
        self.assertEqual((plain / "link").stat().st_mode & 0o777, 0o755)
        self.assertTrue((plain / "a/b é/empty").is_dir())
        self.assertEqual(client.download(uploaded.id, whole, git=True), {})
        self.assertEqual((os.listdir(whole), sorted(os.listdir(whole / "app/.git"))), (["app"], ["HEAD", "refs"]))
        with self.assertRaisesRegex(sandpit.SandpitError, "absent"):
            client.download(uploaded, whole, "absent")

    def test_a_job_is_replayed(self):
        first = self.connect().run(bash("echo again"))
        again = self.connect(FLAKY_URL).replay(first.id)
        self.assertEqual((again.stdout, again.labels), ("again\n", {"replay_of": first.id}))
        self.assertNotEqual(again.id, first.id)

    def test_each_test_has_its_result(self):
        tests = [{"stdin": b"\xff", "expect": b"\xff"}, {"name": "near", "stdin": "0.5001", "expect": "0.5"},
                 {"stdin": "a", "expect": "b"}]
        result = self.connect().run(bash("cat"), tests=tests, check={"tolerance": 0.001})
        self.assertEqual((result.status, result.reason, result.tests_passed), ("failed", "wrong_answer", 2))
        self.assertEqual([(test.name, test.passed, test.stdout_bytes) for test in result.tests],
                         [("test-1", True, b"\xff"), ("near", True, b"0.5001"), ("test-3", False, b"a")])

    def test_a_running_job_streams_and_is_cancelled(self):
        client = self.connect()
        job_id = client.submit(bash("printf 'a\u2028b'; sleep 300", limits={"timeout_s": 300}))
        seen = []
        for frame in client.stream(job_id):
            seen.append((frame.type, frame.text, frame.status))
            if frame.type == "stdout":
                self.assertEqual(client.get(job_id).status, "running")
                client.cancel(job_id)
        self.assertEqual(seen, [("start", "", None), ("stdout", "a\u2028b", None), ("end", "", "cancelled")])
        self.assertEqual(client.wait(job_id).status, "cancelled")

    def test_lost_answers_repeat_nothing(self):
        client = self.connect(FLAKY_URL)
        for _ in range(2):
            result = client.run(bash("for i in 1 2 3; do echo $i; sleep 0.1; done"))
            self.assertEqual((result.stdout, result.attempts), ("1\n2\n3\n", 1))
            self.assertEqual("".join(frame.text for frame in client.stream(result.id)), "1\n2\n3\n")

    def test_map_keeps_order_and_its_bound(self):
        jobs = [bash(f"date +%s%N; sleep 0.{3 - i}; date +%s%N; exit {i}") for i in range(3)]
        results = list(self.connect().map([*jobs, bash(":", limit=1)], concurrency=2))
        self.assertEqual([result.exit_code for result in results], [0, 1, 2, None])
        self.assertEqual(results[3].status, "rejected")
        starts, ends = zip(*(map(int, result.stdout.split()) for result in results[:3]))
        self.assertGreater(max(starts), min(ends))

    def test_errors_name_their_cause(self):
        client = self.connect()
        with self.assertRaises(sandpit.InvalidJobError) as caught:
            client.run(bash(":", limits={"cpus": -1}))
        self.assertEqual(caught.exception.field, "limits.cpus")
        with self.assertRaises(sandpit.ConflictError):
            client.run(bash("echo other", id=client.run(bash(":")).id))
        with self.assertRaises(sandpit.NotFoundError):
            list(client.stream("unknown"))
        with self.assertRaises(sandpit.SandpitError) as caught:
            self.connect(token="wrong").get("a")
        self.assertEqual(caught.exception.status, 401)

        with socket.socket() as closed, self.assertRaises(sandpit.UnavailableError) as caught:
            closed.bind(("127.0.0.1", 0))
            self.connect(f"http://127.0.0.1:{closed.getsockname()[1]}", retry_for=0.1).run(bash(":", id="lost"))
        self.assertEqual(caught.exception.job_id, "lost")


class AsyncClientTest(ClientTest):
    @staticmethod
    def make(*args, **kwargs):
        return Blocking(sandpit.AsyncClient(*args, **kwargs))
