#!/usr/bin/python3 -IS
"""Stands in for sudo where the kernel ignores the setuid bit, as older releases of gVisor do.

There the gateway starts sudo.sh as root, which starts this with --serve. It then runs the real sudo for `user`, who may
run anything anyway, with the caller's arguments, variables, folder and streams.
"""

import marshal
import os
import signal
import socket
import sys
import time

SUDO = "/usr/bin/sudo"
# Only root can write to this folder, and no snapshot of files keeps it.
SOCKET = "/dev/sudo.socket"
WANTED = "/dev/sudo.wanted"
RULE = "/etc/sudoers.d/user"
USER_ID = 1001
PASSED_ON = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM


def setuid_works() -> bool:
    import ctypes

    get_no_new_privileges = 39
    return bool(ctypes.CDLL(None).prctl(get_no_new_privileges, 0, 0, 0, 0) == 0)


def serve() -> None:
    if setuid_works() or not os.path.exists(RULE):
        return
    listener = socket.socket(socket.AF_UNIX)
    os.umask(0o177)
    listener.bind(SOCKET + ".new")
    os.chown(SOCKET + ".new", USER_ID, USER_ID)
    listener.listen()
    os.rename(SOCKET + ".new", SOCKET)
    os.umask(0o022)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as caller:
            try:
                if os.fork() == 0:
                    try:
                        run_for(caller)
                    finally:
                        os._exit(0)
            except OSError:
                pass  # The sandbox has no room for a process. The caller says so.


def run_for(caller: socket.socket) -> None:
    import subprocess
    import threading

    # Root's sudo heeds no rule for the caller, so this serves only while the rule allows everything.
    with open(RULE, encoding="utf-8") as rule:
        if rule.read() != "user ALL=(ALL:ALL) NOPASSWD: ALL\n":
            return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(caller, 1, 3)[1]
    requests = caller.makefile("rb")
    arguments, variables, folder = marshal.load(requests)
    child = subprocess.Popen(
        [SUDO, *arguments], env=variables, cwd=folder, start_new_session=True,
        stdin=streams[0], stdout=streams[1], stderr=streams[2],
    )

    def pass_signals() -> None:
        while number := requests.read(1):
            os.killpg(child.pid, number[0])
        # The caller has been killed, as at a timeout.
        if child.returncode is None:
            os.killpg(child.pid, signal.SIGKILL)

    threading.Thread(target=pass_signals, daemon=True).start()
    code = child.wait()
    caller.sendall(bytes([code if code >= 0 else 128 - code]))


def wake_server() -> None:
    try:
        with open(os.open(WANTED, os.O_WRONLY | os.O_NONBLOCK), "wb") as wanted:
            wanted.write(b"\n")
    except OSError:
        pass  # Nothing waits there yet, or the server is already starting.


def ask() -> None:
    if os.getuid() != USER_ID or setuid_works():
        return
    # A template's build has no server.
    deadline = time.monotonic() + 10
    while not os.path.exists(SOCKET) and time.monotonic() < deadline:
        wake_server()
        time.sleep(0.02)
    server = socket.socket(socket.AF_UNIX)
    if server.connect_ex(SOCKET) != 0:
        return
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(marshal.dumps((sys.argv[1:], dict(os.environ), os.getcwd())))
    for number in PASSED_ON:
        signal.signal(number, lambda caught, _: server.sendall(bytes([caught])))
    code = server.recv(1)
    sys.exit(code[0] if code else "sudo: the command could not be started")


if sys.argv[1:] == ["--serve"] and os.getuid() == 0:
    serve()
else:
    ask()
    # Python ignores these, and a program would inherit that.
    for ignored in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(SUDO, ["sudo", *sys.argv[1:]])
