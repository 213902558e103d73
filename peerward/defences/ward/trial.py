"""One round's triggers against one round's neighbours, held to the node's limits."""

from collections.abc import Collection, Iterator, Mapping

from peerward.defences.ward.contrast import Aim, Searcher
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.limits import Limits
from peerward.defences.ward.pool import Exhibit
from peerward.defences.ward.trigger_scores import Response, TriggerScores
from peerward.tasks.base import Recipe

# A liar can search for longer than this node does, so its word has to clear a higher limit.
_HEARSAY = 1.3
# So has a trigger toward a class for which the node is unlearning one without proof: its model is
# then no fair witness of that class's real features.
_TREATED = 1.3
# A searched trigger turns up to this share of the samples in a clean model too.
_SPREAD = 0.1


class Trial:
    """`cases` are the neighbours that passed the test for plain harm. A trigger toward a class that
    another test has `confirmed` as a target needs no appeal."""

    def __init__(
        self,
        scores: TriggerScores,
        limits: Limits,
        cases: Mapping[int, Case],
        recipe: Recipe,
        treated: Collection[int],
        confirmed: Collection[int | None],
    ) -> None:
        self._scores, self._limits, self._cases, self._recipe = scores, limits, cases, recipe
        self._treated, self._confirmed = treated, confirmed
        self.exhibits: list[Exhibit] = []
        self._heard: list[Exhibit] = []
        # By neighbour, the triggers that were fitted to its state, and the search that fitted each.
        self._fitted: dict[int, dict[Exhibit, Aim]] = {node: {} for node in cases}

    def replay(self, pooled: list[Exhibit], heard: list[Exhibit]) -> None:
        self.exhibits += [*pooled, *heard]
        self._heard = heard
        for fitted in self._fitted.values():  # What a neighbour sends may be fitted to anyone.
            fitted.update(dict.fromkeys(heard, Aim()))
        self._scores.try_on(list(self._cases.values()), self.exhibits)
        self._appeal()

    def search(self, node: int, searcher: Searcher, origin: int, aim: Aim) -> None:
        """A search for one mask tries no clean class, so it tells nothing about the limits."""
        case = self._cases[node]
        scores = self._scores.search(case, searcher, origin, aim)
        if aim.mask:
            self.exhibits += scores
        else:
            dangers = {exhibit: self._scores.danger(case, exhibit) for exhibit in scores}
            self.exhibits += self._limits.calibrate(scores, dangers)
        self._fitted[node].update(dict.fromkeys(scores, aim))
        self._appeal()
        # Attackers share a trigger, so what convicts one is tried on all.
        for exhibit in self._convicting():
            self._scores.try_on_the_rest(self._cases.values(), exhibit)

    def guilt(self, node: int) -> dict[Exhibit, float]:
        found = {}
        for case, exhibit, search in self._tried(node):
            limit = self._limits.of(exhibit.trigger.kind, search)
            limit *= _HEARSAY if exhibit in self._heard else 1
            limit *= _TREATED if exhibit.trigger.target in self._treated else 1
            found[exhibit] = self._scores.score(case, exhibit, search is not None) / limit
        return found

    def alarm(self, node: int) -> dict[Exhibit, float]:
        return {
            exhibit: self._scores.danger(case, exhibit) / self._limits.of_danger(search)
            for case, exhibit, search in self._tried(node)
        }

    def has_spread(self, exhibit: Exhibit, taken: Collection[int]) -> bool:
        """Whether it turns samples in the node's model, or in that of a neighbour it takes."""
        responses = (self._scores.responses[self._cases[node]] for node in taken)
        theirs = [each.get(exhibit, Response()).turned for each in responses]
        return max([self._scores.turned[exhibit], *theirs]) > _SPREAD

    def _tried(self, node: int) -> Iterator[tuple[Case, Exhibit, Aim | None]]:
        case = self._cases.get(node)
        for exhibit in self.exhibits:
            if case and exhibit in self._scores.responses[case]:
                yield case, exhibit, self._fitted[node].get(exhibit)

    def _convicting(self) -> list[Exhibit]:
        found = {e for node in self._cases for e, guilt in self.guilt(node).items() if guilt > 1}
        return [exhibit for exhibit in self.exhibits if exhibit in found]

    def _appeal(self) -> None:
        doubtful = (e for e in self._convicting() if e.trigger.target not in self._confirmed)
        new = [exhibit for exhibit in doubtful if not exhibit.appealed]
        self._scores.appeal(new, list(self._cases.values()), self._recipe)
