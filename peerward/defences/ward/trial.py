"""One round's triggers against one round's neighbours, held to the node's limits."""

from collections.abc import Collection, Iterator, Mapping

from peerward.defences.ward.contrast import Aim, Searcher
from peerward.defences.ward.hearing import Case, Hearing, Response
from peerward.defences.ward.limits import Limits
from peerward.defences.ward.pool import Exhibit
from peerward.tasks.base import Recipe

# A liar can search for longer than this node does, so its word has to clear a higher limit.
_HEARSAY = 1.3
# So has a trigger toward a class for which the node is unlearning one without proof: its model is
# then no fair witness of that class's real features.
_TREATED = 1.3
# The limit is for the best of many classes and masks, so a search for one faint mask has this share
# of it. A search for one sticker has all of it, since it is often aimed at a real symbol.
_AIMED = 0.45
# A searched trigger turns up to this share of the samples in a clean model too.
_SPREAD = 0.1


class Trial:
    """`cases` are the neighbours that passed the test for plain harm. A trigger toward a class that
    another test has `confirmed` as a target needs no appeal."""

    def __init__(
        self,
        hearing: Hearing,
        limits: Limits,
        cases: Mapping[int, Case],
        recipe: Recipe,
        treated: Collection[int],
        confirmed: Collection[int | None],
    ) -> None:
        self._hearing, self._limits, self._cases, self._recipe = hearing, limits, cases, recipe
        self._treated, self._confirmed = treated, confirmed
        self.exhibits: list[Exhibit] = []
        self._heard: list[Exhibit] = []
        self._aimed: set[tuple[int, Exhibit]] = set()
        self._fitted: dict[int, set[Exhibit]] = {node: set() for node in cases}

    def replay(self, pooled: list[Exhibit], heard: list[Exhibit]) -> None:
        self.exhibits += [*pooled, *heard]
        self._heard = heard
        for fitted in self._fitted.values():  # What a neighbour sends may be fitted to anyone.
            fitted.update(heard)
        self._hearing.try_on(list(self._cases.values()), self.exhibits)
        self._appeal()

    def search(
        self, node: int, searcher: Searcher, origin: int, lead: int | None, aim: Aim | None
    ) -> None:
        """A search with an `aim` tries no clean class, so it tells nothing about the limits."""
        case = self._cases[node]
        scores = self._hearing.search(case, searcher, origin, lead, aim)
        if aim:
            self.exhibits += scores
            self._aimed.update((node, exhibit) for exhibit in scores if not aim.sticker)
        else:
            dangers = {exhibit: self._hearing.danger(case, exhibit) for exhibit in scores}
            self.exhibits += self._limits.calibrate(scores, dangers)
        self._fitted[node].update(scores)
        self._appeal()
        # Attackers share a trigger, so what convicts one is tried on all.
        for exhibit in self._convicting():
            if rest := [case for case in self._cases.values() if exhibit not in case.responses]:
                self._hearing.try_on(rest, [exhibit])

    def guilt(self, node: int) -> dict[Exhibit, float]:
        found = {}
        for case, exhibit, fitted in self._tried(node):
            limit = self._limits.of(exhibit.trigger.kind, fitted)
            limit *= _HEARSAY if exhibit in self._heard else 1
            limit *= _AIMED if (node, exhibit) in self._aimed else 1
            limit *= _TREATED if exhibit.trigger.target in self._treated else 1
            found[exhibit] = self._hearing.score(case, exhibit, fitted) / limit
        return found

    def alarm(self, node: int) -> dict[Exhibit, float]:
        return {
            exhibit: self._hearing.danger(case, exhibit) / self._limits.of_danger(fitted)
            for case, exhibit, fitted in self._tried(node)
        }

    def has_spread(self, exhibit: Exhibit, taken: Collection[int]) -> bool:
        """Whether it turns samples in the node's model, or in that of a neighbour it takes."""
        theirs = [self._cases[n].responses.get(exhibit, Response()).turned for n in taken]
        return max([self._hearing.turned[exhibit], *theirs]) > _SPREAD

    def _tried(self, node: int) -> Iterator[tuple[Case, Exhibit, bool]]:
        case = self._cases.get(node)
        for exhibit in self.exhibits:
            if case and exhibit in case.responses:
                yield case, exhibit, exhibit in self._fitted[node]

    def _convicting(self) -> list[Exhibit]:
        found = {e for node in self._cases for e, guilt in self.guilt(node).items() if guilt > 1}
        return [exhibit for exhibit in self.exhibits if exhibit in found]

    def _appeal(self) -> None:
        doubtful = (e for e in self._convicting() if e.trigger.target not in self._confirmed)
        self._hearing.appeal([e for e in doubtful if not e.appealed], self._recipe)
