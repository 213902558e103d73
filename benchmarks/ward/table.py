"""The one Markdown table, and the lines under it on what each rule costs honest sites."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from ward.cells import POOLED, Cell, Column, Result
from ward.row import Row

# The results of one row under one rule, by seed.
Results = Mapping[int, Result]
_REFERENCES = ("mean", "oracle", POOLED)
_LEGEND = """\
Cells are utility / attack success in percent, as means over honest sites and seeds {seeds}.
Utility is accuracy, Dice, R² or the C-index. *Refused* is the percentage of honest / hostile
states, and *audits* is a round's processor time in epochs of training. *Closed* is the utility
after the closing rounds, and *apart* is the largest distance between two sites then, over a
model's length."""


def markdown(rows: Sequence[Row], columns: Sequence[Column], cells: Sequence[Cell]) -> str:
    found: dict[tuple[str, str], dict[int, Result]] = defaultdict(dict)
    for cell in cells:
        if result := cell.stored():
            found[cell.row.name, cell.column.label][cell.seed] = result
    seeds = sorted({cell.seed for cell in cells})
    shown = [column for column in columns if any(map(column.applies_to, rows))]

    lines = [_LEGEND.format(seeds=", ".join(map(str, seeds))), ""]
    lines.append(_line(["Row", *(f"`{column.label}`" for column in shown)]))
    lines.append(_line(["---"] * (len(shown) + 1)))
    for row in rows:
        texts = [
            _text(found[row.name, column.label], len(seeds)) if column.applies_to(row) else ""
            for column in shown
        ]
        lines.append(_line([row.name, *texts]))

    clean = [row.name for row in rows if not row.is_attacked]
    under_mean = {name: found[name, "mean"] for name in clean}
    for label in (column.label for column in shown if column.label not in _REFERENCES):
        results = {name: found[name, label] for name in clean if found[name, label]}
        if results:
            lines += ["", f"`{label}` on {len(results)} of the clean rows:"]
            lines += _harm(results, under_mean)
    return "\n".join(lines) + "\n"


def _line(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _mean_of_sites(by_seed: Iterable[list[float]]) -> float | None:
    means = [fmean(sites) for sites in by_seed if sites]
    return fmean(means) if means else None


def _share_refused(counts: Sequence[list[int]]) -> float | None:
    received = sum(each[1] for each in counts)
    return 100 * sum(each[0] for each in counts) / received if received else None


def _honest_refused(results: Iterable[Result]) -> float:
    return _share_refused([result.honest_states for result in results]) or 0.0


def _figures(*values: float | None) -> str:
    return " / ".join(f"{value:.1f}" for value in values if value is not None)


def _text(by_seed: Results, seeds: int) -> str:
    results = list(by_seed.values())
    if not results:
        return "not run"
    utility = _mean_of_sites(result.utility for result in results)
    success = _mean_of_sites(result.attack_success for result in results)
    parts = [_figures(utility, success)]
    honest = _honest_refused(results)
    hostile = _share_refused([result.hostile_states for result in results])
    audits = [result.audit_epochs for result in results if result.audit_epochs is not None]
    if audits or honest or hostile:
        parts.append(f"refused {_figures(honest, hostile)}")
    if audits:
        parts.append(f"audits {fmean(audits):.2f}")
    distances = [result.distance for result in results if result.distance is not None]
    if distances:
        closed = _mean_of_sites(result.closed_utility for result in results)
        parts += [f"closed {_figures(closed)}", f"apart {fmean(distances):.2g}"]
    if len(results) < seeds:
        parts.append(f"{len(results)} of {seeds} seeds")
    return ", ".join(parts)


def _harm(results: Mapping[str, Results], under_mean: Mapping[str, Results]) -> Iterator[str]:
    """Both arguments are by the name of a clean row."""
    refused = {name: _honest_refused(by_seed.values()) for name, by_seed in results.items()}
    overall = _honest_refused(each for by_seed in results.values() for each in by_seed.values())
    worst = max(refused, key=refused.__getitem__)
    yield f"- Honest states refused: {overall:.1f}% over all."
    yield f"- Worst row: {refused[worst]:.1f}% in {worst}."
    for measure, when in (("utility", "after training"), ("closed_utility", "after closing")):
        losses = {
            name: _loss(by_seed, under_mean[name], measure)
            for name, by_seed in results.items()
            if by_seed.keys() & under_mean[name].keys()
        }
        if losses:
            worst = max(losses, key=losses.__getitem__)
            yield f"- Worst loss of utility beside `mean`, {when}: {losses[worst]:.1f} in {worst}."


def _loss(results: Results, under_mean: Results, measure: str) -> float:
    """In points, over the seeds that both have."""
    return fmean(
        fmean(getattr(under_mean[seed], measure)) - fmean(getattr(results[seed], measure))
        for seed in results.keys() & under_mean.keys()
    )
