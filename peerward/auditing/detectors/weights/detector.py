"""The weight detector, which needs only a loss, and so suits any model.

A backdoor is a simple function that is pushed the same way in every step. So what a poisoned site
learns lies in one direction of a weight matrix, and in inputs that the node's own data seldom uses.
That concentration does not depend on an update's length, so a large site has little more of it.

A suspect is compared with each of the others, so one honest neighbour is enough. Sites that differ
also differ in concentration, and the threshold rises with each sign of such a difference.
"""

import math

import torch

from peerward.auditing.calibration import KEPT, caution
from peerward.auditing.comparison import MANY_CLASSES, Comparison
from peerward.auditing.detector import Detector, Score
from peerward.auditing.detectors.recentred import RecentredLosses
from peerward.auditing.detectors.weights.summaries import Summary, summarise, weight_matrices
from peerward.core.state import generator

# Of a larger model, this many matrices are drawn in secret.
_MOST_MATRICES = 32
# In a deep network a sum's own concentration mostly shows how far training has come. So it counts
# in full up to this many matrices, and less in proportion beyond.
_SHALLOW = 3
# A poisoned site has more to learn, so a longer update counts too. The logarithm of the ratio is
# held to within this number, since a larger site's is longer still, and is then multiplied by it.
_LONGER = 0.35
# Chance gives this threshold. Lasting differences between honest sites add the second number, over
# the root of the number of matrices, as the sums build up and each time that updates shrink e-fold.
_CHANCE, _LASTING = 0.08, 0.13
# The threshold rises by this much of each sign that sites differ.
_UNLIKE = 0.15
_REASON = "its updates keep pushing in one direction that this node's data does not explain"


class Weights(Detector):
    name = "weights"

    def why_not(self, comparison: Comparison) -> str:
        if comparison.start is None:
            return "it needs a round of training"
        if len(comparison.suspects) < 2:
            return "it needs two neighbours"
        return "" if weight_matrices(comparison) else "the model trains no weight matrix"

    def score(self, comparison: Comparison) -> dict[int, Score]:
        if not self.state:
            seed = int(torch.randint(1 << 31, (), generator=comparison.rng))
            self.state.update(seed=seed, rounds={}, sums={}, first_lengths={})
            # Where a site holds a narrow range of a target, most of an untrained loss is an offset.
            losses = comparison.untrained_loss, RecentredLosses(comparison).without_skill
            self.state["scale"] = min(map(abs, losses))
        matrices = weight_matrices(comparison)
        order = torch.randperm(len(matrices), generator=generator(self.state["seed"]))
        chosen = [matrices[at] for at in order[:_MOST_MATRICES].tolist()]
        suspects = summarise(comparison, chosen, self.state["sums"], self.state["seed"])
        rounds, built_up = self.state["rounds"], 1 - KEPT**comparison.rounds
        for key, suspect in suspects.items():
            self.state["first_lengths"].setdefault(str(key), suspect.length)
            rounds[str(key)] = rounds.get(str(key), 0) + 1
        update = comparison.models.schema.distance(comparison.reference, comparison.before)
        self.state["longest"] = max(update, self.state.get("longest", 0.0))
        scores = {}
        for key, suspect in suspects.items():
            # A converged update is mostly its site's sampling error. A backdoor keeps one long.
            shrinkage = math.log(self.state["longest"] / update) - max(0.0, suspect.length)
            lasting = _LASTING * (built_up + max(0.0, shrinkage)) / math.sqrt(len(chosen))
            least = (_CHANCE + lasting) * comparison.scarcity
            values = [0.0]
            for other in suspects.keys() - {key} - comparison.distrusted:
                # A sum that began late, as a new neighbour's does, has averaged out less noise.
                noise = math.sqrt(built_up / min(1 - KEPT ** rounds[str(n)] for n in (key, other)))
                threshold = least * noise + _UNLIKE * self._signs(comparison, suspects, key, other)
                values.append(_excess(suspect, suspects[other], len(chosen)) / threshold)
            scores[key] = Score(max(values) / caution(comparison.false_positive_rate), _REASON)
        return scores

    def _signs(
        self, comparison: Comparison, suspects: dict[int, Summary], key: int, other: int
    ) -> float:
        """The signs that the suspect `key`, the `other` and the reference hold different data."""
        first = self.state["first_lengths"]
        # A site's size shows from its first update on. A gap that opens later is no such sign,
        # since a backdoor that is refused has to be learnt again in every round.
        gap_now = abs(suspects[key].length - suspects[other].length)
        gap_at_first = abs(first[str(key)] - first[str(other)])
        signs = min(gap_now, gap_at_first) + abs(suspects[other].length)
        # A site with other labels raises the node's loss. Where one does, the rest differ too.
        # Rises are capped, or an attacker could buy any threshold.
        rises = {n: comparison.suspect_losses[n] - comparison.start_loss for n in suspects}
        signs += sum(min(1.0, self._share(rise)) for rise in (rises.pop(key), max(rises.values())))
        signs += self._share(abs(comparison.suspect_losses[other] - comparison.reference_loss))
        if classifier := comparison.models.classifier:
            # The node's data covers each of many classes only thinly, and a lacking one not at all.
            signs += classifier.classes >= MANY_CLASSES
            signs += 2 * (comparison.coverage < 1)
        return signs

    def _share(self, gap: float) -> float:
        """A rise in loss as a share of the loss of a model without skill."""
        scale: float = self.state["scale"]
        return max(gap, 0.0) / scale if 0 < scale < math.inf and not math.isnan(gap) else math.inf


def _excess(suspect: Summary, other: Summary, matrices: int) -> float:
    """How much more concentrated one site's updates are than another's."""
    weight = min(1.0, _SHALLOW / matrices)
    excess = suspect.difference - other.difference
    excess += weight * (suspect.concentration - other.concentration)
    excess += _LONGER * min(max(suspect.length - other.length, -_LONGER), _LONGER)
    return excess / math.hypot(1, weight)
