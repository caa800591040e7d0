"""Runs cells as a notebook does: in IPython if the image has that, and otherwise in plain Python."""

from __future__ import annotations

import sys

# A file in the working folder must not stand in for a module that is needed here.
sys.path[:] = [folder for folder in sys.path if folder]

import ast  # noqa: E402
import base64  # noqa: E402
import builtins  # noqa: E402
import contextlib  # noqa: E402
import importlib  # noqa: E402
import io  # noqa: E402
import json  # noqa: E402
import linecache  # noqa: E402
import os  # noqa: E402
import resource  # noqa: E402
import signal  # noqa: E402
import threading  # noqa: E402
import traceback  # noqa: E402
import warnings  # noqa: E402
from typing import Any, Callable, Iterator  # noqa: E402

STARTUP = "/etc/ipython/startup"
PART_BYTES = 4000


class Channel:
    """Speaks to the worker through descriptors of its own, whatever a cell does to the usual three."""

    def __init__(self, token: str) -> None:
        self.marker, self.lock = b"\x1e" + token.encode(), threading.RLock()
        self.requests, self.stdout, self.stderr = open(os.dup(0), "rb"), os.dup(1), os.dup(2)
        self.flush_c: Any = None
        with contextlib.suppress(ImportError, OSError):
            self.flush_c = importlib.import_module("ctypes").CDLL(None).fflush

    def send(self, kind: bytes, message: Any, to: int = 0) -> None:
        body = json.dumps(message, ensure_ascii=False).encode(errors="replace")
        with self.lock:
            for start in range(0, len(body), PART_BYTES):
                end = start + PART_BYTES
                frame = (b"+" if start else kind) + body[start:end] + (b"\x1f" if end < len(body) else b"\n")
                os.write(to or self.stdout, self.marker + frame)

    def mend_streams(self) -> None:
        """Undoes what an earlier cell has closed, which would fail every later one."""
        for name, ours, fd in ("stdout", self.stdout, 1), ("stderr", self.stderr, 2):
            os.dup2(ours, fd)
            if getattr(getattr(sys, name), "closed", False):
                setattr(sys, name, io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", write_through=True))

    def flush(self) -> None:
        for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
            with contextlib.suppress(Exception):
                stream.flush()
        if self.flush_c:
            self.flush_c(None)

    def display(self, bundle: dict[str, Any], kind: bytes = b"D") -> None:
        def text(content: Any) -> str:
            if isinstance(content, bytes):
                return base64.b64encode(content).decode()
            return content if isinstance(content, str) else json.dumps(content, default=str, skipkeys=True)

        if bundle:
            self.send(kind, {name: text(content) for name, content in bundle.items()})


class ImportHooks:
    """Adapts a library as it is imported, so that only cells that use it pay for it."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], object]]] = {}
        sys.meta_path.insert(0, self)

    def after_import(self, name: str, adapt: Callable[[Any], object]) -> None:
        if name in sys.modules:
            adapt(sys.modules[name])
        else:
            self.waiting.setdefault(name, []).append(adapt)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                for adapt in self.waiting.pop(module.__name__, []):
                    adapt(module)

            spec.loader.exec_module = execute_and_adapt
        return spec


class Pictures:
    """Displays what would open a window on a desktop."""

    def __init__(self, hooks: ImportHooks, display: Callable[[Any], object]) -> None:
        self.display = display
        self.drawn: list[Any] = []
        hooks.after_import("matplotlib.backend_bases", self.adapt_matplotlib)
        hooks.after_import("PIL.Image", lambda module: setattr(module.Image, "show", lambda i, *_, **__: display(i)))

    def adapt_matplotlib(self, module: Any) -> None:
        module.FigureManagerBase.show = lambda manager: self.display(manager.canvas.figure)
        module.FigureManagerBase.pyplot_show = staticmethod(lambda *_, **__: self.show_open())

    def png(self, figure: Any) -> bytes:
        self.drawn.append(figure)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", bbox_inches="tight")
        return picture.getvalue()

    def show_open(self, again: bool = True) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if not pyplot:
            return
        try:
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                if (again or figure not in self.drawn) and figure.get_children()[1:]:
                    self.display(figure)
        finally:
            pyplot.close("all")
            self.drawn.clear()


class Plain:
    """Has the last value, await, display and pictures, but none of IPython's syntax."""

    def __init__(self, channel: Channel, hooks: ImportHooks) -> None:
        self.channel, self.pictures = channel, Pictures(hooks, self.display)
        self.names = vars(sys.modules["__main__"])
        self.loop: Any = None
        setattr(builtins, "display", self.display)

    def display(self, *values: Any, raw: bool = False, kind: bytes = b"D") -> None:
        for value in values:
            self.channel.display(value if raw else self.format(value), kind)

    def format(self, value: Any) -> dict[str, Any]:
        bundle: dict[str, Any] = {"text/plain": repr(value)}
        for name, method in ("text/html", "_repr_html_"), ("image/png", "_repr_png_"):
            if hasattr(type(value), method):
                bundle[name] = getattr(value, method)()
        if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            bundle["image/png"] = self.pictures.png(value)
        return {name: content for name, content in bundle.items() if content is not None}

    def run(self, code: str, count: int) -> None:
        name, is_coroutine = f"<cell {count}>", 0x80
        code = importlib.import_module("textwrap").dedent(code) if code.lstrip("\n")[:1].isspace() else code
        linecache.cache[name] = len(code), None, code.splitlines(True), name
        flags = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
        tree: Any = compile(code, name, "exec", ast.PyCF_ONLY_AST | flags, True)
        parts = [(tree, "exec")]
        if tree.body and isinstance(tree.body[-1], ast.Expr):
            parts.append((ast.Expression(tree.body.pop().value), "eval"))
        for compiled in [compile(part, name, mode, flags, True) for part, mode in parts]:
            value = eval(compiled, self.names)
            if compiled.co_flags & is_coroutine:
                value = self.wait_for(value)
        if value is not None and not code.rstrip().endswith(";"):
            self.names["_"] = value
            self.display(value, kind=b"V")

    def wait_for(self, coroutine: Any) -> Any:
        asyncio = importlib.import_module("asyncio")
        if not self.loop or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        finally:
            # After an interrupt, it would otherwise go on in a later cell.
            if task.cancel():
                self.loop.run_until_complete(asyncio.wait([task]))


class Notebook(Plain):
    def __init__(self, channel: Channel, hooks: ImportHooks) -> None:
        core: Any = importlib.import_module("IPython.core.interactiveshell")
        self.channel, self.loop = channel, None
        self.caught: BaseException | None = None
        config = importlib.import_module("traitlets.config").Config()
        config.HistoryManager.enabled = False
        config.InteractiveShell.colors = "nocolor"
        shell = self.shell = core.InteractiveShell.instance(config=config)

        def nothing(*_: Any, **__: Any) -> None:
            pass

        def note_error(given: Any = None, *_: Any, **__: Any) -> None:
            error = given[1] if isinstance(given, tuple) else sys.exc_info()[1]
            # A formatter's error does not fail the cell, but one that a magic catches does.
            if sys._getframe(1).f_globals.get("__name__") == "IPython.core.formatters" and error:
                sys.stderr.write(describe(error))
            else:
                self.caught = error

        shell.showtraceback = shell.showsyntaxerror = shell.showindentationerror = note_error
        shell.enable_gui = shell.displayhook.write_output_prompt = shell.display_pub.clear_output = nothing
        shell.displayhook.write_format_data = lambda bundle, *_: channel.display(bundle, b"V")
        shell.display_pub.publish = lambda data, *_, **__: channel.display(data)
        shell.set_hook("show_in_pager", lambda _, data, **__: print(data["text/plain"] if type(data) is dict else data))
        shell.system, shell.loop_runner, shell.after_import = self.system, self.wait_for, hooks.after_import
        shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
        warnings.filterwarnings("ignore", "To exit: use|.*`pickleshare` library")

        self.pictures = Pictures(hooks, getattr(builtins, "display"))
        png = shell.display_formatter.formatters["image/png"]
        png.for_type_by_name("matplotlib.figure", "Figure", self.pictures.png)
        for name in sorted(os.listdir(STARTUP)) if os.path.isdir(STARTUP) else []:
            if name.endswith(".py"):
                with open(os.path.join(STARTUP, name), "rb") as file:
                    exec(compile(file.read(), file.name, "exec", 0, True), {"get_ipython": shell.get_ipython})

    def system(self, command: str) -> None:
        """IPython's own would use a terminal, which joins the two streams and changes the ends of lines."""
        self.channel.flush()
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        call = importlib.import_module("subprocess").call
        self.shell.user_ns["_exit_code"] = call([shell, "-c", self.shell.var_expand(command, depth=1)])

    def run(self, code: str, count: int) -> None:
        self.shell.execution_count = count
        result = self.shell.run_cell(code, store_history=True)
        caught, self.caught = self.caught, None
        for error in result.error_before_exec, result.error_in_exec, caught:
            if error is not None:
                raise error


def describe(error: BaseException) -> str:
    """Gives the traceback without the frames that only run the cell."""
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if frame.filename != "<sandpit>"]
    users = ("<cell", "<ipython-input", "<timed", "/workspace/")
    first = next((i for i, frame in enumerate(frames) if frame.filename.startswith(users)), len(frames))
    report.stack[:] = frames[first:]
    return "".join(report.format())


def cpu_ms() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return 1000 * sum(usage.ru_utime + usage.ru_stime for usage in usages)


def use_stdin(path: str) -> None:
    with open(path, "rb") as file:
        os.dup2(file.fileno(), 0)
    sys.stdin = open(0, encoding="utf-8", errors="surrogateescape", closefd=False)


@contextlib.contextmanager
def lend(env: dict[str, str]) -> Iterator[None]:
    """Sets variables, and takes back those that the cell has not changed."""
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    yield
    for name, value in before.items():
        if os.environ.get(name) == env[name]:
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})


def reseed() -> None:
    """Draws on the kernel, which takes its random bytes from the host."""
    for name in "random", "numpy.random", "torch":
        with contextlib.suppress(Exception):
            sys.modules[name].seed()
    with contextlib.suppress(Exception):
        sys.modules["ssl"].RAND_add(os.urandom(48), 48)


class Driver:
    def __init__(self) -> None:
        self.channel, self.count, self.pid, self.running = Channel(sys.argv.pop()), 0, os.getpid(), False
        sys.argv[0] = ""
        use_stdin(os.devnull)
        signal.signal(signal.SIGINT, self.interrupt)
        hooks = ImportHooks()
        try:
            importlib.import_module("IPython")
        except ImportError:
            self.kernel = Plain(self.channel, hooks)
        else:
            self.kernel = Notebook(self.channel, hooks)
        # As in IPython, the user's modules come after the standard library's.
        packages = (i for i, folder in enumerate(sys.path) if folder.endswith("-packages"))
        place = next(packages, len(sys.path))
        sys.path[place:place] = "", "/workspace"

    def interrupt(self, *_: Any) -> None:
        if self.running or os.getpid() != self.pid:
            raise KeyboardInterrupt

    def serve(self) -> None:
        channel = self.channel
        for request in map(json.loads, channel.requests):
            if "hello" in request:
                channel.flush()
                channel.mend_streams()
                begin = {"id": request["hello"], "count": self.count + 1, "pid": self.pid, "cpu_ms": cpu_ms()}
                channel.send(b"B", {"id": request["hello"]}, channel.stderr)
                channel.send(b"B", {**begin, "before": " ".join(filter(str.isdigit, os.listdir("/proc")))})
                continue
            with lend(request["env"]):
                end = self.run(request)
            channel.flush()
            if os.getpid() != self.pid:  # The cell has forked, and this is the child.
                os._exit(end.get("exit", 0))
            channel.send(b"E", None, channel.stderr)
            channel.send(b"E", {**end, "cpu_ms": cpu_ms()})

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if request["dir"]:
                os.chdir(request["dir"])
        except OSError as error:
            return {"refused": error.strerror}
        self.count += 1
        if request["seed"]:
            reseed()
        importlib.invalidate_caches()
        signal.signal(signal.SIGINT, self.interrupt)
        try:
            try:
                use_stdin(request["stdin"])
                self.running = True
                self.kernel.run(request["code"], self.count)
            finally:
                try:
                    self.kernel.pictures.show_open(again=False)
                finally:
                    self.running = False
        except SystemExit as error:
            if error.code is None or isinstance(error.code, int):
                return {"exit": (error.code or 0) & 255}
            return {"exit": 1, "traceback": f"{error.code}\n", "name": "SystemExit", "value": str(error.code)}
        except BaseException as error:
            value = ""
            with contextlib.suppress(Exception):
                value = str(error)
            return {"exit": 1, "traceback": describe(error), "name": type(error).__name__, "value": value}
        finally:
            self.running = False
            with contextlib.suppress(OSError):
                use_stdin(os.devnull)
        return {}


Driver().serve()
