"""Holds an interpreter just before it reads its script, then removes every sign of itself."""

import os
import sys


def _hold() -> None:
    from_guest, to_guest = 3, 4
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
        # The compiler's pages are then mapped before the job's clock starts.
        exec(compile("def f(a): return [f'{b}' for b in a if b > 0.5]\nf([1])", "", "exec"), {})
        os.write(to_guest, b".")
        os.close(to_guest)
        chunks = list(iter(lambda: os.read(from_guest, 4096), b""))
        os.close(from_guest)
        for entry in b"".join(chunks).split(b"\0")[:-1]:
            name, _, value = entry.partition(b"=")
            os.environb[name] = value


_hold()
