"""`ward` without one detector, for `--rules`, as in `no-slopes=ward.ablations:WithoutSlopes`."""

from peerward.auditing.detector import Detector
from peerward.defences.ward.rule import Ward


class _Without(Ward):
    left_out: str

    def detectors(self) -> list[Detector]:
        return [each for each in super().detectors() if each.name != self.left_out]


class WithoutHarm(_Without):
    left_out = "harm"


class WithoutSlopes(_Without):
    left_out = "slopes"


class WithoutWeights(_Without):
    left_out = "weights"


class WithoutWords(_Without):
    left_out = "words"
