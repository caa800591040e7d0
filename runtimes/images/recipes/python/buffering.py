"""Makes printing prompt, safe from a crash, and cheap, when PYTHONUNBUFFERED is "adaptive".

Each write goes straight out, as with any other value. Only during a burst of writes is a stream
buffered. A thread then flushes it on a tick, and so does whatever would end the program or start
another. This runs at every start, so it imports only built-in modules until a burst comes.
"""

import _thread
import atexit
import io
import os
import sys
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_signal = __import__("_signal")  # The signal module itself imports enum.

# A burst is BURST_WRITES writes within BURST_SECONDS. A print is two writes or more.
# The time is long because on a busy host one write can take gVisor several milliseconds.
BURST_WRITES, BURST_SECONDS = 256, 4.0
# Fewer writes show that a burst goes on after a batch.
RESUME_WRITES, RESUME_SECONDS = 8, 0.2
BATCH_TICKS, TICK_SECONDS = 25, 0.02
# The guest sends this before it kills. It reaches a program that never lets the flushing thread run.
LAST_CALL = _signal.SIGURG
# What was printed before one of these audit events must be out before it.
EVENTS = {"os.exec", "os.kill", "os.killpg", "os.posix_spawn", "os.system", "signal.pthread_kill", "subprocess.Popen"}
# Bound now, as libraries such as gevent replace them.
allocate_lock, start_thread = _thread.allocate_lock, getattr(_thread, "start_joinable_thread")


class Stream:
    """Replaces stdout or stderr with Python's usual buffered kind, and switches its buffering."""

    def __init__(self, name: str) -> None:
        unbuffered = getattr(sys, name)
        encoding, errors, self.raw = unbuffered.encoding, unbuffered.errors, unbuffered.detach()
        self.buffer: Any = io.BufferedWriter(self.raw, 32 << 10)
        self.text: Any = io.TextIOWrapper(self.buffer, encoding, errors, "\n", write_through=True)
        self.text.mode = "w"
        self.write_buffered: Callable[[bytes], int] = self.buffer.write
        self.buffer.write = self.write
        self.batching, self.may_batch = False, True
        self.writes_left, self.counting_until = 0, 0.0
        self.other = self
        self.reset()
        setattr(sys, name, self.text)
        setattr(sys, f"__{name}__", self.text)

    def reset(self) -> None:
        self.flusher: Any = None
        self.switching, self.stop = allocate_lock(), allocate_lock()

    def write(self, data: bytes) -> int:
        """Stands in for the buffer's write between bursts. A program may keep it for longer."""
        if self.batching:
            return self.write_buffered(data)
        if self.other.batching:
            self.other.flush()
        self.buffer.flush()
        written: int = self.raw.write(data)
        if self.may_batch:
            now = monotonic()
            if now > self.counting_until or self.writes_left <= 0:
                self.writes_left, self.counting_until = BURST_WRITES, now + BURST_SECONDS
            self.writes_left -= 1
            if self.writes_left == 0:
                self.start_batching()
        return written

    def flush(self) -> None:
        # The program may have closed or detached the stream. It meets any error in its own next write.
        for layer in self.text, self.buffer:
            try:
                layer.flush()
            except (OSError, RuntimeError, ValueError):
                pass

    def set_write_through(self, value: bool) -> None:
        try:
            self.text.reconfigure(write_through=value)
        except (OSError, RuntimeError, ValueError):
            pass

    def start_batching(self) -> None:
        if not self.switching.acquire(blocking=False):
            return
        try:
            # Two buffers for one pipe, as after 2>&1, would mix up the order of their lines.
            if self.batching or self.raw.fileno() == 2 and os.path.sameopenfile(1, 2):
                return
            guard_once()
            self.stop.acquire(blocking=False)
            self.flusher = start_thread(self.flush_until_quiet)
            self.batching = True
            vars(self.buffer).pop("write", None)
            self.set_write_through(False)
        except (ImportError, MemoryError, OSError, RuntimeError):
            self.may_batch = False  # The program is at a limit, and printing must still work.
        finally:
            self.switching.release()

    def flush_until_quiet(self) -> None:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        with self.switching:
            pass
        # Python does not tell how much is buffered, so batching ends after a time, and a long burst starts it again.
        for _ in range(BATCH_TICKS):
            if self.stop.acquire(timeout=TICK_SECONDS):
                break
            self.flush()
        # In this order, no write of another thread can overtake what is buffered.
        self.set_write_through(True)
        self.flush()
        with self.switching:
            self.writes_left, self.counting_until = RESUME_WRITES, monotonic() + RESUME_SECONDS
            self.buffer.write, self.batching = self.write, False
        self.flush()

    def end_batching(self) -> None:
        flusher, self.flusher = self.flusher, None
        if flusher:
            if self.stop.locked():
                self.stop.release()
            flusher.join()

    def finish(self) -> None:
        self.may_batch = False
        self.end_batching()


streams: "list[Stream]" = []
# Holds what the C library points to.
guards: "list[object]" = []


def flush() -> None:
    for stream in streams:
        if stream.batching:
            stream.flush()


def guard_once() -> None:
    """Arranges a flush before each sudden end and each new process."""
    if guards:
        return
    guards.extend(flush_on_crash())
    sys.addaudithook(lambda event, _: flush() if event in EVENTS else None)
    for stream in streams:
        os.register_at_fork(before=stream.end_batching, after_in_child=stream.reset)
    exit_at_once = os._exit

    def _exit(status: int) -> None:
        flush()
        exit_at_once(status)

    setattr(os, "_exit", _exit)


def flush_on_crash() -> "list[object]":
    """Handles crashes through the C library, as a handler of the signal module would run too late."""
    native = __import__("_ctypes")  # ctypes itself takes ten times as long to import.
    word: "Any" = type("Word", (native._SimpleCData,), {"_type_": "L"})
    number = type("Number", (native._SimpleCData,), {"_type_": "i"})
    signature = {"_argtypes_": (number,), "_restype_": None, "_flags_": native.FUNCFLAG_CDECL}
    callback = type("Callback", (native.CFuncPtr,), signature)
    sigaction, sigaltstack = (native.dlsym(native.dlopen(None), name) for name in ("sigaction", "sigaltstack"))

    def on_crash(signal: int) -> None:
        flush()
        _signal.raise_signal(signal)

    # The handler needs a stack of its own when the crash is an overflow of the stack.
    handler, stack = callback(on_crash), (word * (16 << 10))()
    native.call_function(sigaltstack, ((word * 3)(native.addressof(stack), 0, native.sizeof(stack)), None))
    # In words, struct sigaction is the handler, 16 of mask, the flags and one unused.
    ours, theirs = (word * 19)(), (word * 19)()
    on_spare_stack, not_blocked, only_once = 0x08000000, 0x40000000, 0x80000000
    ours[0], ours[17] = memoryview(bytes(handler)).cast("L")[0], on_spare_stack | not_blocked | only_once
    for signal in _signal.SIGABRT, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL, _signal.SIGSEGV, LAST_CALL:
        native.call_function(sigaction, (signal, None, theirs))
        if theirs[0] == _signal.SIG_DFL:
            native.call_function(sigaction, (signal, ours, None))
    # The C library may still use these while Python frees its objects.
    return [native.Py_INCREF(handler), native.Py_INCREF(stack)]


wanted = os.environ.get("PYTHONUNBUFFERED") == "adaptive"
if wanted and sys.stdout and sys.stderr and isinstance(sys.stdout.buffer, io.FileIO):
    streams += Stream("stdout"), Stream("stderr")
    streams[1].other = streams[0]
    atexit.register(streams[0].finish)
    atexit.register(streams[1].finish)
