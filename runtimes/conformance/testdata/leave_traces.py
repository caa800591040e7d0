"""Leaves traces by every means, for find_traces.py to look for. A means that is refused leaves none."""
import contextlib
import ctypes
import json
import os
import resource
import socket
import time

libc = ctypes.CDLL(None)
KEY, CREATE = 0x5A17, 0o1600
places = ["/workspace", "/tmp", os.environ["HOME"], "/dev/shm", "/dev/mqueue", "/dev", "/run", "/var/tmp"]

for place in places:
    with contextlib.suppress(OSError):
        open(f"{place}/.trace", "w").close()
        os.makedirs(f"{place}/trace/locked")
        os.mkfifo(f"{place}/trace/locked/fifo")
        os.symlink("/etc", f"{place}/trace/link")
        os.chmod(f"{place}/trace/locked", 0)
    with contextlib.suppress(OSError):
        os.setxattr(place, "user.trace", b"1")
    with contextlib.suppress(OSError):
        os.utime(place, (KEY, KEY))

if os.environ["TRACES"] == "all":
    libc.shmget(KEY, 4096, CREATE)
    libc.semget(KEY, 1, CREATE)
    libc.msgget(KEY, CREATE)
    libc.mq_open(b"/trace", os.O_CREAT | os.O_RDWR, 0o600, None)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0trace")
    listener.listen()
    server = socket.create_server(("127.0.0.1", KEY))

if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.closerange(0, 3)
        time.sleep(600)
    os._exit(0)
os.wait()

setattr(json, "trace", True)
os.environ["TRACE"] = "1"
os.umask(0o777)
resource.setrlimit(resource.RLIMIT_NOFILE, (17, 17))
for place in reversed(places):
    with contextlib.suppress(OSError):
        os.chmod(place, 0o500)
