"""Adds up a neighbour's guilt across rounds, as a CUSUM does, whichever test it comes from."""

from typing import Any

# Guilt above the first adds to a neighbour's doubt, and guilt below it takes away. The second
# bounds how long a neighbour that has mended stays refused.
_TOLERATED, MOST_DOUBT = 0.8, 4.0


def add_to_doubt(record: dict[str, Any], guilt: float, key: str = "doubt") -> float:
    """Returns the greater of this round's guilt and the doubt. Above 1 it is a finding."""
    record[key] = min(max(0.0, record.get(key, 0.0) + guilt - _TOLERATED), MOST_DOUBT)
    return float(max(guilt, record[key]))
