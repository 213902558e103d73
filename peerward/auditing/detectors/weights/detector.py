"""The weight detector, which needs only a loss, and so suits any model.

A backdoor is a simple function that is pushed the same way in every step. So it concentrates a
weight matrix's updates in one direction, and in inputs that the node's own data seldom uses.
Concentration does not depend on an update's length, so a large or fast site has little more of it.

A suspect is compared with each of the others, so one honest neighbour is enough. Sites that differ
also differ in concentration, and the threshold rises with each sign of such a difference.
"""

import math

import torch

from peerward.auditing.calibration import KEPT, caution
from peerward.auditing.comparison import Comparison
from peerward.auditing.detector import DictState, Score
from peerward.auditing.detectors.slopes.detector import CLASSES
from peerward.auditing.detectors.weights.summaries import Summary, summarise, weight_matrices
from peerward.core.state import Entry, generator

# Of a larger model, this many matrices are drawn in secret.
_MOST_MATRICES = 32
# A poisoned site has more to learn, so a longer update counts too: by this much of the logarithm of
# its ratio, and only up to this logarithm, since a larger site's is longer still.
_LONGER, _MOST_LONGER = 0.36, 0.4
# Chance gives a threshold of this over the root of the number of matrices. Lasting differences
# between honest sites build up in the sums, which in time adds the second number to the first.
_CHANCE, _LASTING = 0.22, 0.26
# The threshold rises by these for a difference in the updates' lengths and in the losses, and for
# many classes, each of which a few gradients cover only thinly.
_LENGTHS, _LOSSES, _MANY_CLASSES = 0.18, 0.22, 0.26
# The reference serves as a comparison too, for a node with no honest neighbour. The whitening is
# fitted to its data, so all others seem concentrated, and the threshold is this many times as high.
_BESIDE_REFERENCE = 1.5
_REASON = "its updates keep pushing in one direction that this node's data does not explain"


class Weights(DictState):
    name = "weights"

    def why_not(self, comparison: Comparison) -> str:
        if comparison.start is None:
            return "it needs a round of training"
        return "" if weight_matrices(comparison) else "the model trains no weight matrix"

    def score(self, comparison: Comparison) -> dict[int, Score]:
        entries = self._chosen(comparison)
        summaries = summarise(comparison, entries, self.state.setdefault("sums", {}))
        if summaries is None:
            return {}
        own, suspects = summaries
        first_lengths = self.state.setdefault("first_lengths", {})
        for key, suspect in suspects.items():
            first_lengths.setdefault(str(key), suspect.length - own.length)
        least = self._least_threshold(comparison, len(entries))
        scores = {}
        for key, suspect in suspects.items():
            rise = max(0.0, comparison.suspect_loss(key) - comparison.start_loss)
            threshold = least + _LOSSES * _share(rise, comparison)
            unlike = _LENGTHS * abs(suspect.length - own.length)
            values = [_excess(suspect, own) / (_BESIDE_REFERENCE * (threshold + unlike))]
            for other in suspects.keys() - {key}:
                unlike = self._unlike(comparison, own, suspects, key, other)
                excess = _excess(suspect, suspects[other])
                excess += suspect.difference - suspects[other].difference
                values.append(excess / (threshold + unlike))
            scores[key] = Score(max(values) / caution(comparison.false_positive_rate), _REASON)
        return scores

    def _chosen(self, comparison: Comparison) -> list[Entry]:
        if "seed" not in self.state:
            self.state["seed"] = int(torch.randint(1 << 31, (), generator=comparison.rng))
        matrices = weight_matrices(comparison)
        order = torch.randperm(len(matrices), generator=generator(self.state["seed"]))
        return [matrices[at] for at in sorted(order[:_MOST_MATRICES].tolist())]

    def _least_threshold(self, comparison: Comparison, matrices: int) -> float:
        """The threshold for sites that are alike. Each call counts as a round."""
        rounds = self.state.get("rounds", 0)
        self.state["rounds"] = rounds + 1
        threshold = (_CHANCE + _LASTING * (1 - KEPT**rounds)) / math.sqrt(matrices)
        classifier = comparison.models.classifier
        if classifier and classifier.classes >= CLASSES.start:
            threshold += _MANY_CLASSES
        return threshold

    def _unlike(
        self,
        comparison: Comparison,
        own: Summary,
        suspects: dict[int, Summary],
        key: int,
        other: int,
    ) -> float:
        """What the threshold gains where the suspect `key` is compared with the `other`.

        A site's size shows from its first update on. A gap that opens only later is no such sign:
        a backdoor that is refused has to be learnt again in every round.
        """
        first = self.state["first_lengths"]
        gap_now = abs(suspects[key].length - suspects[other].length)
        gap_at_first = abs(first[str(key)] - first[str(other)])
        lengths = min(gap_now, gap_at_first) + abs(suspects[other].length - own.length)
        losses = abs(comparison.suspect_loss(other) - comparison.reference_loss)
        return _LENGTHS * lengths + _LOSSES * _share(losses, comparison)


def _excess(suspect: Summary, other: Summary) -> float:
    longer = min(max(suspect.length - other.length, -_MOST_LONGER), _MOST_LONGER)
    return suspect.concentration - other.concentration + _LONGER * longer


def _share(gap: float, comparison: Comparison) -> float:
    """A difference of losses as a share of an untrained model's loss, and at most 1."""
    scale = abs(comparison.untrained_loss)
    return gap / scale if gap < scale else 1.0
