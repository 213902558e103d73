"""Settings classes. Each lives beside the code that uses it, and all report errors alike."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from peerward.core.errors import InputError, brief, unknown

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]


def canonical(name: str) -> str:
    """A built-in name as it is registered; `module:name` is left as typed."""
    name = name.strip()
    return name if ":" in name else "-".join(name.lower().replace("_", " ").split())


class Options(BaseModel):
    """Frozen settings that refuse unknown keys and take choices in any letter case."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        tidy = dict(raw)
        for key, value in raw.items():
            kinds = (
                _alternatives(cls.model_fields[key].annotation) if key in cls.model_fields else []
            )
            if isinstance(value, bool) and kinds and bool not in kinds and Any not in kinds:
                raise ValueError(f"'{key}' cannot be {str(value).lower()}")
            if isinstance(value, str) and (key == "name" or _choices(kinds)):
                tidy[key] = canonical(value)
        return tidy


T = TypeVar("T", bound=BaseModel)


def parse(kind: type[T], raw: object, section: str = "") -> T:
    """`raw` as settings of `kind`, or an InputError about the first key that is wrong."""
    try:
        return kind.model_validate(raw)
    except ValidationError as failure:
        errors = failure.errors()
    # A misspelt key also leaves the right one missing; the spelling is the cause.
    error = next((each for each in errors if each["type"] == "extra_forbidden"), errors[0])
    path = [section] if section else []
    owner: type[BaseModel] = kind
    kinds: list[Any] = []
    for part in map(str, error["loc"]):
        if part not in owner.model_fields:
            if error["type"] == "extra_forbidden":
                place = f"key in '{'.'.join(path)}':" if path else "key"
                raise unknown(place, part, owner.model_fields)
            break
        path.append(part)
        kinds = _alternatives(owner.model_fields[part].annotation)
        owner = next(
            (k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), Options
        )
    key = ".".join(path) or "settings"
    if error["type"] == "missing":
        raise InputError(f"The key '{key}' is missing. Add it.")
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        raise unknown(key, error["input"], _choices(kinds))
    if error["type"] == "value_error":
        raise InputError(f"In '{key}': {error['msg'].removeprefix('Value error, ')}.")
    alike = [each for each in errors if each["loc"][:-1] == error["loc"][:-1]] if kinds[1:] else []
    wants = dict.fromkeys(each["msg"].removeprefix("Input should be ") for each in alike or [error])
    want = "a mapping of keys" if error["type"] == "model_type" else ", or ".join(wants)
    raise InputError(f"'{key}' is {brief(error['input'])}. Expected: {want}.")


def call_with(
    function: Callable[..., Any], options: BaseModel, section: str, positional: int = 0
) -> Callable[..., Any]:
    """A user's function with the section's extra keys bound as keyword arguments."""
    extra = options.model_extra or {}
    try:
        inspect.signature(function).bind(*[None] * positional, **extra)
    except TypeError as error:
        raise InputError(f"The keys in '{section}' do not fit its function: {error}.") from None
    return partial(function, **extra)


def _alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) in (Literal, list, dict) or not get_args(annotation):
        return [annotation]
    return [kind for member in get_args(annotation) for kind in _alternatives(member)]


def _choices(kinds: list[Any]) -> list[str]:
    return [str(value) for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
