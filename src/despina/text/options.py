"""Generation options under their usual names, which the OpenAI routes and `LLM` share."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict, TypeVar, cast

import msgspec

from despina.errors import InvalidRequest
from despina.generation import Sampling
from despina.spelling import did_you_mean


class Options(TypedDict, total=False):
    """`None` is the same as leaving an option out."""

    n: int | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float] | None
    seed: int | None
    stop: str | list[str] | None
    stop_token_ids: list[int] | None
    bad_words: list[str] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    add_special_tokens: bool | None


class ChatOptions(Options, total=False):
    add_generation_prompt: bool | None
    chat_template_kwargs: dict[str, Any] | None


Schema = TypeVar("Schema", bound=Options)

_COMPLAINT = re.compile(r"(?P<what>.*) - at `(?:key` in `)?\$\.(?P<path>(?P<name>\w+).*)`", re.S)


def option_names(schema: type[Options]) -> set[str]:
    return set(schema.__annotations__)


def checked(fields: Mapping[str, Any], schema: type[Schema]) -> Schema:
    """`fields` without the `None`s, if every one is known and of the right type."""
    given = {name: value for name, value in fields.items() if value is not None}
    known = option_names(schema)
    if unknown := given.keys() - known:
        name = min(unknown)[:100]
        remedy = did_you_mean(name, known) or " Remove it."
        raise InvalidRequest(f"is not a known option.{remedy}", param=name or '""')
    required = cast(Any, schema).__required_keys__
    if missing := required - given.keys():
        raise InvalidRequest("is required.", param=min(missing))
    try:
        return msgspec.convert(given, schema, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        if not (found := _COMPLAINT.fullmatch(str(error))):
            raise InvalidRequest(f"The request is not valid: {error}.") from None
        place = "" if found["path"] == found["name"] else f" at {found['path']}"
        what = found["what"].replace(" | null", "")[:200]
        raise InvalidRequest(f"is not valid{place}. {what}.", param=found["name"]) from None


def sampling_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `Sampling` takes as they are."""
    fields = {name: options[name] for name in _SAMPLING_NAMES & options.keys()}
    if fields.get("top_k") == -1:  # vLLM's way of saying "no limit".
        fields["top_k"] = 0
    return fields


_SAMPLING_NAMES = Options.__optional_keys__ & set(Sampling.__struct_fields__)
