"""Declaring an option once, as a field: `name: Annotated[type, Option(...)] = default`.

Flags, keywords, keys in files, tensors, checks and the tables in docs/ are all derived from that.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from decimal import Decimal
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from despina.system.spelling import quoted

Function = TypeVar("Function", bound=Callable[..., Any])

_TYPE_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    tuple: "a list",
    dict: "a JSON object",
}
_WITH_UNIT = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")


class Limit(NamedTuple):
    words: str  # They complete "must be ...".
    accepts: Callable[[Any], object]  # Written so that NaN fails.


def between(least: float, most: float) -> Limit:
    return Limit(f"from {least} to {most}", lambda x: least <= x <= most)


def at_least(least: int) -> Limit:
    return Limit(f"at least {least} and below 2**63", lambda x: least <= x < 2**63)


FRACTION = Limit("above 0 and at most 1", lambda x: 0 < x <= 1)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "on", "1")


def whole_number(text: str) -> int:
    """As in vLLM, 1k is 1,000 and 1K is 1,024; and likewise with m, g and t."""
    if not (found := _WITH_UNIT.fullmatch(text.strip())):
        return int(text)
    base, power = 1024 if found[2].isupper() else 1000, "kmgt".index(found[2].lower()) + 1
    return int(Decimal(found[1]) * base**power)


@dataclass(frozen=True, eq=False)
class Option:
    help: str
    limit: Limit | None = None  # A `Literal` type needs none.
    _: KW_ONLY
    unset: str = ""  # What leaving it out means, if its default does not say.
    group: str = "Options"  # Its heading in --help.
    metavar: str = ""
    public: bool = True  # If not, only the spellings below reach it, and its own name does not.
    synonyms: Mapping[str, Any] = field(default_factory=dict)  # Other words for its values.

    # Other programs' names for it, with spaces between. Of two that are given, the later wins.
    tritonserver: str = ""  # Flags.
    trtllm_serve: str = ""  # Flags.
    vllm: str = ""  # Flags, which `despina serve` takes too.
    yaml: str = ""  # Keys in a cluster file, or in trtllm-serve's --config.
    pbtxt: str = ""  # Parameters of a `tensorrtllm` model.
    tensor: str = ""  # KServe inputs.
    token_tensor: str = ""  # The input that replaces its own name, on a model that takes token ids.
    datatype: str = ""  # Of its inputs, if not BOOL, INT32 or FP32.

    # `options_of` takes these from the field.
    name: str = ""
    type: Any = None
    default: Any = None

    @property
    def flag(self) -> str:
        own = f"--{self.name.replace('_', '-')}"
        return own if self.public else [*self.vllm.split(), own][0]

    def names(self, others: str) -> list[str]:
        """Other programs' names for it, and then its own."""
        return others.split() + [self.name] * self.public

    @property
    def kind(self) -> Any:
        """Its plain class: `int` for `int | None`, and `str` for a choice of words."""
        return str if self.choices else get_origin(self._required) or self._required

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self._required) if get_origin(self._required) is Literal else ()

    @property
    def _required(self) -> Any:
        return get_args(self.type)[0] if type(None) in get_args(self.type) else self.type

    @property
    def description(self) -> str:
        return self.help + f" One of {', '.join(self.choices)}." * bool(self.choices)

    def parse(self, text: str) -> Any:
        """The value that a text stands for. Raises `ValueError`."""
        if (word := text.strip().lower()) in self.synonyms:
            return self.synonyms[word]
        if self.kind is bool:
            return boolean(word)
        if self.kind is int:
            return whole_number(text)
        if self.kind is dict:
            return msgspec.json.decode(text)
        if self.kind is tuple:
            return tuple(text.split(","))
        return self.kind(word if self.choices or self.limit else text)

    def read(self, value: Any) -> Any:
        """Parses a text if it can. Anything else stays as it is, for `fault` to judge."""
        with suppress(ValueError, RecursionError):
            return self.parse(value) if isinstance(value, str) else value
        return value

    def fault(self, value: Any, name: str) -> str | None:
        """What is wrong with the value, for a user who knows the option as `name`."""
        type_words, remedy = _TYPE_WORDS.get(self.kind, "text"), ""
        try:
            msgspec.convert(value, self.type)
            if value is None or not self.limit or self.limit.accepts(value):
                return None
        except (msgspec.ValidationError, UnicodeError):
            remedy = f" Give {type_words}." * bool(self.limit)
        expected = f"one of {', '.join(self.choices)}" if self.choices else type_words
        expected = self.limit.words if self.limit else expected
        return f"{name} must be {expected}, not {quoted(value)}.{remedy}"


@cache
def options_of(holder: type) -> dict[str, Option]:
    """The options that a `Struct` or a `TypedDict` declares, by name."""
    is_struct = issubclass(holder, msgspec.Struct)
    fields = msgspec.structs.fields(holder) if is_struct else ()
    defaults = {x.name: x.default for x in fields if x.default is not msgspec.NODEFAULT}
    return {
        name: replace(option, name=name, type=get_args(hint)[0], default=defaults.get(name))
        for name, hint in get_type_hints(holder, include_extras=True).items()
        for option in get_args(hint)
        if isinstance(option, Option)
    }


def public_options(holder: type) -> list[Option]:
    return [each for each in options_of(holder).values() if each.public]


def keywords(listed: Iterable[tuple[str, Any, Any]]) -> Callable[[Function], Function]:
    """Shows each (name, type, default) to `inspect`, in the place of a function's `**keywords`."""
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, kind, default in listed
    ]

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        del function.__annotations__[rest.name]
        function.__annotations__ |= {each.name: each.annotation for each in added}
        function.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        return function

    return decorate
