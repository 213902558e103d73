"""Why a peer's message was not used."""


class Refused(Exception):
    """A message that cannot be used. `reason` is one word, for counting."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail
