"""The keys of `ward`."""

import math
from statistics import NormalDist
from typing import Annotated

from pydantic import Field, field_validator

from peerward.core import registry
from peerward.core.options import Positive, Share
from peerward.defences.base import RuleOptions
from peerward.defences.ward.contrast import TRIGGER_SIZE

# The built-in tests' limits were set for this share of honest states refused.
USUAL_RATE = 0.02
# `vaccine_share` is a share of these steps, so that its default of an eighth gives twelve.
_MOST_REPAIR_STEPS = 96


class WardOptions(RuleOptions):
    false_positive_rate: Annotated[float, Field(ge=1e-6, le=0.4)] = USUAL_RATE
    tests: list[Annotated[str, Field(pattern=":")]] = Field(default_factory=list, max_length=16)
    allow: list[Annotated[str, Field(pattern=r"\w")]] = Field(default_factory=list, max_length=16)
    clip: Positive = 4.0
    strictness: Annotated[float, Field(gt=1)] = 2.0
    trigger_size: Annotated[float, Field(gt=0, le=0.25)] = TRIGGER_SIZE
    search_share: Share = 0.25
    vaccine_share: Share = 0.125

    @field_validator("tests")
    @classmethod
    def _are_functions(cls, names: list[str]) -> list[str]:
        for name in names:
            if not callable(registry.find("defence", name, "defence.tests")):
                raise ValueError(f"'{name}' must be a function(own, suspect, batches)")
        return list(dict.fromkeys(names))

    @property
    def caution(self) -> float:
        """The rate's normal quantile over the usual rate's. It scales the limits that have no
        sample of honest scores to be calibrated on."""
        quantile = NormalDist().inv_cdf
        return quantile(self.false_positive_rate) / quantile(USUAL_RATE)

    @property
    def repair_steps(self) -> int:
        return math.ceil(self.vaccine_share * _MOST_REPAIR_STEPS)

    @property
    def margin(self) -> float:
        """A search convicts at this many times what it usually finds in an honest model."""
        return float(self.strictness**self.caution)
