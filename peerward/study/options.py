"""The settings with which a site or a script takes part in a run."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from peerward.core.options import Count, Options

# Text that is shown on other people's terminals has no control characters.
PRINTABLE = r"^[^\p{C}]*$"
ScoreName = Annotated[str, Field(min_length=1, max_length=100, pattern=PRINTABLE)]


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


RunName = Annotated[str, Field(max_length=400, pattern=PRINTABLE), BeforeValidator(_as_text)]
Patterns = Annotated[list[str], BeforeValidator(_as_list)]
Trackers = Annotated[list[Literal["tensorboard", "mlflow", "wandb"]], BeforeValidator(_as_list)]


class EarlyStopping(Options):
    score: ScoreName = Field(description="The name of a score that the sites report.")
    mode: Literal["min", "max"] = Field(description="Whether lower or higher is better.")
    patience: Count = Field(description="Scored rounds without a better median before the stop.")


class StudyOptions(Options):
    run: RunName = Field("", description="The run's name. Sites with other names are refused.")
    attendance: Count | None = Field(
        None,
        description="The site pauses while fewer sites, itself included, are training or have "
        "finished. By default 2, or 1 for a site without neighbours or under `alone`.",
    )
    early_stopping: EarlyStopping | None = Field(
        None, description="Stops all sites after one round, by the median of a score."
    )
    share_scores: bool | None = Field(
        None, description="Whether scores go to the other sites. By default, unless `privacy`."
    )
    local: Patterns = Field(
        default_factory=list, description="Glob patterns for the tensors that never travel."
    )
    trackers: Trackers = Field(
        default_factory=list, description="Where scores and verdicts are logged too."
    )

    def agreement(self) -> dict[str, str]:
        """What two sites must share, where both have it."""
        stop = self.early_stopping
        return {"early_stopping": f"{stop.mode} {stop.score}, {stop.patience}"} if stop else {}
