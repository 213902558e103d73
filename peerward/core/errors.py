"""The errors that users see, and the wording they share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# Commands start their one error message with this.
PREFIX = "peerward: "


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; commands exit with status 2."""


class RunError(RuntimeError):
    """A run that started could not finish; commands exit with status 1."""


class Unfinished(RunError):
    """A run that stopped early and can be resumed; commands exit with `STATUS`."""

    # This is EX_TEMPFAIL, which schedulers take as a reason to try again.
    STATUS = 75


def unknown(what: str, given: object, valid: Iterable[str]) -> InputError:
    """The error for a name outside `valid`, with the nearest valid one."""
    names = sorted(valid)
    nearest = get_close_matches(str(given), names, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"Unknown {what} {brief(given)}.{hint} Valid: {listed(names, 30)}.")


@contextmanager
def users_code(problem: str, fix: str) -> Iterator[None]:
    """Turns whatever a user's model, loss or data raises in a trial into one message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{problem}: {type(error).__name__}: {cause}. {fix}") from error


def brief(value: object, limit: int = 80) -> str:
    """A value from a user or a peer, quoted, escaped and cut to fit a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listed(items: Iterable[object], limit: int = 12) -> str:
    """Items joined by commas, with a count in place of those past `limit`."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more
