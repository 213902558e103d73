"""Order statistics of each coordinate (Yin et al. 2018)."""

from typing import Any

from peerward.defences.base import RuleOptions
from peerward.defences.classic.matrix import Inputs, MatrixRule, Mixed, trimmed


class CachedOptions(RuleOptions):
    cache: bool = True


class Median(MatrixRule):
    """For even n, the mean of the middle two: the lower alone drifts until the model fails."""

    by_coordinate = True

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        return Mixed(trimmed(inputs.rows, len(inputs.rows), inputs.room))


class TrimmedMean(MatrixRule):
    uses_f = by_coordinate = True

    @classmethod
    def fewest(cls, f: int) -> int:
        return 2 * f + 1

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        return Mixed(trimmed(inputs.rows, inputs.f, inputs.room))


class DelayedMomentum(Median):
    """The median of every neighbour's latest state, whether or not it came this round."""

    Options = CachedOptions
