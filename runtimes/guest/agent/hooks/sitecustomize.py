"""Holds an interpreter just before it reads its script, then removes every sign of itself."""

import os
import sys

FROM_GUEST, TO_GUEST = 3, 4
PROGRAM_UID = 1000
POPULATE_WRITE = 23


def _written_memory() -> "list[tuple[int, int]]":
    """Gives the runs of private pages that this process has in memory."""
    page, present, from_file = os.sysconf("SC_PAGESIZE"), 1 << 63, 1 << 61
    runs: "list[tuple[int, int]]" = []
    with open("/proc/self/maps", "rb") as maps, open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for span in [line.split()[0] for line in maps if b" rw-p " in line]:
            start, end = (int(address, 16) for address in span.split(b"-"))
            entries = memoryview(os.pread(pagemap.fileno(), (end - start) // page * 8, start // page * 8)).cast("Q")
            for address, entry in zip(range(start, end, page), entries):
                if entry & (present | from_file) == present:
                    first = runs.pop()[0] if runs and runs[-1][1] == address else address
                    runs.append((first, address + page))
    return runs


def _reap(child: int) -> None:
    """Tells the guest how the child ended. A job can give the server further children, with CLONE_PARENT."""
    while True:
        try:
            pid, status, usage = os.wait4(-1, 0)
        except ChildProcessError:
            return
        if pid == child and not os.WIFSTOPPED(status):
            os.write(FROM_GUEST, b"%d %d %d\n" % (pid, status, usage.ru_maxrss))


def _serve_forks(preload: "list[str]") -> None:
    """Forks an interpreter for each set of descriptors that the guest sends. Returns only in those."""
    known = set(sys.modules)
    native, sockets = __import__("_ctypes"), __import__("_socket")
    for name in set(sys.modules) - known:
        del sys.modules[name]
    prctl, capset, madvise = (native.dlsym(native.dlopen(None), name) for name in ("prctl", "capset", "madvise"))
    # Python's exit writes to nearly all of this, and copying it in one go is cheaper than fault by fault.
    pointer = type("Pointer", (native._SimpleCData,), {"_type_": "P"})
    copy_early = [(pointer(start), pointer(end - start), POPULATE_WRITE) for start, end in _written_memory()]
    for name in preload:
        __import__(name)
    control = sockets.socket(fileno=FROM_GUEST)

    while True:
        _, rights, _, _ = control.recvmsg(1, 64)
        received = memoryview(rights[0][2]).cast("i").tolist()
        child = os.fork()
        if child == 0:
            break
        for descriptor in received:
            os.close(descriptor)
        _reap(child)

    control.detach()
    for number, descriptor in enumerate(received):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.setresuid(PROGRAM_UID, PROGRAM_UID, PROGRAM_UID)
    # The guest checks that no capability is left.
    version_3, set_dumpable = (0x20080522).to_bytes(8, sys.byteorder), 4
    native.call_function(capset, (version_3, bytes(24)))
    native.call_function(prctl, (set_dumpable, 1, 0, 0, 0))
    for arguments in copy_early:
        native.call_function(madvise, arguments)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _wait() -> None:
    # The compiler's pages are then mapped before the job's clock starts.
    exec(compile("def f(a): return [f'{b}' for b in a if b > 0.5]\nf([1])", "", "exec"), {})
    preload = os.environ.pop("SANDPIT_FORK_SERVER", None)
    if preload is not None:
        _serve_forks(preload.split())
    os.write(TO_GUEST, b"%d" % os.getpid())
    os.close(TO_GUEST)
    chunks = list(iter(lambda: os.read(FROM_GUEST, 4096), b""))
    os.close(FROM_GUEST)
    for entry in b"".join(chunks).split(b"\0")[:-1]:
        name, _, value = entry.partition(b"=")
        os.environb[name] = value


def _hold() -> None:
    here = os.path.dirname(__file__)
    sys.path.remove(here)
    sys.path_importer_cache.pop(here, None)
    _, separator, original = os.environ["PYTHONPATH"].partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = original
    else:
        del os.environ["PYTHONPATH"]

    # The image's own sitecustomize takes this one's place. If it has none, the ImportError
    # that leaves this module tells site so, as in a plain start.
    del sys.modules["sitecustomize"]
    try:
        __import__("sitecustomize")
    finally:
        try:
            _wait()
        except BaseException:
            # Site would carry on to the script. The guest starts another way instead.
            os._exit(1)


_hold()
