"""Puts sites' names in place of their ids, in text that people read."""

import re
from collections.abc import Mapping
from typing import Annotated
from unicodedata import category

from pydantic import AfterValidator, Field


def _checked_name(name: str) -> str:
    """A name is safe in a file name, a terminal and a list, and cannot be taken for an id."""
    is_plain = all(c.isalnum() or category(c)[0] == "M" or c in " .'_-" for c in name)
    if not (is_plain and name[:1].isalpha() and name[-1] not in " '_-"):
        raise ValueError("begin with a letter, and use only letters, digits, spaces and . ' _ -")
    return name


SiteName = Annotated[str, Field(max_length=60), AfterValidator(_checked_name)]
_IDS = re.compile(r"\b[Nn]ode (\d+\b(?:, \d+\b)*)")


def with_names(text: str, names: Mapping[int, str]) -> str:
    """Every message of peerward's calls sites "node 3" or "node 1, 2"."""

    def named(match: re.Match[str]) -> str:
        ids = [int(each) for each in match[1].split(", ")]
        if not any(each in names for each in ids):
            return match[0]
        return ", ".join(name_of(each, names) for each in ids)

    return _IDS.sub(named, text) if names else text


def name_of(site: int, names: Mapping[int, str]) -> str:
    return names.get(site, f"node {site}")
