"""Labels as users write them (numbers or names, in any letter case) turned into class indices."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from peerward.core.errors import InputError, brief, listed

MAX_CLASSES = 100_000
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)
# Spreadsheets, R, pandas and databases write these where there is no value.
NO_VALUE = frozenset({"", "n/a", "#n/a", "na", "<na>", "n.a", "nan", "null", "\\n", "?"})
YES_AND_NO = (("yes", "no"), ("true", "false"), ("on", "off"))


def tidy(value: object) -> str:
    """A value in the form that its other spellings have too. It is empty where there is none."""
    absent = value is None or (isinstance(value, float) and not math.isfinite(value))
    return _tidy("" if absent else str(value))


@lru_cache(maxsize=4096)
def _tidy(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).split()).casefold().removesuffix(".")
    return str(int(float(text))) if _NUMBER.fullmatch(text) else text


def is_code(text: str) -> bool:
    """Whether it is a whole number with a zero in front."""
    return text[:1] == "0" and text[1:].isdecimal()


def names_for(texts: Iterable[str], declared: bool = False) -> dict[str, str]:
    """Each text's tidy form. Codes that only their zeros tell apart stay as they are written, and
    so do any `declared` texts that would have one form."""
    forms = {text: tidy(text) for text in texts}
    shared = Counter(forms.values())
    return {
        text: text if shared[form] > 1 and (declared or is_code(text)) else form
        for text, form in forms.items()
    }


def finder(places: Mapping[str, int]) -> Callable[[str], int]:
    """Looks a text up as it is written, and then in its tidy form. It gives −1 for neither."""
    return lambda text: places.get(text, places.get(tidy(text), -1))


def spelt_as_in(found: Iterable[object], names: Sequence[str | int]) -> list[str]:
    """YAML reads yes, true and on alike, so such a class takes the spelling that the data has."""
    seen = set(map(tidy, found)) if any(isinstance(name, bool) for name in names) else set()
    yes, no = max(YES_AND_NO, key=lambda pair: len(seen & set(pair)))
    return [
        (yes if name else no) if isinstance(name, bool) else str(name).strip() for name in names
    ]


class Classes:
    """The classes that were set, or else those among the training labels, which `found` counts.

    Numbers with gaps, such as 1 to 4 or 0, 90 and 180, are names like any other. They stay the
    indices of their classes without `renumber`, and where a model that is already built has
    `outputs` for every number up to the largest. `declared` labels are the names of folders.
    """

    def __init__(
        self,
        setting: int | Sequence[str | int] | None,
        found: Mapping[str, int],
        found_in_test: Iterable[str] = (),
        renumber: bool = True,
        outputs: int | None = None,
        declared: bool = False,
    ) -> None:
        self.renumbered = False
        if isinstance(setting, Sequence):
            setting = spelt_as_in(found, setting)
            forms = names_for(map(str, setting), declared=True)
            setting = [forms[str(name)] for name in setting]
        else:
            forms = names_for(found, declared)
        if setting is None:
            setting = self._inferred(forms, found, found_in_test, renumber, outputs)
        self.names = () if isinstance(setting, int) else tuple(map(str, setting))
        if len(set(self.names)) < len(self.names):
            raise InputError("task.classes names a class twice.")
        written = {form: text for text, form in reversed(forms.items())}
        self._written = [n if _NUMBER.fullmatch(n) else written.get(n, n) for n in self.names]
        self.count = setting if isinstance(setting, int) else len(self.names)
        if not 2 <= self.count <= MAX_CLASSES:
            raise InputError(
                f"The labels give {self.count:,} classes; from 2 to {MAX_CLASSES:,} are needed. "
                "Check the label column, or list the classes in task.classes."
            )
        numbered = 0 if any(map(_NUMBER.fullmatch, self.names)) else self.count
        places = {str(at): at for at in range(numbered)}
        self.find = finder(places | {name: at for at, name in enumerate(self.names)})

    def _inferred(
        self,
        forms: Mapping[str, str],
        found: Mapping[str, int],
        found_in_test: Iterable[str],
        renumber: bool,
        outputs: int | None,
    ) -> int | Sequence[str | int]:
        numbers = [text for text, form in forms.items() if _NUMBER.fullmatch(form)]
        # Among numbers, a stray word such as N/A is a mistake to report, not another class.
        are_names = sum(found[text] for text in numbers) <= 0.9 * sum(found.values())
        if are_names or any(map(is_code, forms.values())):
            return sorted(set(forms.values()) - {""})
        trained = {int(tidy(text)) for text in numbers}
        tested = {int(form) for form in map(tidy, found_in_test) if _NUMBER.fullmatch(form)}
        used = sorted(trained | {number for number in tested if number <= max(trained)})
        has_gaps = 1 < len(used) <= used[-1]
        if has_gaps and outputs is not None and outputs > used[-1]:
            return outputs
        self.renumbered = has_gaps and renumber
        return used if self.renumbered else used[-1] + 1

    def describe(self) -> dict[str, Any]:
        """The name of each output of the model, as the user first wrote it."""
        names = self._written or [str(number) for number in range(self.count)]
        return {"classes": names, "renumbered": self.renumbered}

    def unknown(self, where: str, label: object) -> InputError:
        known = listed(self.names) or f"0 to {self.count - 1}"
        return InputError(
            f"{where}: unknown label {brief(label)}. The classes are {known}. Correct the label, "
            "or set task.classes."
        )
