"""Describes all that leave_traces.py could change. Two clean sandboxes give the same text."""
import ctypes
import json
import os
import resource
import socket

libc = ctypes.CDLL(None)
KEY = 0x5A17


def attributes(path: str) -> list[str]:
    try:
        return os.listxattr(path)
    except OSError:
        return []


for place in ["/workspace", "/tmp", os.environ["HOME"], "/dev/shm", "/dev/mqueue", "/dev", "/run", "/var/tmp"]:
    if os.path.isdir(place):
        info = os.stat(place)
        dated = KEY in (info.st_atime, info.st_mtime)
        print(place, oct(info.st_mode), dated, attributes(place), sorted(os.listdir(place)))

print("ipc", libc.shmget(KEY, 0, 0), libc.semget(KEY, 0, 0), libc.msgget(KEY, 0), libc.mq_open(b"/trace", os.O_RDONLY))
print("sockets", socket.socket(socket.AF_UNIX).connect_ex("\0trace"), socket.socket().connect_ex(("127.0.0.1", KEY)))
pids = [name for name in os.listdir("/proc") if name.isdigit()]
print("processes", sum(os.stat(f"/proc/{pid}").st_uid == os.getuid() for pid in pids))
print("interpreter", hasattr(json, "trace"), "TRACE" in os.environ)
print("settings", os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE))
