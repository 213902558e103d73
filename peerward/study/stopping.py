"""When the sites stop, and which round was the best. It does no I/O.

Every site keeps a tally of the medians of the scores that `score_relay.py` has settled. Sites that
have heard every round hold the same tally, so their patience runs out in the same round. A site
that was away has another. So no site stops on its own tally: all stop in the round after the
patience of most of the live sites has run out, and take the best round from those.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from statistics import median

from peerward.study.options import EarlyStopping
from peerward.study.status import Tally


def most_liars(sites: int) -> int:
    """The most that are under a third."""
    return (sites - 1) // 3


def counted(
    tally: Tally, number: int, scores: Mapping[int, float], sites: int, options: EarlyStopping
) -> Tally:
    """The tally after round `number`. A round counts only if so many sites have scored it that the
    median lies between two honest scores."""
    if len(scores) <= 2 * most_liars(sites):
        return tally
    # Halves cannot overflow when the median adds two of them.
    score = 2 * median(value / 2 for value in scores.values())
    sign = 1 if options.mode == "max" else -1
    if tally.score is None or sign * score > sign * tally.score:
        return Tally(checked=tally.checked, best=number, score=score)
    return tally.model_copy(update={"stale": tally.stale + 1})


def checked(tally: Tally, number: int, options: EarlyStopping) -> Tally:
    """The tally once round `number` is finished."""
    due = (tally.due or number) if tally.stale >= options.patience else None
    return tally.model_copy(update={"checked": number, "due": due})


def agreed(tallies: Collection[Tally], number: int, sites: int) -> Tally | None:
    """The tally by which to stop after round `number`, from those of the live sites."""
    due = [each for each in tallies if each.due and each.due < number and each.best]
    if 2 * len(due) <= len(tallies) or len(due) <= most_liars(sites):
        return None
    votes = Counter((each.best, each.score) for each in due)
    # Where no two agree, the middle round is one that lies between two honest sites' rounds.
    due.sort(key=lambda each: each.best or 0)
    middle = due[len(due) // 2].best or 0
    return max(due, key=lambda e: (votes[e.best, e.score], -abs((e.best or 0) - middle)))


def is_decided(tallies: Collection[Tally], number: int, sites: int) -> bool:
    """Whether the sites that have yet to be heard from can no longer change `agreed`."""
    against = sum(each.checked >= number - 1 and not each.due for each in tallies)
    is_heard = all(each.checked >= number - 1 or each.due for each in tallies)
    if decision := agreed(tallies, number, sites):
        alike = sum((each.best, each.score) == (decision.best, decision.score) for each in tallies)
        return is_heard or 2 * alike > len(tallies)
    return is_heard or 2 * against >= len(tallies)
