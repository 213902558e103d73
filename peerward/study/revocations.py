"""The certificates that a site has ever seen revoked.

A roster expires, and a run's folder is left behind, but a revocation must outlast both. So these
are kept apart from any roster, beside the site's own certificate and in the node's folder.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from peerward.core.addresses import NodeId
from peerward.core.errors import InputError
from peerward.core.files import read_text, write_json
from peerward.core.options import Options, parse
from peerward.study.roster import Serial

FILE = "revoked.json"
_MAX_BYTES = 64 << 20


class _Stored(Options):
    format: Literal[1]
    revoked: dict[Serial, NodeId | None]


class Revocations:
    """By serial number, the node that held each certificate, where the authority knew."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._files = [folder / FILE for folder in folders]
        self._holders: dict[str, int | None] = {}
        for file in filter(Path.exists, self._files):
            try:
                self.add(parse(_Stored, json.loads(read_text(file, _MAX_BYTES))).revoked)
            except ValueError:
                raise InputError(
                    f"{file} is damaged. Put the authority's newest roster in tls.folder, and then "
                    "delete that file."
                ) from None

    def add(self, revoked: Mapping[str, int | None]) -> set[int | None]:
        """Returns the holders of those that are new."""
        new = {serial: node for serial, node in revoked.items() if serial not in self._holders}
        # It is replaced and never edited, as the node's own thread reads it.
        self._holders = self._holders | new
        return set(new.values())

    def save(self) -> list[Path]:
        """Returns the files that could not be written."""
        failed = []
        for file in self._files if self._holders else ():
            try:
                if file.parent.exists():
                    write_json(file, {"format": 1, "revoked": self._holders})
            except OSError:
                failed.append(file)
        return failed

    def __contains__(self, serial: int | None) -> bool:
        return f"{serial or 0:x}" in self._holders

    def of(self, node: int) -> set[str]:
        """The revoked serial numbers that may be this node's."""
        return {serial for serial, holder in self._holders.items() if holder in (node, None)}
