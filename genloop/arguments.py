"""Checks of public arguments."""

import contextlib
import functools
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from genloop.errors import InputError, UnknownOptionError

P = ParamSpec("P")
R = TypeVar("R")

_LINE = 120
_SAMPLER_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "seed", "processors")


def integer(name: str, value: Any, *, least: int | None = None) -> int:
    """`value` as an int. Floats and bools are refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be an integer, not {reprlib.repr(value)}.")
    if least is not None and int(value) < least:
        raise InputError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def number(
    name: str, value: Any, rule: str = "a finite number", holds: Callable[[float], bool] = math.isfinite
) -> float:
    """`value` as a float for which `holds` is true; `rule` says the same in words."""
    with contextlib.suppress(OverflowError):  # an int that no float holds
        if not isinstance(value, bool) and isinstance(value, numbers.Real) and holds(float(value)):
            return float(value)
    raise InputError(f"{name} must be {rule}, not {reprlib.repr(value)}.")


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}, not {reprlib.repr(value)}.")
    return value


def path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{name} must be a non-empty str or a Path, not {value!r}.")
    try:
        if b"\0" in os.fsencode(value):
            raise ValueError("it holds a NUL")
        return Path(value).expanduser()
    except (ValueError, RuntimeError) as error:  # expanduser raises RuntimeError for an unknown ~user
        raise InputError(f"{name} cannot be read as a path: {reprlib.repr(value)} ({error}).") from error


def items(name: str, value: Any, what: str) -> list[Any]:
    """The members of a list-like argument."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{name} must be a list of {what}, not {reprlib.repr(value)}.")
    return list(value)


class Checked(Generic[R]):
    """An attribute that is checked whenever it is set. `check(name, value)` returns the value to keep."""

    def __init__(self, check: Callable[[str, Any], R], *, optional: bool = False) -> None:
        self._check = check
        self._optional = optional

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    if TYPE_CHECKING:  # without a __get__, Python reads the instance's own dict, at no cost

        def __get__(self, instance: object, owner: type | None = None) -> R: ...

    def __set__(self, instance: object, value: Any) -> None:
        if value is not None or not self._optional:
            value = self._check(self._name, value)
        vars(instance)[self._name] = value


def integer_from(least: int) -> Callable[[str, Any], int]:
    """A check for `Checked`: an integer of at least `least`."""
    return functools.partial(integer, least=least)


def number_that_is(rule: str, holds: Callable[[float], bool]) -> Callable[[str, Any], float]:
    """A check for `Checked`. See `number`."""
    return functools.partial(number, rule=rule, holds=holds)


def as_call(instance: object, /, *values: object, **settings: object) -> str:
    """A repr in the form of the call that makes `instance`. Unset settings are left out, and long ones are cut."""
    shown = [abridged(value) for value in values]
    for name, value in settings.items():
        if value is not None and value != ():
            shown.append(f"{name}={abridged(value)}")
    return f"{type(instance).__name__}({', '.join(shown)})"


def abridged(value: object) -> str:
    """A repr of about a line at most."""
    short = reprlib.Repr()
    short.maxlevel = 2
    short.maxstring = 60
    short.maxother = 80
    text = short.repr(value)
    return text if len(text) <= _LINE else text[: _LINE - 3] + "..."


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    """Raises for the first option name in `given` that is not `known`, with a guess at what was meant."""
    for name in given:
        if name in known:
            continue
        import difflib

        if name in _SAMPLER_OPTIONS and "sampler" in known:
            remedy = f"Pass sampler=genloop.Sampler({name}=...)."
        elif name in ("image", "images") and "images" not in known:
            remedy = "Images go in with their message: model.sequence(model.prepare(text, images=[...]))."
        elif close := difflib.get_close_matches(name, known, n=1):
            remedy = f"Did you mean {close[0]!r}?"
        else:
            remedy = f"The options are {', '.join(known)}."
        raise UnknownOptionError(f"There is no option {name!r}. {remedy}")


def explains_options(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a misspelt keyword an `InputError` that suggests the right one."""
    code = function.__code__
    known = [name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        refuse_unknown(kwargs, known)
        return function(*args, **kwargs)

    return checked
