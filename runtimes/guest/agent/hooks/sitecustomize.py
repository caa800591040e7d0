"""Holds an interpreter just before it reads its script, then removes every sign of itself."""

import os
import sys

FROM_GUEST, TO_GUEST = 3, 4


def _wait(here: str) -> None:
    # The compiler's pages are then mapped before the job's clock starts.
    exec(compile("def f(a): return [f'{b}' for b in a if b > 0.5]\nf([1])", "", "exec"), {})
    settings, preloaded = os.environ.pop("SANDPIT_FORK_SERVER", None), b""
    if settings is not None:
        with open(here + "/sandpit_forks.py", "rb") as file:
            source = file.read()
        server = type(sys)("sandpit_forks")
        exec(source, vars(server))
        preloaded = server.serve(settings)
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

    # The image's own sitecustomize takes this one's place. If it has none, the ImportError
    # that leaves this module tells site so, as in a plain start.
    del sys.modules["sitecustomize"]
    try:
        __import__("sitecustomize")
    finally:
        try:
            _wait(here)
        except BaseException:
            # Site would carry on to the script. The guest starts another way instead.
            os._exit(1)


_hold()
