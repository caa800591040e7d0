"""Prints what a program finds around it, a fact to a line. None may depend on how its interpreter has started."""

import sys

modules = sorted(sys.modules)

import ctypes  # noqa: E402
import gc  # noqa: E402
import os  # noqa: E402
import resource  # noqa: E402
import signal  # noqa: E402
import stat  # noqa: E402
import subprocess  # noqa: E402
import threading  # noqa: E402
import traceback  # noqa: E402

lines: "list[str]" = []


def show(kind: str, *facts: object) -> None:
    """Only collects them, as a burst of printing would start a thread and set signal handlers."""
    lines.extend(f"{kind} {fact}" for fact in facts)


def read(path: str) -> "list[str]":
    """Gives nothing for the files that gVisor lacks."""
    try:
        with open(path) as file:
            return file.read().splitlines()
    except OSError:
        return []


show("threads", (threading.active_count(), len(os.listdir("/proc/self/task")), threading.get_native_id() - os.getpid()))
show("module", *modules)
show("global", *sorted(globals()))
for name in "argv", "orig_argv", "path", "flags", "executable", "warnoptions", "_xoptions":
    show(name, getattr(sys, name))
show("importer", *sorted(sys.path_importer_cache))
show("hooks", (len(sys.meta_path), len(sys.path_hooks), sys.gettrace(), sys.getprofile(), sys.getrecursionlimit()))
show("collector", (gc.isenabled(), gc.get_threshold(), gc.callbacks))
show("depth", len(traceback.extract_stack()))
show("variable", *sorted(os.environ.items()))
show("child's variable", *sorted(subprocess.check_output("env").splitlines()))
for stream in sys.stdin, sys.stdout, sys.stderr:
    show("stream", (stream, stream.errors, stream.line_buffering, stream.seekable(), type(stream.buffer)))
for number in sorted(map(int, os.listdir("/proc/self/fd")))[:-1]:
    mode = stat.filemode(os.fstat(number).st_mode)
    show("descriptor", (number, mode, os.get_blocking(number), os.get_inheritable(number)))
show("blocked", signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.sigpending(), signal.set_wakeup_fd(-1))
show("handler", *((number, signal.getsignal(number)) for number in sorted(signal.valid_signals())))
show("limit", *((name, resource.getrlimit(value)) for name, value in vars(resource).items() if "RLIMIT_" in name))
show("place", (os.getcwd(), os.umask(0), os.uname().nodename, sorted(os.listdir("/"))))
show("user", (os.getresuid(), os.getresgid(), os.getgroups(), os.stat("/proc/self/fd").st_uid))
show("scheduling", (os.nice(0), os.sched_getscheduler(0), os.sched_getaffinity(0)))
show("leads", (os.getpgrp() == os.getpid(), os.getsid(0) == os.getpid()))
kept = "Name", "Cap", "Seccomp", "NoNewPrivs", "SigBlk", "SigIgn", "SigCgt", "Specul", "THP"
show("status", *(line for line in read("/proc/self/status") if line.startswith(kept)))
for name in "uid_map", "cgroup", "oom_score_adj", "attr/apparmor/current", "mounts", "personality", "timerslack_ns":
    show(name, *read("/proc/self/" + name))
# gVisor makes up a new number for the user namespace in each process.
namespaces = set(os.listdir("/proc/self/ns")) - {"user"}
show("namespace", *sorted(os.readlink("/proc/self/ns/" + name) for name in namespaces))
for name, option in ("dumpable", 3), ("keeps capabilities", 7), ("secure bits", 27):
    show(name, ctypes.CDLL(None).prctl(option, 0, 0, 0, 0))
print("\n".join(lines))
