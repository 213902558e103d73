"""Writes docs/reference.md from the code: the public names, the commands and every setting."""

import inspect
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import typer.main
from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

import peerward
from peerward.cli import app
from peerward.core import registry
from peerward.lab.experiment import Experiment
from peerward.net.site import Site
from peerward.peer.options import NodeOptions
from peerward.study.options import StudyOptions

PAGE = Path(__file__).with_suffix(".md")
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_WORDS = {"string": "text", "boolean": "true or false", "object": "mapping", "null": ""}
# These are the classes whose members a user calls or overrides.
_WITH_MEMBERS = ("Peer", "Rule", "Attack", "Backdoor")


def page() -> str:
    opening = "`make reference` writes this page from the code. The other pages explain its parts."
    parts = ["# Reference", opening, *_library(), *_commands(), *_settings()]
    return "\n\n".join(filter(None, parts)) + "\n"


def _library() -> Iterator[str]:
    yield "## The library"
    documented = "".join(
        PAGE.with_name(name).read_text() for name in ("library.md", "extending.md")
    )
    for name in peerward.__all__:
        thing = getattr(peerward, name)
        yield f"### `peerward.{name}`"
        is_called = name not in _WITH_MEMBERS and not name.endswith("Error")
        yield f"```python\n{name}{_signature(thing)}\n```" if is_called else ""
        yield inspect.getdoc(thing) or ""
        if name in _WITH_MEMBERS:
            yield "\n".join(_members(thing, documented))


def _members(kind: type, documented: str) -> Iterator[str]:
    """A member is public if the manual names it."""
    for name, member in vars(kind).items():
        is_code = inspect.isfunction(member) or isinstance(member, property)
        if is_code and not name.startswith("_") and re.search(rf"[`.]{name}\b", documented):
            call = "" if isinstance(member, property) else _signature(member)
            text = " ".join((inspect.getdoc(member) or "").split())
            yield f"- `{name}{call}`{f': {text}' * bool(text)}"


def _signature(function: Any) -> str:
    """Annotations are left out, as their spelling differs from one Python to the next."""
    parameters = [
        each.replace(annotation=each.empty, default=_shown_default(each.default))
        for name, each in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _shown_default(value: Any) -> Any:
    is_plain = isinstance(value, str | int | float | tuple | None)
    return value if is_plain or value is inspect.Parameter.empty else ...


def _commands() -> Iterator[str]:
    yield "## Commands"
    yield "`peerward COMMAND --help` explains each argument."
    rows = list(_command_rows(typer.main.get_command(app), ""))
    yield _table(["Command", "Options", "Does"], rows)


def _command_rows(group: Any, prefix: str) -> Iterator[list[str]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _command_rows(command, f"{prefix}{name} ")
        elif not command.hidden:
            options = [each.opts[0] for each in command.params if each.opts[0].startswith("-")]
            arguments = [
                each.name.upper() for each in command.params if each.opts[0] not in options
            ]
            usage = " ".join([prefix + name, *arguments])
            yield [f"`{usage}`", _codes(options), " ".join((command.help or "").split())]


def _settings() -> Iterator[str]:
    yield "## Settings"
    yield "A study's own keys are in [its page](study.md#what-a-study-can-set)."
    yield from _section("[A site](deployment.md#the-keys-of-a-site)", Site, ())
    yield from _section("[A site in a run](consortium.md)", StudyOptions, ())
    yield from _section("[Any node](deployment.md#timing-and-limits)", NodeOptions, ())
    chosen_by_name = ("task", "defence", "attack")
    skipped = (*NodeOptions.model_fields, *chosen_by_name)
    yield from _section("[An experiment](experiments.md#settings)", Experiment, skipped)
    yield from _by_name("task", "experiments.md#tasks-and-data")
    yield from _by_name("defence", "methods.md#rules")
    yield from _by_name("attack", "methods.md#attacks")


def _section(title: str, kind: type[BaseModel], skipped: Collection[str]) -> Iterator[str]:
    yield f"### {title}"
    fields = {key: each for key, each in kind.model_fields.items() if key not in skipped}
    yield _table(["Key", "Values", "Default"], list(_rows(fields, "")))


def _by_name(section: str, link: str) -> Iterator[str]:
    """A key that several built-ins have alike is listed once."""
    yield f"### [`{section}`]({link})"
    holders: dict[tuple[str, ...], list[str]] = {}
    for name in registry.BUILT_IN[section]:
        fields = registry.find(section, name).Options.model_fields
        for row in _rows({key: fields[key] for key in fields if key != "name"}, f"{section}."):
            holders.setdefault(tuple(row), []).append(name)
    everybody = list(registry.BUILT_IN[section])
    rows = [[f"`{section}.name`", _codes(everybody), "", "all"]]
    for cells, names in sorted(
        holders.items(), key=lambda each: (each[1] != everybody, each[0][0])
    ):
        rows.append([*cells, "all" if names == everybody else _codes(names)])
    yield _table(["Key", "Values", "Default", "Of"], rows)


def _rows(fields: dict[str, FieldInfo], prefix: str) -> Iterator[list[str]]:
    for key, field in fields.items():
        kinds = [field.annotation, *getattr(field.annotation, "__args__", ())]
        inner = next((k for k in kinds if inspect.isclass(k) and issubclass(k, BaseModel)), None)
        if inner:
            yield from _rows(inner.model_fields, f"{prefix}{key}.")
            continue
        values = _values(TypeAdapter(field.rebuild_annotation()).json_schema())
        meaning = f". {field.description}" if field.description else ""
        yield [f"`{prefix}{key}`", values + meaning, _default(field)]


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return "; or ".join(filter(None, map(_values, schema["anyOf"])))
    if "enum" in schema or "const" in schema:
        return _codes(schema.get("enum") or [schema["const"]])
    if schema.get("type") == "array":
        return f"list of {_values(schema['items'])}" if schema.get("items") else "list"
    kind = "path" if schema.get("format") == "path" else schema.get("type", "anything")
    bounds = [f" {sign} {schema[key]:,}" for key, sign in _BOUNDS.items() if key in schema]
    return _WORDS.get(kind, kind) + ",".join(bounds)


def _default(field: FieldInfo) -> str:
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    return "" if value in (None, "", [], {}, ()) else f"`{json.dumps(value, default=str)}`"


def _codes(words: Collection[Any]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(page())
