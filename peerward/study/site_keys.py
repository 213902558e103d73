"""A site's keys under a study: its own file, over what the study file gives it."""

import json
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError, brief, listed, unknown
from peerward.core.files import read_text, write_text
from peerward.core.settings import Tree, merged, read_yaml
from peerward.study import certificates
from peerward.study.signed_file import MAX_BYTES
from peerward.study.study_file import StudyFile, is_study_file, read_study

SITE_FILE = "site.yaml"
# Sites of a study close unless they say otherwise. They stop as soon as they hold one model.
CLOSING_ROUNDS = 50
_SCHEMA = "schema.json"


def read_site_file(path: Path) -> Tree:
    """The keys in a site's own file, with a default for `out`. A study file stands for the
    site.yaml beside it, or else in the working folder."""
    study = {}
    if is_study_file(path):
        study = {"study": str(path.absolute())}
        places = (path.with_name(SITE_FILE), Path(SITE_FILE))
        if (own := next(filter(Path.is_file, places), None)) is None:
            raise InputError(
                f"There is no {SITE_FILE} beside {path}. Put the study file in the folder in which "
                "you ran `peerward card`."
            )
        path = own
    out = path.absolute().parent / f"{path.stem}-run"
    return {"out": out} | merged({}, read_yaml(path), path.parent) | study


def with_study(own: Tree) -> Tree:
    """If the keys name a `study`, adds the site's id and the study's settings, and puts the site's
    certificate in `tls.folder`."""
    if "study" not in own:
        return own
    path, tls = Path(str(own["study"])), own.get("tls")
    if not path.is_file():
        raise InputError(f"There is no study file at {path}. Put the organiser's file there.")
    if not (isinstance(tls, dict) and "folder" in tls):
        raise InputError("A site of a study needs 'tls.folder', where `peerward card` put its key.")
    study, keys = read_study(path), Path(tls["folder"])
    node = _install(study, path, keys)
    if own.get("consortium", study.name) != study.name:
        raise InputError(
            f"{path} is of the study {brief(study.name)}, and this site's card is not."
        )
    tree = {"closing_rounds": CLOSING_ROUNDS, **study.settings}
    if study.table:
        _keep(keys / _SCHEMA, json.dumps(study.table, indent=2) + "\n")
        # The schema says which columns the study leaves out, and a site need not have those.
        task = {key: value for key, value in tree.get("task", {}).items() if key != "ignore"}
        tree["task"] = task | {"schema_file": str(keys / _SCHEMA)}
    for key, value in own.items():
        is_section = isinstance(value, dict) and isinstance(tree.get(key), dict)
        tree[key] = tree[key] | value if is_section else value
    if isinstance(defence := tree.get("defence"), dict):
        names = study.roster.names()
        lists = {key: defence[key] for key in ("trust", "block") if key in defence}
        tree["defence"] = defence | {key: _ids(each, names) for key, each in lists.items()}
    run = f"{study.name}/{own['run']}" if "run" in own else study.name
    return tree | {"id": node, "consortium": study.name, "run": run}


def _install(study: StudyFile, path: Path, keys: Path) -> int:
    """Returns the site's id. The first study file fixes whose later ones the site takes."""
    pinned = keys / certificates.AUTHORITY
    if pinned.exists() and certificates.read_certificate(pinned) != study.authority:
        raise InputError(
            f"{path} is signed by another organiser than this site's first study file. If that is "
            f"as it should be, compare its fingerprint {study.fingerprint}, and delete {pinned}."
        )
    key = certificates.read_key(keys / certificates.KEY).public_key()
    node = next((n for n, each in study.certificates.items() if each.public_key() == key), None)
    if node is None:
        raise InputError(
            f"This site is not in the study {brief(study.name)} of {path}, whose sites are "
            f"{listed(study.roster.names().values())}. Send the organiser its newest card."
        )
    _keep(pinned, certificates.pem_of(study.authority))
    _keep(keys / certificates.CERTIFICATE, certificates.pem_of(study.certificates[node]))
    return node


def _keep(path: Path, text: str) -> None:
    if not path.exists() or read_text(path, MAX_BYTES) != text:
        try:
            write_text(path, text)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _ids(sites: Any, names: dict[int, str]) -> Any:
    ids = {name.casefold(): node for node, name in names.items()}
    found = []
    for site in sites if isinstance(sites, list) else [sites]:
        if isinstance(site, str) and site.strip().casefold() not in ids:
            raise unknown("site", site, names.values())
        found.append(ids[site.strip().casefold()] if isinstance(site, str) else site)
    return found
