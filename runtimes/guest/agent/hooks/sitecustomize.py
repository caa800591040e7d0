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
    preloaded = serve()
    # The compiler's pages are then mapped before the job's clock starts.
    exec(compile("def f(a): return [f'{b}' for b in a if b > 0.5]\nf([1])", "", "exec"), {})
    os.write(TO_GUEST, b"%d %s" % (os.getpid(), preloaded))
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

    settings = os.environ.pop("SANDPIT_FORK_SERVER", None)
    try:
        # It must come before the image's own exit functions.
        quick_exit = settings and _load(here + "/sandpit_exit.py")
    except BaseException:
        os._exit(1)

    # The image's own sitecustomize takes this one's place. If it has none, the ImportError
    # that leaves this module tells site so, as in a plain start.
    del sys.modules["sitecustomize"]
    try:
        __import__("sitecustomize")
    finally:
        try:
            _wait(lambda: _load(here + "/sandpit_forks.py").serve(settings, quick_exit.arm) if settings else b"")
        except BaseException:
            # Site would carry on to the script. The guest starts another way instead.
            os._exit(1)


_hold()
