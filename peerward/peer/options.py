"""The settings that mean the same in an experiment, at a site and in a script."""

from pathlib import Path

from pydantic import Field

from peerward.core.options import Options
from peerward.net.messages import ClosingRounds, NetworkOptions
from peerward.privacy.options import PrivacyOptions


class NodeOptions(Options):
    network: NetworkOptions = NetworkOptions()
    checkpoints: bool = True
    closing_rounds: ClosingRounds = 0
    privacy: PrivacyOptions | None = None
    seed: int = 0
    imports: list[Path] = Field(default_factory=list)
