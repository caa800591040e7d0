"""Ends a forked interpreter early, if the rest of Python's exit could have no effect that anyone sees.

That exit frees every object, and so copies nearly every page that is shared with the fork server. It takes longer
than most programs do. It runs as usual unless the script has ended normally, and has left nothing with a finalizer.
"""

import atexit
import gc
import sys
from _thread import _count as other_threads
from _weakref import CallableProxyType, ProxyType, ReferenceType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

# Looking at more objects could cost a program time or memory that it does not have.
MOST_OBJECTS = 20_000
# These versions are known to remove __file__ after a script has ended by itself, and not after SystemExit.
KNOWN_VERSION = sys.implementation.name == "cpython" and (3, 11) <= sys.version_info[:2] <= (3, 13)


def ended_normally() -> bool:
    script = vars(sys.modules["__main__"])
    ran = type(script.get("__loader__")).__name__ == "SourceFileLoader"
    return ran and "__file__" not in script and "__cached__" not in script and not hasattr(sys, "last_value")


class Exit:
    """Is made just before the forks, and so knows what was there without a job."""

    def __init__(self, exit_now: "Callable[[], object]", exit_slowly: "Callable[[], object]") -> None:
        self.exit_now, self.exit_slowly = exit_now, exit_slowly
        self.streams = sys.stdout, sys.stderr
        self.modules = len(sys.modules)
        self.packages = {name.partition(".")[0] for name in sys.modules} | sys.stdlib_module_names
        # The collector then neither writes to these objects, nor lists them.
        gc.freeze()
        self.collections = self.count_collections()
        self.unfrozen = [self]

    def count_collections(self) -> int:
        """Counts those of the older generations, which come only after thousands of objects."""
        return sum(generation["collections"] for generation in gc.get_stats()[1:])

    def has_left_nothing(self) -> bool:
        if other_threads() or (sys.stdout, sys.stderr) != self.streams or self.count_collections() != self.collections:
            return False
        if gc.get_count()[0] > MOST_OBJECTS or gc.callbacks or sys.gettrace() or sys.getprofile():
            return False
        # An extension's objects can have finalizers that do not show.
        for name in list(sys.modules)[self.modules:] if len(sys.modules) > self.modules else []:
            source = str(vars(sys.modules[name]).get("__file__"))
            if name.partition(".")[0] not in self.packages and not source.endswith(".py"):
                return False
        objects = gc.get_objects()
        for kind in set(map(type, objects)):
            if kind in (ProxyType, CallableProxyType) or any("__del__" in vars(base) for base in kind.__mro__):
                return False
        # The one callback that may be left keeps abc's tables of classes.
        for callback in [each.__callback__ for each in objects if issubclass(type(each), ReferenceType)]:
            if callback is not None and (type(callback) is not type(len) or callback.__name__ != "_destroy"):
                return False
        # A program that has frozen its own objects has hidden them.
        return id(self.unfrozen) in map(id, objects)

    def run(self) -> None:
        try:
            if ended_normally() and self.has_left_nothing():
                for stream in self.streams:
                    stream.flush()
                self.exit_now()
        except Exception:
            pass  # The usual exit meets the same problem, and reports it.
        self.exit_slowly()


exits: "list[Exit]" = []


class Thaw:
    """Goes with the exit functions, whether they have been run or cleared.

    The script's globals are among the frozen objects. Left so, they would never be collected, nor their files flushed.
    """

    def __del__(self) -> None:
        gc.unfreeze()


def at_exit(_: Thaw) -> None:
    # A program can also run the exit functions itself, and go on.
    if exits and sys._getframe().f_back is None:
        exits[0].run()


def arm(exit_now: "Callable[[], object]", exit_slowly: "Callable[[], object]") -> None:
    if KNOWN_VERSION:
        exits.append(Exit(exit_now, exit_slowly))


# The first to be registered runs last.
atexit.register(at_exit, Thaw())
