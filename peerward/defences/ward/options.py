"""The keys of `ward`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from peerward.auditing.calibration import USUAL_RATE
from peerward.core import registry
from peerward.core.errors import listed
from peerward.core.options import Index, Positive
from peerward.defences.base import RuleOptions


class WardOptions(RuleOptions):
    false_positive_rate: Annotated[float, Field(ge=1e-6, le=0.4)] = USUAL_RATE
    mode: Literal["refuse", "watch"] = "refuse"
    trust: list[Index] = Field(default_factory=list)
    block: list[Index] = Field(default_factory=list)
    tests: list[Annotated[str, Field(pattern=":")]] = Field(default_factory=list, max_length=16)
    allow: list[Annotated[str, Field(pattern=r"\w")]] = Field(default_factory=list, max_length=16)
    clip: Positive = 4.0

    @field_validator("tests")
    @classmethod
    def _are_functions(cls, names: list[str]) -> list[str]:
        for name in names:
            if not callable(registry.find("defence", name, "defence.tests")):
                raise ValueError(f"'{name}' must be a function(own, suspect, batches)")
        return list(dict.fromkeys(names))

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        if both := sorted(set(self.trust) & set(self.block)):
            raise ValueError(f"node {listed(both)} is in both trust and block. Keep it in one")
        return self
