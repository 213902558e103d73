"""Charts, as SVG for a page or as a file."""

import base64
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import networkx as nx
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from peerward.core.errors import InputError

BLUE, RED, _GREY = "#3b82d0", "#d9534a", "#9aa2ac"
# In a page, the ink is swapped for a light one under a dark theme.
_INK, _LIGHT_INK = "#1d2126", "#e4e7eb"
_THEME = f"svg{{color:{_INK}}} @media (prefers-color-scheme: dark) {{svg{{color:{_LIGHT_INK}}}}}"
# Labels are users' text, never formulas.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 11}
_STYLE |= dict.fromkeys(
    ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK
)
_MARKERS = {"honest": "o", "defender": "s", "attacker": "D"}
_LABELLED_NODES, _DRAWN_EDGES = 60, 5000


def _axes(width: float = 5.4, height: float = 3.6) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _embedded(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None}, transparent=True)
    svg = file.getvalue().decode().replace(f": {_INK}", ": currentColor")
    svg = svg.replace("<defs>", f"<style>{_THEME}</style><defs>", 1)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _graph(nodes: Sequence[Mapping[str, Any]], key: str, label: str, top: float | None) -> Figure:
    """An honest node is coloured by its value of `key`, and is grey if it has none."""
    graph = nx.Graph({node["id"]: node["neighbours"] for node in nodes})
    small = len(graph) <= _LABELLED_NODES
    at = nx.kamada_kawai_layout(graph) if small else nx.circular_layout(sorted(graph))
    figure, axes = _axes(5.4, 4.4)
    axes.set_axis_off()
    axes.set_title(f"Each node's {label.removesuffix(', %')}")
    nx.draw_networkx_edges(graph, at, list(graph.edges)[:_DRAWN_EDGES], edge_color=_GREY, ax=axes)
    values: dict[int, Any] = {n["id"]: n.get(key) for n in nodes if n["role"] != "attacker"}
    known = [value for value in values.values() if value is not None]
    colours = matplotlib.colormaps["Blues" if key == "accuracy" else "YlOrRd"]
    scale = ScalarMappable(Normalize(0, top or max(known, default=0) or 1), colours)

    def paint(node: int) -> Any:
        if node not in values:
            return "#30343a"
        return _GREY if values[node] is None else scale.to_rgba(values[node])

    def add_to_legend(name: str, colour: str, marker: str) -> None:
        axes.scatter([], [], 60, colour, marker=marker, edgecolors=_INK, label=name)

    for role, marker in _MARKERS.items():
        if group := [node["id"] for node in nodes if node["role"] == role]:
            x, y = zip(*(at[node] for node in group), strict=True)
            paints, size = list(map(paint, group)), 300 if small else 20
            axes.scatter(x, y, size, paints, marker=marker, edgecolors=_INK, zorder=2)
            add_to_legend(role, "#30343a" if role == "attacker" else "none", marker)
    if len(known) < len(values):
        add_to_legend("no score", _GREY, "o")
    for node in graph if small else ():
        ink = "white" if sum(to_rgb(paint(node))) < 1.5 else "black"
        axes.annotate(str(node), at[node], ha="center", va="center", size=9, color=ink)
    figure.colorbar(scale, ax=axes, label=label, shrink=0.7)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, columnspacing=0.6)
    return figure


@matplotlib.rc_context(_STYLE)
def save_plan(plan: Mapping[str, Any], path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot draw {path}. End its name in .png, .svg or .pdf.")
    try:
        _graph(plan["nodes"], "exposure", "predicted exposure", None).savefig(path, dpi=150)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@matplotlib.rc_context(_STYLE)
def scored_graph(nodes: Sequence[Mapping[str, Any]]) -> str:
    nodes = [{**node, "loss": node["metrics"].get("loss")} for node in nodes]
    for key in ("attack_success", "accuracy"):
        if any(node[key] is not None for node in nodes):
            return _embedded(_graph(nodes, key, f"{key.replace('_', ' ')}, %", 100))
    return _embedded(_graph(nodes, "loss", "test loss", None))


@matplotlib.rc_context(_STYLE)
def by_round(series: Mapping[str, Mapping[int, Sequence[float]]], unit: str, last: int) -> str:
    """Each series' mean over nodes, in a band from the lowest node to the highest."""
    figure, axes = _axes()
    for (name, rounds), colour in zip(series.items(), (BLUE, RED), strict=False):
        x, values = list(rounds), list(rounds.values())
        low, high = [min(v) for v in values], [max(v) for v in values]
        if x[1:]:
            axes.fill_between(x, low, high, color=colour, alpha=0.2, lw=0)
        else:
            axes.vlines(x, low, high, color=colour, alpha=0.3, lw=8)
        style = "-" if len(x) > 50 else "o-"
        axes.plot(x, [sum(v) / len(v) for v in values], style, ms=4, color=colour, label=name)
    title = " and ".join(series)[:60]
    axes.set(title=f"{title} by round", xlabel="round", ylabel=unit, xlim=(0.5, last + 0.5))
    if unit == "%":
        axes.set_ylim(-2, 102)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(series) > 1:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return _embedded(figure)


@matplotlib.rc_context(_STYLE)
def exposure(pairs: Sequence[tuple[float, float]]) -> str:
    figure, axes = _axes()
    axes.scatter([x for x, _ in pairs], [y for _, y in pairs], color=RED)
    axes.set(title="A dot for each honest node", xlabel="predicted exposure")
    axes.set_ylabel("measured attack success, %")
    return _embedded(figure)


@matplotlib.rc_context(_STYLE)
def bars(
    labels: Sequence[str], series: Mapping[str, Sequence[tuple[float, float] | None]], unit: str
) -> str:
    """Each value is a mean and a deviation. Labels stand above their bars, to fit a phone."""
    lines = [textwrap.wrap(label, 50, max_lines=8) or [""] for label in labels]
    tallest = max(map(len, lines))
    pitch = 0.4 + tallest + len(series)
    figure, axes = _axes(5.4, 1.2 + 0.22 * len(labels) * pitch)
    for i, ((name, values), colour) in enumerate(zip(series.items(), (BLUE, RED), strict=False)):
        rows = [row for row, value in enumerate(values) if value]
        means, deviations = zip(*filter(None, values), strict=True)
        spread = deviations if any(deviations) else None
        places = [row * pitch + tallest + i for row in rows]
        axes.barh(places, means, 0.9, xerr=spread, color=colour, ecolor=_INK, label=name)
    for row, label in enumerate(lines):
        state = "" if any(values[row] for values in series.values()) else ": no result"
        place = axes.get_yaxis_transform()
        text = "\n".join(label) + state
        axes.text(0.01, row * pitch + tallest - 0.6, text, va="bottom", size=10, transform=place)
    axes.set(xlabel=unit, yticks=[], ylim=(len(labels) * pitch - 0.4, -0.8), xlim=(0, None))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return _embedded(figure)
