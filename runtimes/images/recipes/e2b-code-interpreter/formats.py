"""Adds what E2B's results have beyond a notebook's: charts, the data of tables, and lists and dicts as JSON."""

import json
import sys
from importlib import import_module
from typing import Any, Callable

# The type checker runs where these are not installed.
IPython: Any = import_module("IPython")
shell = IPython.get_ipython()
# A value that is larger as JSON would crowd its text out of the cell's displays.
MAX_JSON_BYTES = 1 << 20


def as_json(describe: Callable[[Any], Any]) -> Callable[[Any], str | None]:
    """A value that has no such form is shown in its others."""

    def format_value(value: Any) -> str | None:
        try:
            described = describe(value)
            text = "" if described is None else json.dumps(described, allow_nan=False)
        except Exception:
            return None
        return text if 0 < len(text) <= MAX_JSON_BYTES else None

    return format_value


def chart(figure: Any) -> Any:
    return import_module("e2b_charts").describe(figure)


def columns(table: Any) -> Any:
    if table.size > MAX_JSON_BYTES // 2:
        return None
    return {
        str(name): json.loads(column.to_json(orient="values", date_format="iso", default_handler=str))
        for name, column in table.items()
    }


def add(media_type: str) -> Any:
    formatter: Any = IPython.core.formatters.BaseFormatter(parent=shell.display_formatter)
    formatter.print_method = "_repr_" + media_type.replace("/", "_") + "_"
    shell.display_formatter.formatters[media_type] = formatter
    shell.display_formatter.active_types = [*shell.display_formatter.active_types, media_type]
    return formatter


add("e2b/chart").for_type_by_name("matplotlib.figure", "Figure", as_json(chart))
add("e2b/data").for_type_by_name("pandas.core.frame", "DataFrame", as_json(columns))
for kind in list, dict:
    shell.display_formatter.formatters["application/json"].for_type(
        kind, lambda value: value if as_json(lambda same: same)(value) else None
    )


def show_when_saved(module: Any) -> None:
    save = module.Image.save

    def save_and_show(image: Any, to: Any, *arguments: Any, **options: Any) -> None:
        save(image, to, *arguments, **options)
        # Libraries save too: matplotlib its figures, and PIL itself to display an image.
        if sys._getframe(1).f_globals is shell.user_global_ns and not hasattr(to, "write"):
            IPython.core.display_functions.display(image)

    module.Image.save = save_and_show


shell.after_import("PIL.Image", show_when_saved)
