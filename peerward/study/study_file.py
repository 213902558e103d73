"""The study file: the members, keys and settings of a study, signed by its organiser."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from pydantic import BaseModel, ConfigDict

from peerward.core import registry
from peerward.core.errors import InputError, brief, unknown
from peerward.core.options import parse
from peerward.core.refusal import Refused
from peerward.core.settings import Tree
from peerward.study import roster
from peerward.study.certificates import has_signed, signature
from peerward.study.signed_file import MAX_BYTES, fingerprint, read_envelope

FILE = "study.json"
_PURPOSE = b"peerward study 1\n"
# A study may set only these. None of them names code or a file, or bears on a site's privacy or
# defence, which are each site's own affair.
KEYS = (
    "task",
    "training",
    "evaluate",
    "seed",
    "network",
    "closing_rounds",
    "early_stopping",
    "attendance",
    "local",
)
_NETWORK_KEYS = ("wire", "deadline", "patience", "startup", "quorum", "grace")
_SITES_OWN = ("defence", "privacy", "share_scores", "show_samples", "imports", "trackers")
_TASK_KEYS_OF_A_SITE = ("data", "download", "schema_file")


class _Content(BaseModel):
    """`authority` and `certificates` are PEM. `roster` is a roster's file, and `table` a schema."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    authority: str
    certificates: dict[int, str]
    roster: dict[str, Any]
    settings: dict[str, Any]
    table: dict[str, Any] | None = None


@dataclass(frozen=True)
class StudyFile:
    authority: x509.Certificate
    certificates: dict[int, x509.Certificate]
    roster: roster.Roster
    settings: Tree
    table: dict[str, Any] | None
    fingerprint: str

    @property
    def name(self) -> str:
        return self.roster.consortium


def study_text(key: Any, **parts: Any) -> str:
    content = _Content(**parts).model_dump(mode="json")
    signed = signature(key, _PURPOSE, roster.canonical_json(content))
    text = json.dumps({"study": content, "signature": signed.hex()}, indent=1) + "\n"
    if len(text) > MAX_BYTES:
        raise InputError(f"The study is past the limit of {MAX_BYTES:,} bytes. Ignore columns.")
    return text


def is_study_file(path: Path) -> bool:
    """By how it begins, so that a damaged one is still told from a site's YAML."""
    try:
        with path.open("rb") as file:
            beginning = b"".join(file.read(200).split())
    except OSError:
        return False
    return b'{"study":{' in beginning[:20] or b'{"signature":' in beginning[:20]


def read_study(path: Path) -> StudyFile:
    """It is checked against the authority that it holds. The caller checks who that is."""
    envelope = read_envelope(path, "study", "study")
    try:
        content = parse(_Content, envelope["study"])
        authority = x509.load_pem_x509_certificate(content.authority.encode())
        data, signed = roster.canonical_json(envelope["study"]), envelope["signature"]
        if not has_signed(authority, _PURPOSE, data, bytes.fromhex(signed)):
            raise ValueError
        members, _ = roster.read_signed(json.dumps(content.roster).encode(), authority)
        certificates = {
            node: x509.load_pem_x509_certificate(text.encode())
            for node, text in content.certificates.items()
        }
    except (ValueError, Refused, x509.InvalidVersion):
        raise InputError(
            f"{path} is forged, or was changed after it was signed. Ask the organiser for it again."
        ) from None
    require_harmless(content.settings, path)
    mark = fingerprint(envelope["study"])
    return StudyFile(authority, certificates, members, content.settings, content.table, mark)


def require_harmless(settings: Mapping[str, Any], source: Path) -> None:
    """Raises unless the settings are ones that a site can take from somebody else."""
    sections = {key: settings.get(key, {}) for key in ("task", "network")}
    for key, section in sections.items():
        if not isinstance(section, dict):
            raise InputError(
                f"'{key}' in {source} is {brief(section)}. Expected: a mapping of keys."
            )
    task, network = sections.values()
    own = [key for key in settings if key in _SITES_OWN]
    own += [f"task.{key}" for key in task if _plain(key) in _TASK_KEYS_OF_A_SITE]
    own += [f"network.{key}" for key in network if key not in _NETWORK_KEYS]
    if own:
        raise InputError(
            f"{source} sets {brief(own[0])}, which a study cannot. Each site sets that in its own "
            "site.yaml."
        )
    for key in settings.keys() - set(KEYS):
        raise unknown(f"key in {source}:", key, ["name", "edges", "degree", "weights", *KEYS])
    if any(key != _plain(key) for key in task):
        raise InputError(f"The keys of 'task' in {source} must be in lower case.")
    if task.get("name", "table") not in tuple(registry.BUILT_IN["task"]):
        raise InputError(
            f"task.name in {source} is {brief(task['name'])}, and a study names no code. Use a "
            "built-in task, or let each site name yours in its own site.yaml."
        )
    model = str(task.get("model", ""))
    if model.startswith(("/", "~", ".")) or ".." in model:
        raise InputError(f"task.model in {source} is a path. Name a model on the Hugging Face Hub.")


def _plain(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def roster_in(path: Path) -> bytes:
    """The roster in a study file that is watched for changes, or what cannot pass for one."""
    found = path.stat()
    return _roster_in(path, found.st_mtime_ns, found.st_size, found.st_ino)


@lru_cache(maxsize=8)
def _roster_in(path: Path, *_: int) -> bytes:
    try:
        return json.dumps(read_envelope(path, "study", "study")["study"]["roster"]).encode()
    except (InputError, KeyError):
        return b"damaged"
