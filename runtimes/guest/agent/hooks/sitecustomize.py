"""Holds an interpreter just before it reads its script, then removes every sign of itself."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

FROM_GUEST, TO_GUEST = 3, 4


def _load(path: str) -> "Any":
    """Runs a file as a module that a program finds nothing of, nor of what it imports."""
    module, known = type(sys)(os.path.basename(path)), set(sys.modules)
    with open(path, "rb") as file:
        exec(file.read(), vars(module))
    for name in set(sys.modules) - known:
        del sys.modules[name]
    return module


def _wait(serve: "Callable[[], bytes]") -> None:
    try:
        preloaded = serve()
        # The compiler's pages are then mapped before the job's clock starts.
        exec(compile("str(1)\n", "", "exec"), {})
        os.write(TO_GUEST, b"%d %s" % (os.getpid(), preloaded))
        os.close(TO_GUEST)
        added = b""
        while chunk := os.read(FROM_GUEST, 256):
            added += chunk
        os.close(FROM_GUEST)
        for entry in added.split(b"\0")[:-1]:
            name, _, value = entry.partition(b"=")
            os.environb[name] = value
    except BaseException:
        # Python would carry on to the script. The guest starts another way instead.
        os._exit(1)


def _is_plain_file(path: str) -> bool:
    """Is false of a folder, and of what ends as a zip file might."""
    tail = 1 << 17
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            size = os.lseek(file, 0, os.SEEK_END)
            return b"PK\5\6" not in os.pread(file, min(size + 1, tail), max(0, size - tail))
        finally:
            os.close(file)
    except OSError:
        return False


def _wait_late(serve: "Callable[[], bytes]") -> None:
    """Waits at the very end of Python's start, where it asks the path hooks whether its script is a package."""
    if sys.argv[0] in ("", "-", "-c", "-m") or os.path.lexists(sys.argv[0]):
        return _wait(serve)
    script = os.path.abspath(sys.argv[0])

    def last_hook(path: str) -> "Any":
        if os.path.abspath(path) == script:
            sys.path_hooks.remove(last_hook)
            _wait(serve)
            # The others were asked before the script was there.
            for hook in [] if _is_plain_file(path) else sys.path_hooks:
                try:
                    return hook(path)
                except ImportError:
                    pass
        raise ImportError

    sys.path_hooks.append(last_hook)


def _hold() -> None:
    here = os.path.dirname(__file__)
    sys.path.remove(here)
    sys.path_importer_cache.pop(here, None)
    _, separator, original = os.environ["PYTHONPATH"].partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = original
    else:
        del os.environ["PYTHONPATH"]

    settings = os.environ.pop("SANDPIT_FORK_SERVER", None)
    try:
        # It must come before the image's own exit functions.
        quick_exit: Any = settings and _load(here + "/sandpit_exit.py")
    except BaseException:
        os._exit(1)

    def serve() -> bytes:
        return bytes(_load(here + "/sandpit_forks.py").serve(settings, quick_exit.arm)) if settings else b""

    # The image's own sitecustomize takes this one's place. If it has none, the ImportError
    # that leaves this module tells site so, as in a plain start.
    del sys.modules["sitecustomize"]
    try:
        __import__("sitecustomize")
    finally:
        _wait_late(serve)


_hold()
