"""Structured output and tool calls, through the `openai` client."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from clients import generate, openai_client

WORD = {"type": "string", "maxLength": 10}
NUMBER = {"type": "integer", "minimum": -50, "maximum": 900}


def record(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }


SCHEMAS = [
    record(name=WORD, age=NUMBER),
    record(["a"], a={"type": "boolean"}, b={"type": "null"}, c=WORD),
    {"type": "array", "items": NUMBER, "minItems": 2, "maxItems": 4},
    {"enum": ["red", "grün", 3, None, {"日本": ['"']}]},
    record(code={"type": "string", "pattern": r"^[A-Z]{2}-[0-9]{3}$"}),
    {"anyOf": [record(x=NUMBER), record(y=WORD), {"const": False}]},
    {
        "$defs": {"at": record(x=NUMBER)},
        **record(a={"$ref": "#/$defs/at"}, b={"$ref": "#/$defs/at"}),
    },
    record(day={"type": "string", "format": "date"}),
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(tens=NUMBER | {"multipleOf": 10}, tags={"type": "array", "items": WORD, "maxItems": 2}),
]
CITY = record(city={"enum": ["Paris", "Oslo"]})
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time"}},
]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


def chat(server, messages=QUESTION, **options):
    return openai_client(server).chat.completions.create(model="any", messages=messages, **options)


def test_200_sampled_outputs_fit_their_schemas(tiny_server):
    def sample(schema):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        return chat(
            tiny_server, response_format=form, n=20, seed=0, temperature=1.2, max_tokens=200
        )

    with ThreadPoolExecutor(len(SCHEMAS)) as threads:
        replies = list(threads.map(sample, SCHEMAS))
    for schema, reply in zip(SCHEMAS, replies, strict=True):
        texts = [each.message.content for each in reply.choices]
        assert len(texts) == 20
        assert len(set(texts)) > 1 and {each.finish_reason for each in reply.choices} == {"stop"}
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "<" /[0-9]{2}/ ">"'}, r"<\d\d>"),
        ({"structured_outputs": {"regex": r"\d-\d"}}, r"\d-\d"),
        ({"response_format": {"type": "ebnf", "ebnf": 'root ::= "é" [ab]'}}, "é[ab]"),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
        ({"guided_json": json.dumps(CITY)}, r'\{"city": "(Paris|Oslo)"\}'),
    ],
)
def test_the_ways_to_ask(tiny_server, options, pattern):
    create = openai_client(tiny_server).completions.create
    chunks = create(model="any", prompt="Hi", max_tokens=16, stream=True, extra_body=options)
    assert re.fullmatch(pattern, "".join(each.choices[0].text for each in chunks))


def test_json_by_tensors(tiny_server):
    grammar = {
        "guided_decoding_guide_type": "json_schema",
        "guided_decoding_guide": json.dumps(CITY),
    }
    (reply,) = generate(tiny_server, text_input="Hi", max_tokens=20, **grammar)
    jsonschema.validate(json.loads(reply["text_output"].removeprefix("Hi")), CITY)


def chain(length):
    links = {f"a{i}": {"allOf": [{"$ref": f"#/$defs/a{i + 1}"}, {}]} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {"type": "object"}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guided_regex": "(a"}, "guided_regex is not a valid grammar"),
        ({"guided_json": {"type": "thing"}}, "guided_json is not a valid grammar.*thing"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"guided_json": {"$ref": "other.json"}}, "guided_json is not a valid grammar"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar is not a valid grammar"),
        ({"guided_grammar": "start: <|no_such_token|>"}, "grammar"),
        ({"guided_json": {"enum": list(range(10**5))}}, "the limit is 262144"),
        ({"guided_json": chain(4000)}, "too deep or too large"),  # It overflows llguidance's stack.
        ({"guided_regex": "a", "guided_choice": ["a"]}, "cannot be combined with guided_regex"),
        ({"response_format": {"type": "yaml"}}, "needs a type of text"),
        ({"tool_choice": "required"}, "tools is empty"),
        ({"tools": [{"name": "f"}]}, "tools needs each tool as"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "get_tim"}}}, "mean 'get_time'"),
    ],
)
def test_a_bad_grammar_gets_a_400_while_a_stream_goes_on(smollm_server, options, message):
    with chat(
        smollm_server, stream=True, max_tokens=1500, extra_body={"ignore_eos": True}
    ) as stream:
        with pytest.raises(openai.BadRequestError, match=message):
            chat(smollm_server, extra_body=options)
        before, deadline = smollm_server.metric("despina_generated_tokens_total"), time.time() + 20
        while smollm_server.metric("despina_generated_tokens_total") == before:
            assert next(stream) and time.time() < deadline
    assert smollm_server.metric("despina_worker_restarts_total") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_round_trip(smollm_server, stream):
    options = {"tools": TOOLS, "temperature": 0, "max_tokens": 60}
    options["tool_choice"] = {"type": "function", "function": {"name": "get_weather"}}
    if stream:
        completions = openai_client(smollm_server).chat.completions
        with completions.stream(model="any", messages=QUESTION, **options) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = chat(smollm_server, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"} and not choice.message.content

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Paris."}
    messages = [*QUESTION, choice.message, result]
    assert (
        "17"
        in chat(smollm_server, messages, temperature=0, max_tokens=40).choices[0].message.content
    )
