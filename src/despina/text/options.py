"""Generation options under their usual names, which the OpenAI routes and `LLM` share."""

import re
from collections.abc import KeysView, Mapping
from typing import Any, Literal, TypedDict, TypeVar, cast

import msgspec

from despina.errors import InvalidRequest
from despina.protocol.attachments import Beams
from despina.protocol.generation import Sampling
from despina.system.spelling import did_you_mean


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
    use_beam_search: bool | None
    best_of: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    response_format: dict[str, Any] | None
    structured_outputs: dict[str, Any] | None
    guided_json: dict[str, Any] | str | None
    guided_regex: str | None
    guided_grammar: str | None
    guided_choice: list[str] | None


class ChatOptions(Options, total=False):
    add_generation_prompt: bool | None
    chat_template_kwargs: dict[str, Any] | None
    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None


Schema = TypeVar("Schema", bound=Options)

_COMPLAINT = re.compile(r"(?P<what>.*) - at `(?:key` in `)?\$\.(?P<path>(?P<name>\w+).*)`", re.S)


def option_names(schema: type[Options]) -> KeysView[str]:
    return schema.__annotations__.keys()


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
        return cast(Schema, msgspec.convert(given, schema, strict=False, str_keys=True))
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


def beams_of(options: Mapping[str, Any], n: int) -> Beams | None:
    """Refuses the options that would have no effect."""
    searches = options.get("use_beam_search")
    unused: dict[str, tuple[object, ...]] = (
        {"temperature": (0, 1), "top_p": (1,), "top_k": (-1, 0, 1), "min_p": (0,)}
        if searches
        else {"best_of": (1, n), "length_penalty": (0, 1), "early_stopping": (False,)}
    )
    for name, neutral in unused.items():
        if options.get(name, neutral[0]) not in neutral:
            raise InvalidRequest(
                f"is not supported {'with' if searches else 'without'} use_beam_search. Leave it "
                "out.",
                param=name,
            )
    settings = options.get("length_penalty", 1.0), options.get("early_stopping", False)
    return Beams(options.get("best_of", n), *settings) if searches else None


_SAMPLING_NAMES = Options.__optional_keys__ & set(Sampling.__struct_fields__)
