"""The `privacy` section."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from peerward.core.options import Count, Options, Positive


class PrivacyOptions(Options):
    """The last three keys each declare data that is not private, for the defence's audits."""

    epsilon: Positive
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    max_norm: Positive = 1.0
    audit_data: Path | None = None
    audit_rows: Count | None = None
    audit_is_public: bool = False
