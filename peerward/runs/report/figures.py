"""Charts, as SVG for a page or as a file."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import networkx as nx
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from peerward.core.errors import InputError

# Labels are users' text, never formulas.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 10}
_MARKERS = {"honest": "o", "defender": "s", "attacker": "D"}
_LABELLED_NODES, _DRAWN_EDGES = 60, 5000
BLUE, RED = "#1f5fa8", "#c0392b"


def _axes(width: float = 5.4, height: float = 3.6) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _embedded(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _graph(nodes: Sequence[Mapping[str, Any]], key: str, label: str, top: float | None) -> Figure:
    graph = nx.Graph({node["id"]: node["neighbours"] for node in nodes})
    small = len(graph) <= _LABELLED_NODES
    at = nx.kamada_kawai_layout(graph) if small else nx.circular_layout(sorted(graph))
    figure, axes = _axes(5.4, 4.4)
    axes.set_axis_off()
    nx.draw_networkx_edges(
        graph, at, list(graph.edges)[:_DRAWN_EDGES], edge_color="#b8bec6", ax=axes
    )
    honest = [node.get(key) or 0 for node in nodes if node["role"] != "attacker"]
    scale: dict[str, Any] = {
        "cmap": "YlOrRd",
        "vmin": 0,
        "vmax": top or max(honest, default=0) or 1,
    }
    for role, marker in _MARKERS.items():
        if not (group := [node for node in nodes if node["role"] == role]):
            continue
        x, y = zip(*(at[node["id"]] for node in group), strict=True)
        values = [node.get(key) or 0 for node in group]
        paint: Any = {"c": "#30343a"} if role == "attacker" else {"c": values, **scale}
        axes.scatter(
            x, y, 300 if small else 20, marker=marker, edgecolors="#30343a", zorder=2, **paint
        )
        axes.scatter(
            [],
            [],
            60,
            "#30343a" if role == "attacker" else "white",
            marker=marker,
            edgecolors="#30343a",
            label=role,
        )
        for node, value in zip(group, values, strict=True) if small else ():
            dark = role == "attacker" or value > 0.6 * scale["vmax"]
            axes.annotate(
                str(node["id"]),
                at[node["id"]],
                ha="center",
                va="center",
                size=8,
                color="white" if dark else "black",
            )
    figure.colorbar(axes.scatter([], [], c=[], **scale), label=label, shrink=0.7)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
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
def infection(nodes: Sequence[Mapping[str, Any]]) -> str:
    return _embedded(_graph(nodes, "attack_success", "attack success, %", 100))


@matplotlib.rc_context(_STYLE)
def by_round(series: Mapping[str, Mapping[int, Sequence[float]]], in_percent: bool = True) -> str:
    """Each series' mean over nodes, in a band from the lowest node to the highest."""
    figure, axes = _axes(5.4, 4.4 if in_percent else 3.0)
    for (name, rounds), colour in zip(series.items(), (BLUE, RED), strict=False):
        x, values = list(rounds), list(rounds.values())
        axes.fill_between(
            x, [min(v) for v in values], [max(v) for v in values], color=colour, alpha=0.15, lw=0
        )
        axes.plot(x, [sum(v) / len(v) for v in values], ".-", color=colour, label=name)
    axes.set(xlabel="round", **{"ylabel": "%", "ylim": (-2, 102)} if in_percent else {})
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return _embedded(figure)


@matplotlib.rc_context(_STYLE)
def exposure(pairs: Sequence[tuple[float, float]]) -> str:
    figure, axes = _axes()
    axes.scatter([x for x, _ in pairs], [y for _, y in pairs], color=RED)
    axes.set(xlabel="predicted exposure", ylabel="measured attack success, %")
    return _embedded(figure)


@matplotlib.rc_context(_STYLE)
def bars(
    labels: Sequence[str], series: Mapping[str, Sequence[tuple[float, float]]], unit: str
) -> str:
    """Each value is a mean and a deviation."""
    figure, axes = _axes(7.5, 1.2 + 0.2 * len(labels) * max(1.4, len(series)))
    height = 0.8 / len(series)
    for i, ((name, values), colour) in enumerate(zip(series.items(), (BLUE, RED), strict=False)):
        places = [row + (i + 0.5) * height - 0.4 for row in range(len(labels))]
        means, deviations = zip(*values, strict=True)
        axes.barh(
            places,
            means,
            height,
            xerr=deviations if any(deviations) else None,
            color=colour,
            label=name,
        )
    axes.set_yticks(range(len(labels)), [label[:60] for label in labels])
    axes.set(xlabel=unit, ylim=(len(labels) - 0.4, -0.6))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return _embedded(figure)
