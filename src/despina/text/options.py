"""Generation options under their usual names, which the OpenAI routes and `LLM` share."""

import hashlib
import re
from collections.abc import KeysView, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, TypeVar, cast

import msgspec

from despina.errors import InvalidRequest
from despina.protocol.attachments import Beams
from despina.protocol.generation import Sampling
from despina.protocol.options import Limit, Option, between, options_of, public_options
from despina.system.spelling import did_you_mean

_SAMPLING = {each.name: each.type | None for each in public_options(Sampling)}

if TYPE_CHECKING:  # A type checker cannot follow a computed class.
    from despina.protocol.keywords import SamplingKeywords as _SamplingOptions
else:
    _SamplingOptions = TypedDict("_SamplingOptions", _SAMPLING, total=False)


class Options(_SamplingOptions, total=False):
    """Those that `Sampling` declares, and these, which the server process applies.

    `None` is the same as leaving an option out.
    """

    # fmt: off
    n: Annotated[int | None, Option(
        "Up to 1,024 samples, from one prefill. A request holds up to 4,096.", unset="1",
    )]
    stop: Annotated[str | list[str] | None, Option(
        "A stop string, or up to 256 of 1,024 characters each.",
    )]
    stop_token_ids: Annotated[list[int] | None, Option("End tokens besides the checkpoint's EOS.")]
    bad_words: Annotated[list[str] | None, Option(
        "Up to 4,096 words to ban, with and without a space before them.",
    )]
    ignore_eos: Annotated[bool | None, Option("Go on past the checkpoint's EOS.", unset="false")]
    include_stop_str_in_output: Annotated[bool | None, Option(
        "Keep the stop string or end token in the text.", unset="false",
    )]
    skip_special_tokens: Annotated[bool | None, Option(
        "Leave special tokens out of the text.", unset="true",
    )]
    priority: Annotated[int | None, Option(
        "A lower number starts sooner, and is preempted later.", between(-(2**31), 2**31 - 1),
        unset="0",
    )]
    cache_salt: Annotated[str | None, Option(
        "Only requests with the same salt share cached prefixes.",
        Limit("1 to 1024 characters", lambda text: 0 < len(text) <= 1024),
    )]
    add_special_tokens: Annotated[bool | None, Option(
        "Add the tokenizer's BOS and the like.", unset="true; false in chat",
    )]
    truncate_prompt_tokens: Annotated[int | None, Option(
        "Keep only this many of the prompt's last tokens. -1 keeps as many as fit.",
    )]
    # fmt: on
    # docs/generation.md explains the rest.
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
    continue_final_message: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: dict[str, Any] | None
    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None


Schema = TypeVar("Schema", bound=Mapping[str, Any])

_COMPLAINT = re.compile(r"(?P<what>.*) - at `(?:key` in `)?\$\.(?P<path>(?P<name>\w+).*)`", re.S)


def option_names(schema: type) -> KeysView[str]:
    return schema.__annotations__.keys()


class SpeechOptions(TypedDict, total=False):
    language: str
    prompt: str
    temperature: float
    top_p: float
    top_k: int
    seed: int
    priority: int
    cache_salt: str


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
    fields = {name: options[name] for name in _SAMPLING.keys() & options.keys()}
    if fields.get("top_k") == -1:  # vLLM's way of saying "no limit".
        fields["top_k"] = 0
    if fields.get("top_p") == 0:  # OpenAI keeps the likeliest token even then.
        fields |= {"top_p": 1.0, "top_k": 1}
    return fields


def scheduling_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """`priority` and `cache_salt`, as `GenerateRequest` takes them."""
    fields = {name: options[name] for name in ("priority", "cache_salt") if name in options}
    for name, value in fields.items():
        if fault := options_of(Options)[name].fault(value, ""):
            raise InvalidRequest(fault.lstrip(), param=name)
    if salt := fields.get("cache_salt"):  # By a hash of its own, so that it is no adapter's digest.
        fields["cache_salt"] = hashlib.blake2s(
            salt.encode(errors="surrogatepass"), person=b"salt"
        ).digest()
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
