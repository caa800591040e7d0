"""Forks interpreters from one that has finished starting. serve returns only in those.

Inside a reused sandbox, the guest sends descriptors for each job's interpreter. Outside any, the spawner offers
cells, and each cell's guest sends descriptors once, before it has a job. Nothing else is ever read.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

CONTROL, STREAMS, MOST_EXITS = 3, 5, 32
SERVER_UID, PROGRAM_UID = 999, 1000
SIGCHLD, CAP_SETUID, PTRACE_DETACH, POPULATE_WRITE, ALL_CHILDREN = 17, 7, 17, 23, 0x40000000
SET_DUMPABLE, SET_KEEPCAPS, SET_SECCOMP, CAPBSET_DROP = 4, 8, 22, 24
# User, mount, network, IPC, UTS and cgroup.
NAMESPACES, PID_NAMESPACE = 0x10000000 | 0x20000 | 0x40000000 | 0x8000000 | 0x4000000 | 0x2000000, 0x20000000

native, sockets, select, signals = map(__import__, ("_ctypes", "_socket", "select", "_signal"))
Word = type("Word", (native._SimpleCData,), {"_type_": "P"})
Pointer = type("Pointer", (native._SimpleCData,), {"_type_": "z"})
libc = {
    name: native.dlsym(native.dlopen(None), name)
    for name in ("prctl", "capset", "madvise", "setns", "signalfd", "ptrace", "exit")
}


def call(name: str, *arguments: object) -> int:
    result: int = native.call_function(libc[name], arguments)
    if result < 0:
        raise OSError(name)
    return result


def words(size: int, *values: int) -> bytes:
    return b"".join(value.to_bytes(size, sys.byteorder) for value in values)


VERSION_3 = words(4, 0x20080522, 0)


def write_file(path: str, content: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    os.write(descriptor, content)
    os.close(descriptor)


def written_memory() -> "list[tuple[int, int]]":
    """Gives the runs of private pages that this process has in memory, where the kernel tells."""
    page, present, from_file = os.sysconf("SC_PAGESIZE"), 1 << 63, 1 << 61
    runs: "list[tuple[int, int]]" = []
    if not os.path.exists("/proc/self/pagemap"):
        return runs
    with open("/proc/self/maps", "rb") as maps, open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for span in [line.split()[0] for line in maps if b" rw-p " in line]:
            start, end = (int(address, 16) for address in span.split(b"-"))
            entries = memoryview(os.pread(pagemap.fileno(), (end - start) // page * 8, start // page * 8)).cast("Q")
            for address, entry in zip(range(start, end, page), entries):
                if entry & (present | from_file) == present:
                    first = runs.pop()[0] if runs and runs[-1][1] == address else address
                    runs.append((first, address + page))
    return runs


def receive(descriptor: int) -> "tuple[bytes, list[int]]":
    """Gives a message and its descriptors, which are none if the sender has gone."""
    socket = sockets.socket(fileno=descriptor)
    try:
        message, rights, _, _ = socket.recvmsg(16, 64)
    except ConnectionError:
        return b"", []
    finally:
        socket.detach()
    return message, memoryview(rights[0][2]).cast("i").tolist() if rights else []


def close(descriptors: "list[int]") -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def reap(flags: int, links: "dict[int, int]") -> int:
    """Deals with one child that has ended or stopped. It gives its id, 0 if none has, and -1 if there is no child."""
    try:
        pid, status, usage = os.wait4(-1, flags | ALL_CHILDREN)
    except ChildProcessError:
        return -1
    if pid and os.WIFSTOPPED(status):  # It asked its parent to trace it.
        native.call_function(libc["ptrace"], (PTRACE_DETACH, pid, Word(0), Word(os.WSTOPSIG(status))))
    elif pid in links:
        link = links.pop(pid)
        try:
            os.write(link, b"%d %d\n" % (status, usage.ru_maxrss))
        except OSError:
            pass  # The cell has ended.
        if link != CONTROL:
            os.close(link)
    return pid


def serve_sandbox() -> None:
    call("prctl", SET_KEEPCAPS, 1, 0, 0, 0)
    os.setresuid(SERVER_UID, SERVER_UID, SERVER_UID)
    call("prctl", SET_KEEPCAPS, 0, 0, 0, 0)
    call("capset", VERSION_3, words(4, 1 << CAP_SETUID, 1 << CAP_SETUID, 0, 0, 0, 0))
    while True:
        _, streams = receive(CONTROL)
        if len(streams) != STREAMS:
            raise EOFError
        # The child gets a group that it does not lead.
        # The server leaves it, or gVisor would now and then fail a signal to it.
        os.setpgid(0, 0)
        child = os.fork()
        if child == 0:
            break
        os.setpgid(0, os.getppid())
        close(streams)
        # A job can give the server further children, with CLONE_PARENT.
        links = {child: CONTROL}
        while reap(0, links) > 0:
            pass
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    close(streams)


def serve_cells(system_calls: bytes, apparmor: str) -> None:
    with open("/proc/sys/kernel/cap_last_cap", "rb") as last:
        capabilities = range(int(last.read()) + 1)
    program = words(8, len(system_calls) // 8) + bytes(Pointer(system_calls))
    exits = call("signalfd", -1, words(8, 1 << SIGCHLD - 1) + bytes(120), 0)
    watched = select.poll()
    for descriptor in CONTROL, exits:
        watched.register(descriptor, select.POLLIN)
    # For each cell's link, its first process and the ways into its cgroups; and each child's link.
    offered: "dict[int, list[int]]" = {}
    links: "dict[int, int]" = {}
    more_to_reap = False
    while True:
        ready = [descriptor for descriptor, _ in watched.poll(0 if more_to_reap else None)]
        if exits in ready:
            os.read(exits, 128)
        # Exits come before forks, as jobs wait for them. They are counted, as a job can cause any number.
        if more_to_reap or exits in ready:
            more_to_reap = all(reap(os.WNOHANG, links) > 0 for _ in range(MOST_EXITS))
        if CONTROL in ready:
            link, *cell = receive(CONTROL)[1]
            offered[link] = cell
            watched.register(link, select.POLLIN)
        asking = [descriptor for descriptor in ready if descriptor in offered]
        if asking:
            link = asking[0]
            watched.unregister(link)
            (group, streams), cell = receive(link), offered.pop(link)
            try:
                if len(streams) != STREAMS:
                    raise OSError("the cell has ended")
                call("setns", cell[0], PID_NAMESPACE)
                child = os.fork()
            except OSError:
                close([link, *streams, *cell])
                continue
            if child == 0:
                break
            links[child] = link
            close(streams + cell)

    for entrance in cell[1:]:
        os.write(entrance, b"0")
    write_file("/proc/self/oom_score_adj", b"1000")
    # No descriptor of another cell may come along.
    for number, descriptor in enumerate([*streams, cell[0]]):
        os.dup2(descriptor, number)
    os.closerange(STREAMS + 1, max(link, *streams, *cell, *links.values(), *offered, *sum(offered.values(), [])) + 1)
    call("setns", STREAMS, NAMESPACES)
    os.close(STREAMS)
    os.chdir("/workspace")
    os.setpgid(0, int(group))
    signals.pthread_sigmask(signals.SIG_UNBLOCK, [SIGCHLD])
    if apparmor:
        write_file("/proc/self/attr/apparmor/current", b"changeprofile " + apparmor.encode())
    for capability in capabilities:
        call("prctl", CAPBSET_DROP, capability, 0, 0, 0)
    os.setgroups([])
    os.setresgid(PROGRAM_UID, PROGRAM_UID, PROGRAM_UID)
    call("prctl", SET_SECCOMP, 2, program, 0, 0)


def serve(settings: str, arm_exit: "Callable[[Callable[[], object], Callable[[], object]], None]") -> bytes:
    """Gives the top-level modules that were imported ahead."""
    preload, system_calls, apparmor = settings.split(":")
    if system_calls:  # Before a module starts a thread, which would swallow the signal.
        signals.pthread_sigmask(signals.SIG_BLOCK, [SIGCHLD])
    known = set(sys.modules)
    for name in preload.split():
        __import__(name)
    preloaded = " ".join({name.partition(".")[0] for name in set(sys.modules) - known}).encode()
    # A whole exit writes to nearly all of this, and copying it in one go is cheaper than fault by fault.
    written = [(Word(start), Word(end - start), POPULATE_WRITE) for start, end in written_memory()]
    compile("0", "", "eval")  # Its first use makes many types.
    # The default image has no C code that acts at exit, until a module brings some.
    bare_modules = len(sys.modules) if system_calls and not preload else 0

    def exit_now() -> object:
        return os._exit(0) if len(sys.modules) == bare_modules else call("exit", 0)

    arm_exit(exit_now, lambda: [native.call_function(libc["madvise"], run) for run in written])
    had_resource = "resource" in sys.modules
    if system_calls:
        serve_cells(bytes.fromhex(system_calls), apparmor)
    else:
        serve_sandbox()
    # The guest checks that no privilege is left.
    os.setresuid(PROGRAM_UID, PROGRAM_UID, PROGRAM_UID)
    call("capset", VERSION_3, bytes(24))
    call("prctl", SET_DUMPABLE, 1, 0, 0, 0)
    if not had_resource:  # os.wait4 imports it.
        sys.modules.pop("resource", None)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    return preloaded
