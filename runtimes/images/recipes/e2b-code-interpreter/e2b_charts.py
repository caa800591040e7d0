"""Describes a matplotlib figure as data, in the form that E2B's SDKs read."""

import math
import re
from importlib import import_module
from typing import Any

# The type checker runs where this is not installed.
dates: Any = import_module("matplotlib.dates")
Wedge: Any = import_module("matplotlib.patches").Wedge
BarContainer: Any = import_module("matplotlib.container").BarContainer
PathCollection: Any = import_module("matplotlib.collections").PathCollection

Chart = dict[str, Any]


def describe(figure: Any) -> Chart | None:
    charts = [describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def describe_axes(axes: Any) -> Chart:
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    if axes.patches and all(isinstance(patch, Wedge) for patch in axes.patches):
        return {**chart, "type": "pie", "elements": [wedge(patch) for patch in axes.patches]}
    if axes.name != "rectilinear":
        return chart
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        label = axis.get_label_text()
        unit = re.search(r"\(([^()]+)\)\s*$|\[([^][]+)\]\s*$", label)
        chart.update({f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])})
    dots = [each for each in axes.collections if isinstance(each, PathCollection)]
    if found := bars(axes):
        return {**chart, "type": "bar", "elements": found}
    if found := boxes(axes):
        return {**chart, "type": "box_and_whisker", "elements": found}
    if lines := [line for line in axes.lines if line.get_transform() is axes.transData and len(line.get_xydata())]:
        return {**chart, "type": "line", **points(axes, [(line, line.get_xydata()) for line in lines])}
    if dots:
        return {**chart, "type": "scatter", **points(axes, [(each, each.get_offsets()) for each in dots])}
    return chart


def name_of(artist: Any, otherwise: str) -> str:
    """matplotlib's own names start with an underscore."""
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def wedge(patch: Any) -> Chart:
    return {"label": patch.get_label(), "angle": round(float(patch.theta2 - patch.theta1), 4), "radius": float(patch.r)}


def label_near(axis: Any, place: float) -> str:
    """Gives the label of the tick that an element stands at, or else its place."""
    ticks = zip(axis.get_ticklocs(), axis.get_ticklabels())
    distance, label = min(((abs(tick - place), label.get_text()) for tick, label in ticks), default=(1, ""))
    named = type(axis.get_major_locator()).__name__ in ("FixedLocator", "StrCategoryLocator")
    return label if named and distance < 0.5 else f"{place:g}"


def bars(axes: Any) -> list[Chart]:
    found = []
    for index, group in enumerate(each for each in axes.containers if isinstance(each, BarContainer)):
        upright = group.orientation != "horizontal"
        for patch in group.patches:
            label = label_near(axes.xaxis if upright else axes.yaxis, patch.get_center()[0 if upright else 1])
            value = number(patch.get_height() if upright else patch.get_width())
            found.append({"label": label, "group": name_of(group, f"Group {index}"), "value": value})
    return found


def boxes(axes: Any) -> list[Chart]:
    """A box plot leaves only lines. Each box's begin with two whiskers, which lead away from it along its middle."""
    lines = [line.get_xydata() for line in axes.lines]
    for across, axis in enumerate((axes.xaxis, axes.yaxis)):
        along, found = 1 - across, []

        def is_whisker(line: Any) -> bool:
            return len(line) == 2 and bool(line[0, across] == line[1, across])

        for i, (low, high) in enumerate(zip(lines, lines[1:])):
            # Two caps, the median, and perhaps the mean come before the outliers.
            rest = lines[i + 2:i + 7]
            if not (is_whisker(low) and is_whisker(high) and low[0, across] == high[0, across] and len(rest) >= 3):
                continue
            if not all(len(line) == 2 and line[0, along] == line[1, along] for line in rest[:3]):
                continue
            middle, least, most = low[0, across], low[1, along], high[1, along]
            beyond = (y for line in rest[3:] if all(line[:, across] == middle) for y in line[:, along])
            found.append({
                "label": label_near(axis, middle), "min": number(least), "first_quartile": number(low[0, along]),
                "median": number(rest[2][0, along]), "third_quartile": number(high[0, along]), "max": number(most),
                "outliers": [number(y) for y in beyond if not least <= y <= most],
            })
        if found:
            return found
    return []


def scale_of(axis: Any) -> str:
    converter = type(axis.get_converter()).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def value_on(axis: Any, scale: str, place: Any) -> float | str | None:
    if scale == "datetime" and math.isfinite(place):
        return str(dates.num2date(place).replace(tzinfo=None).isoformat())
    return label_near(axis, place) if scale == "categorical" else number(place)


def points(axes: Any, series: list[tuple[Any, Any]]) -> Chart:
    x, y = scale_of(axes.xaxis), scale_of(axes.yaxis)
    chart: Chart = {"elements": [
        {
            "label": name_of(artist, f"Series {index}"),
            "points": [[value_on(axes.xaxis, x, at), value_on(axes.yaxis, y, up)] for at, up in data],
        }
        for index, (artist, data) in enumerate(series)
    ]}
    for name, axis, scale in ("x", axes.xaxis, x), ("y", axes.yaxis, y):
        chart[f"{name}_scale"] = scale
        chart[f"{name}_ticks"] = [value_on(axis, scale, tick) for tick in axis.get_ticklocs()]
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    return chart
