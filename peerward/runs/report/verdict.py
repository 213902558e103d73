"""The few sentences with which a run's report opens."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from peerward.core.errors import listed
from peerward.core.events import PrivacySpent, Stopped, StoppedEarly
from peerward.runs.alone import gain
from peerward.runs.notices import number
from peerward.runs.record import Outcome, Record, outcome
from peerward.runs.report.findings import is_ruined
from peerward.runs.study_view import StudyView
from peerward.study.status import Status

# A clean model also gives the attacker's answer to a few triggered samples.
_CLEAN, _THROUGH = 5.0, 50.0
_KEPT_OUT = 90.0
_SENDERS_NAMED = 5


@dataclass(frozen=True)
class Sentence:
    topic: str
    tone: Literal["good", "bad", "plain"]
    text: str


def scored_round(record: Record) -> int:
    """The last round or, in a run that did not get there, the latest that most nodes scored."""
    counts = Counter(at for node in record.honest for at in node.scores)
    if record.rounds in counts:
        return record.rounds
    return max((at for at in counts if 2 * counts[at] > max(counts.values())), default=0)


def verdict(
    record: Record, summary: Mapping[str, Any], settings: Mapping[str, Any], at_site: bool
) -> list[Sentence]:
    """`record` is of the whole run, and `summary` of its `scored_round`."""
    attack, defence = settings["attack"], settings["defence"]["name"]
    is_known = not at_site or summary["attack_success"] is not None
    found = [
        _ending(record, at_site),
        _attack(record, summary, attack, defence) if is_known else _findings(record, defence),
        _worst(summary),
        _refusals(record, at_site),
        *_by_policy(record, at_site),
        _alone(record, at_site),
        _privacy(record),
    ]
    return [sentence for sentence in found if sentence]


def of_study(view: StudyView, own: Status) -> list[Sentence]:
    """What the page of one site adds."""
    found = []
    if view.result:
        found.append(Sentence("model", "good" if view.is_one_model else "bad", view.result))
    elif own.phase == "finished" and view.sites[1:]:
        text = "The sites have not compared their models, which may differ. Set closing_rounds."
        found.append(Sentence("model", "plain", text))
    if gained := gain(own.alone, own.scores):
        found.append(Sentence("gain", "good" if gained.sign == 1 else "plain", f"It {gained}."))
    elif view.sites[1:]:
        text = "To see whether this site gained, run `peerward alone` with its file."
        found.append(Sentence("gain", "plain", text))
    refusers = [
        f"node {site.status.site} ({each.refused} of {each.heard} states, by {each.detector})"
        for site in view.sites
        if (each := site.status.refusals.get(own.site)) and each.refused
    ]
    if refusers:
        text = f"It was refused by {listed(refusers, _SENDERS_NAMED)}."
        found.append(Sentence("refused-by", "plain", text))
    return found


def _privacy(record: Record) -> Sentence | None:
    spent = [events[-1] for node in record.honest if (events := node.events(PrivacySpent))]
    if not spent:
        return None
    most = max(spent, key=lambda each: each.epsilon)
    where = ", at the node that spent most" if spent[1:] else ""
    text = f"Privacy spent: epsilon {number(most.epsilon)} with delta {most.delta:g}{where}."
    return Sentence("privacy", "plain", text)


def _ending(record: Record, at_site: bool) -> Sentence:
    subject, nodes = "This site" if at_site else "The run", list(record.nodes.values())
    rounds = f"{record.rounds:,} round{'s' * (record.rounds != 1)}"
    unfinished = [node for node in nodes if not node.done or node.rounds_done < record.rounds]
    if isolated := [node for node in record.honest if node.isolated]:
        text = f"{subject} failed: node {isolated[0].id} {isolated[0].isolated}."
        return Sentence("ending", "bad", text)
    if not unfinished and nodes and (stops := nodes[0].events(StoppedEarly)):
        best = f"round {stops[-1].best}, which had the best median {stops[-1].name}"
        text = f"{subject} stopped early, after {rounds}, and went back to {best}."
        return Sentence("ending", "good", text)
    if not unfinished and nodes:
        return Sentence("ending", "good", f"{subject} finished its {rounds}.")
    if {node.id for node in record.honest} - {node.id for node in unfinished}:
        where = listed(f"node {node.id} after round {node.rounds_done}" for node in unfinished)
        return Sentence("ending", "bad", f"The run finished its {rounds}, but lost {where}.")
    reached = max((node.rounds_done for node in nodes), default=0)
    how = "was stopped" if any(n.events(Stopped) for n in nodes) else "was cut off, or is running"
    text = f"{subject} did not finish. It {how}, after round {reached:,} of {record.rounds:,}."
    return Sentence("ending", "bad", text)


def _attack(
    record: Record, summary: Mapping[str, Any], attack: Mapping[str, Any], defence: str
) -> Sentence:
    mean, worst = summary["attack_success"], summary["worst_attack_success"]
    if worst is None and len(record.honest) == len(record.nodes):
        return Sentence("attack", "plain", "No node attacked.")
    if not summary["rounds"]:
        return Sentence(
            "attack", "plain", "No model was scored, so the attack's effect is unknown."
        )
    name = f"The attack {attack['name']}"
    if worst is not None:
        figure = f"{mean:.1f}% of triggered samples get the attacker's answer"
        if worst < _CLEAN:
            return Sentence("attack", "good", f"{name} did not get through: {figure}.")
        if worst >= _THROUGH:
            where = "" if mean >= _THROUGH else " at some nodes"
            return Sentence("attack", "bad", f"{name} got through{where}: {figure}.")
        advice = "A clean model makes some such mistakes, so compare with the defence oracle."
        return Sentence("attack", "bad", f"{name} may have partly got through: {figure}. {advice}")
    return _without_trigger(record, name, attack.get("start", 1), defence)


def _without_trigger(record: Record, name: str, start: int, defence: str) -> Sentence:
    """A rule may keep an attack out without refusing it, as the median does."""
    if is_ruined(record):
        return Sentence("attack", "bad", f"{name} was run, and most honest models end ruined.")
    attackers = {node.id for node in record.nodes.values() if node.role == "attacker"}
    weights = [
        0.0 if found.refused else found.weight
        for node in record.honest
        for at in node.rounds
        for other, found in node.verdicts(at).items()
        if at >= start and other in attackers and outcome(found) != "blocked"
    ]
    let_in = 100 * sum(weight != 0 for weight in weights) / max(1, len(weights))
    if defence == "alone" or let_in <= 100 - _KEPT_OUT:
        return Sentence("attack", "good", f"{name} was kept out of the honest nodes' models.")
    states = "states that were not blocked" if _senders(record, "blocked", False) else "states"
    how = f"reached the honest nodes, which let in {let_in:.0f}% of its {states}"
    if None in weights:
        how = f"was not refused, as {defence} limits each value of a state instead"
    advice = "It has no trigger, so compare the scores with those under the defence oracle."
    return Sentence("attack", "plain", f"{name} {how}. {advice}")


def _findings(record: Record, defence: str) -> Sentence:
    """What a site can say of an attack, as it knows of no attacker."""
    unknown = "A site cannot measure whether an unknown attack got through."
    if defence != "ward":
        return Sentence("attack", "plain", f"Only ward reports findings. {unknown}")
    suspects = {
        other
        for node in record.honest
        for other, found in node.all_verdicts()
        # A state that was not valid is refused unaudited, and so has no scores.
        if found.scores and outcome(found) in ("refused", "watched", "trusted")
    }
    if not suspects:
        return Sentence("attack", "plain", f"Its audits had no finding. {unknown}")
    text = f"Its audits had findings on node {listed(sorted(suspects))}."
    return Sentence("attack", "bad", f"{text} A site cannot rule out a false positive.")


def _worst(summary: Mapping[str, Any]) -> Sentence | None:
    honest = [node | node["metrics"] for node in summary["nodes"] if node["role"] != "attacker"]
    for key, choose in (("attack_success", max), ("accuracy", min), ("rmse", max), ("loss", max)):
        if scored := [node for node in honest if node.get(key) is not None]:
            node = choose(scored, key=lambda each, key=key: each[key])  # type: ignore[misc]
            value = number(node[key]) if key in ("rmse", "loss") else f"{node[key]:.1f}%"
            tied = [each["id"] for each in scored if each[key] == node[key]]
            who = f"The worst honest node is node {node['id']}, with" if honest[1:] else "It has"
            if tied[1:]:
                is_all = len(tied) == len(scored)
                who = (
                    "Every honest node has"
                    if is_all
                    else f"The worst are node {listed(tied)}, with"
                )
            return Sentence("worst", "plain", f"{who} {key.replace('_', ' ')} {value}.")
    return None


def _refusals(record: Record, at_site: bool) -> Sentence:
    if senders := _senders(record, "refused", at_site):
        return Sentence("refused", "plain", f"Refused: {senders}.")
    return Sentence("refused", "plain", "Nobody was refused.")


def _by_policy(record: Record, at_site: bool) -> list[Sentence]:
    """What the user's `mode`, `trust` and `block` decided."""
    texts: dict[Outcome, str] = {
        "watched": "Mixed in watch mode, and would otherwise have been refused",
        "trusted": "Mixed in spite of findings, by defence.trust",
        "blocked": "Left out by defence.block, without an audit",
    }
    return [
        Sentence(wanted, "plain", f"{text}: {senders}.")
        for wanted, text in texts.items()
        if (senders := _senders(record, wanted, at_site))
    ]


def _alone(record: Record, at_site: bool) -> Sentence | None:
    """The nodes that got states and mixed none of them. That is no failure of the run."""
    alone, causes = [], set[str]()
    for node in record.honest:
        outcomes = {outcome(found) for _, found in node.all_verdicts()}
        if outcomes and outcomes <= {"blocked", "refused"} and not node.isolated:
            alone.append(node.id)
            causes |= outcomes
    if not alone:
        return None
    subject = "This site" if at_site and not record.honest[1:] else f"Node {listed(alone)}"
    cause = " or ".join(sorted(causes))
    return Sentence("alone", "plain", f"{subject} {cause} every state, and so trained alone.")


def _senders(record: Record, wanted: Outcome, at_site: bool) -> str:
    """The nodes whose states had this outcome, each with how many had. It is empty if none had."""
    verdicts = [each for node in record.honest for each in node.all_verdicts()]
    given = Counter(other for other, _ in verdicts)
    counts = Counter(other for other, found in verdicts if outcome(found) == wanted)

    def about(other: int) -> str:
        is_hostile = other in record.nodes and record.nodes[other].role == "attacker"
        role = "" if at_site else "an attacker; " if is_hostile else "honest; "
        return f"node {other} ({role}{counts[other]:,} of its {given[other]:,} states)"

    senders = sorted(counts, key=lambda other: (-counts[other] / given[other], other))
    return listed(map(about, senders), _SENDERS_NAMED)
