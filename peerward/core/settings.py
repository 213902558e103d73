"""YAML files and `--set` overrides as one tree of plain values, with paths made absolute."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from peerward.core.errors import InputError, brief
from peerward.core.files import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 200_000
_PATHS = {"task.data", "graph.path", "privacy.audit_data"}
_PATHS |= {"out", "experiment", "tls.folder", "roster", "study", "task.schema_file"}
# These are paths only where there is such a folder or file. Otherwise they are a name or a phrase.
_PATHS_IF = {"task.model": os.path.isdir, "attack.trigger": os.path.isfile}
_NAMED = ("task", "partition", "graph", "defence", "attack")
Tree = dict[str, Any]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    # YAML 1.1 reads 1:30 as the number 90, 0117 as 79, and 2026-01-01 as a date. No setting means
    # any of those.
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_misread = node.tag.endswith(":int") and re.search(r":|^0\d", node.value)
        if node.tag.endswith(":timestamp") or is_misread:
            return str(node.value)
        return super().construct_object(node, deep)


# YAML 1.1 reads 1e-3 as text, as it has no decimal point. YAML 1.2 and users mean a number. The
# dumper learns the same, so that it quotes text of that form.
class _Dumper(yaml.SafeDumper):
    pass


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
        list("-+.0123456789"),
    )


def _parse(text: str, where: object) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{where} is not valid YAML: {brief(str(error))}.") from None
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        nested = [
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        ]
        if (count := count + sum(map(len, nested))) > MAX_VALUES:
            break
        if not (level := [each for values in nested for each in values]):
            return value
    raise InputError(f"{where} is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values.")


def read_yaml(path: Path) -> Tree:
    tree = _parse(read_text(path, MAX_BYTES), path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} must be a YAML mapping, such as 'task: {{name: digits}}'.")
    return tree


def dump_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def key_of(written: object) -> str:
    return str(written).strip().lower().replace("-", "_")


def tidy_keys(tree: Mapping[Any, Any], where: str = "") -> Tree:
    keys = [key_of(key) for key in tree]
    if twice := next((key for key, count in Counter(keys).items() if count > 1), None):
        raise InputError(f"The key '{where}{twice}' is given twice. Remove one.")
    return dict(zip(keys, tree.values(), strict=True))


def assignments(texts: Iterable[str]) -> Tree:
    """From `a.b=value` arguments. A value is YAML."""
    found = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{brief(text)} is not key=value, such as training.rounds=3.")
        found[key.strip()] = _parse(value, f"The value of {key}")
    return found


def merged(tree: Tree, changes: Mapping[str, Any], folder: Path) -> Tree:
    """A copy of `tree` with dotted keys set, and their relative paths taken from `folder`.

    A section given whole, such as `attack: {name: ipm}`, replaces the one that was there.
    """
    for key, value in tidy_keys(changes).items():
        path = key.split(".")
        if len(path) > MAX_DEPTH:
            raise InputError(f"The key {brief(key)} is nested past {MAX_DEPTH} levels.")
        tree = _with(tree, path, _settle(value, key, folder))
    names = [tree[s].get("name") for s in _NAMED if isinstance(tree.get(s), dict)]
    names += [tree["defence"].get("tests")] if isinstance(tree.get("defence"), dict) else []
    if isinstance(tree.get("attack"), dict):
        names += [tree["attack"].get(key) for key in ("edit", "success")]
    imports = tree.get("imports", [])
    if any(":" in str(name) for name in names) and isinstance(imports, list):
        tree = {**tree, "imports": list(dict.fromkeys([*imports, os.path.abspath(folder)]))}
    return tree


def _with(tree: Tree, path: list[str], value: Any) -> Tree:
    """A null value removes its key, which brings back the default."""
    if len(path) > 1:
        below = tree.get(path[0])
        value = _with(below if isinstance(below, dict) else {}, path[1:], value)
    return {k: v for k, v in {**tree, path[0]: value}.items() if v is not None}


def _settle(value: Any, key: str, folder: Path) -> Any:
    if isinstance(value, Mapping) and key.startswith("task.recode."):
        return {str(new): old for new, old in value.items()}  # These keys are a table's values.
    if isinstance(value, Mapping):
        items = tidy_keys(value, f"{key}.").items()
        return {k: _settle(v, f"{key}.{k}", folder) for k, v in items if v is not None}
    if key == "imports" and isinstance(value, list):
        return [_settle(each, "out", folder) for each in value]
    if not isinstance(value, str | Path):
        return value
    if key in _NAMED:
        return {"name": value}
    path = os.path.abspath(folder / os.path.expanduser(value))
    return path if key in _PATHS or (key in _PATHS_IF and _PATHS_IF[key](path)) else value
