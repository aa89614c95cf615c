"""Specs such as `feddlad(pardon=3)`: parsed, checked against a class, never evaluated."""

import csv
import inspect
import re
from collections import UserDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from pkgutil import resolve_name
from typing import Annotated, Any, Self, cast

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fedthorn.errors import InputError, printable, unknown

Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class _Default(Enum):
    AUTO = "auto"

    def __str__(self) -> str:
        return self.value


# The value of an option given as `auto`, which means its default. `none` is Python's None.
AUTO = _Default.AUTO

_SPEC = re.compile(r"\s*([\w.:-]+)\s*(?:\((.*)\))?\s*", re.DOTALL)
_PLUGIN = re.compile(r"[^\W\d][\w.]*:\w+")
_WORDS = {"true": True, "false": False, "none": None, "auto": AUTO}
_EXACT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)


@dataclass(frozen=True)
class Spec:
    name: str
    options: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _SPEC.fullmatch(text)
        if not match:
            raise InputError(
                f"Cannot read '{printable(text)}'. Write name or name(option=value, ...)."
            )
        options: dict[str, object] = {}
        for part in filter(None, split_outside_parentheses(match[2] or "")):
            key, equals, value = part.partition("=")
            key = key.strip().lower().replace("-", "_")
            if not equals or not value.strip():
                raise InputError(f"Write '{printable(part)}' in '{match[1]}' as option=value.")
            if key in options:
                raise InputError(f"The option '{printable(key)}' of '{match[1]}' is given twice.")
            options[key] = _read_value(value.strip())
        name = match[1] if is_plugin(match[1]) else match[1].lower().replace("_", "-")
        return cls(name, options)

    def __str__(self) -> str:
        options = ", ".join(
            f"{key.replace('_', '-')}={_write_value(value)}" for key, value in self.options.items()
        )
        return f"{self.name}({options})" if options else self.name


def chain(text: str) -> tuple[Spec, ...]:
    """The specs that `+` joins, as in `clip(times=2)+median`."""
    parts = split_outside_parentheses(text, "+")
    if len(parts) > 1 and not all(parts):
        raise InputError(f"Cannot read '{printable(text)}'. Each + needs a name on both sides.")
    return tuple(map(Spec.parse, parts))


def canonical(text: str) -> str:
    """The one spelling of a spec, or of a chain of them."""
    return "+".join(map(str, chain(text)))


def split_outside_parentheses(text: str, separator: str = ",") -> list[str]:
    """Split at the separators that are outside parentheses and quotes."""
    parts, depth, quote = [""], 0, ""
    for char in text:
        if char in "'\"" and quote in ("", char):
            quote = "" if quote else char
        elif not quote:
            depth += (char == "(") - (char == ")")
        if char == separator and not depth and not quote:
            parts.append("")
        else:
            parts[-1] += char
    return [part.strip() for part in parts]


def _read_value(text: str) -> object:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)


def _write_value(value: object) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    plain = re.fullmatch(r"[\w.*/-]+", value) and _read_value(value) == value
    return value if plain else f"'{value}'" if '"' in value else f'"{value}"'


def is_plugin(name: str) -> bool:
    """Whether a name has the form `package.module:Name`."""
    return not name.startswith("hf:") and _PLUGIN.fullmatch(name) is not None


def load_plugin(kind: str, name: str) -> Any:
    try:
        found = resolve_name(name)
    except Exception as error:  # importing runs the user's module, which may raise anything
        raise InputError(
            f"Cannot load the {kind} '{name}': {type(error).__name__}: {error}. "
            "The module must be installed, or lie in the folder that plugin-dir names."
        ) from error
    if not callable(found):
        raise InputError(f"The {kind} '{name}' is neither a class nor a function.")
    return found


class Catalog(UserDict[str, Any]):
    """Classes by name. One that is given as `module:Class` is imported when it is looked up."""

    @classmethod
    def under(cls, package: str, entries: Mapping[str, str]) -> Self:
        return cls({name: f"{package}.{entry}" for name, entry in entries.items()})

    def __getitem__(self, name: str) -> Any:
        entry = self.data[name]
        return resolve_name(entry) if isinstance(entry, str) else entry


def build(kind: str, spec: str | Spec, table: Mapping[str, Callable[..., Any]]) -> Any:
    """Make the object that a spec names, from `table` or from the user's own module."""
    spec = Spec.parse(spec) if isinstance(spec, str) else spec
    if is_plugin(spec.name):
        maker = load_plugin(kind, spec.name)
    elif spec.name in table:
        maker = table[spec.name]
    else:
        raise unknown(kind, spec.name, table)
    if not inspect.isclass(maker):
        raise InputError(f"The {kind} '{spec.name}' must be a class.")
    try:
        parameters = _parameters(cast(Hashable, maker))
    except (ValueError, NameError) as error:
        raise InputError(f"Cannot read the options of the {kind} '{spec.name}': {error}") from error
    options = {}
    for key, value in spec.options.items():
        if key not in parameters:
            names = [name.replace("_", "-") for name in parameters]
            raise unknown(f"{spec.name} option", key.replace("_", "-"), names)
        if value is not AUTO:
            options[key] = _checked(spec.name, maker, key, value)
    try:
        return maker(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot make the {kind} '{spec}': {error}") from error


@cache  # every client builds its attack and its strategy in every turn
def _parameters(maker: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(maker, eval_str=True).parameters


@cache
def _checker(maker: type, key: str) -> TypeAdapter[Any]:
    parameter = _parameters(maker)[key]
    is_typed = parameter.annotation is not parameter.empty
    return TypeAdapter(parameter.annotation if is_typed else Any, config=_EXACT)


def _checked(owner: str, maker: type, key: str, value: object) -> object:
    try:
        return _checker(maker, key).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input should", "it should")
        name = key.replace("_", "-")
        raise InputError(f"Bad option {name}={printable(value)} of '{owner}': {problem}.") from None


def describe(maker: Callable[..., Any]) -> tuple[str, str]:
    """A class's options with their defaults, and the first line of its docstring."""
    options = ", ".join(
        f"{name.replace('_', '-')}={'auto' if p.default is None else _write_value(p.default)}"
        for name, p in inspect.signature(maker).parameters.items()
    )
    return options, (inspect.getdoc(maker) or "").partition("\n")[0]


def listed_names(text: str) -> tuple[str, ...]:
    """A list of columns is one row of CSV, so that a name with a comma can be quoted."""
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())
