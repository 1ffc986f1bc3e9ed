"""Whatever a decoder is given, it gives a value or an error that is fit for a client."""

import asyncio
import json
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from despina.api.bodies import MAX_JSON_DEPTH, json_object
from despina.api.kserve import generate_format, infer_format
from despina.api.kserve.shared_memory import Regions
from despina.api.llms.fields import parse
from despina.api.openai import requests
from despina.cluster.routing import tickets
from despina.errors import DespinaError, InvalidRequest
from despina.protocol import messages, tensors
from despina.protocol.generation import EngineStats, GenerateRequest, Logprob, Sampling, Ticket
from despina.repository.llm.models import BuiltInTokenModel
from despina.repository.served import ServedModel
from despina.text import grammars, options
from despina.text.chat import tools

seeded = settings(max_examples=250, derandomize=True, deadline=None, database=None)

words = st.sampled_from(["type", "function", "name", "json_schema", "schema", "regex", "required"])
scalars = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | words
values = st.recursive(
    scalars | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
datatypes = st.sampled_from([*tensors.DTYPES, "FP8"])
shapes = st.lists(st.integers(-1, 3) | st.sampled_from([2**31, 2**64]), max_size=4)
SERVED = ServedModel(BuiltInTokenModel("llm", None, None))


def read_inputs(body, headers):
    exchange = infer_format.Exchange(SERVED, Regions(allowed=False))
    return asyncio.run(exchange.read(body, headers)).inputs


@seeded
@given(datatypes, shapes, st.binary(max_size=24))
def test_binary_tensors(datatype, shape, raw):
    with suppress(DespinaError):
        tensor = tensors.from_bytes("x", datatype, shape, raw)
        assert list(tensor.shape) == shape and len(tensors.to_bytes(tensor)) == len(raw)


@seeded
@given(st.sampled_from([x for x in tensors.DTYPES.values() if x.kind in "biuf"]), st.data())
def test_a_tensor_comes_back_as_it_went(dtype, data):
    tensor = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_side=0, max_side=3)))
    back = tensors.from_bytes("x", tensors.DATATYPES[dtype], tensor.shape, tensors.to_bytes(tensor))
    np.testing.assert_array_equal(back, tensor, strict=True)


@seeded
@given(
    st.lists(
        st.fixed_dictionaries(
            {"name": words, "shape": shapes, "datatype": datatypes},
            optional={
                "data": values,
                "parameters": st.fixed_dictionaries(
                    {"binary_data_size": st.integers(-1, 9) | values}
                ),
            },
        ),
        max_size=2,
    ),
    st.binary(max_size=8),
    st.integers(-1, 1),
)
def test_infer_bodies(inputs, raw, slip):
    header = json.dumps({"inputs": inputs}).encode()
    headers = {infer_format.JSON_LENGTH.lower(): str(len(header) + slip)}
    with suppress(DespinaError):
        read = read_inputs(header + raw, headers)
        assert [list(each.shape) for each in read.values()] == [each["shape"] for each in inputs]


@seeded
@given(
    st.dictionaries(
        st.sampled_from([*SERVED.signature.inputs, "id", "parameters"]), values, max_size=2
    )
)
def test_generate_bodies(fields):
    body = json.dumps({"input_ids": [1], "request_output_len": 1} | fields).encode()
    with suppress(DespinaError):
        assert SERVED.signature.check(asyncio.run(generate_format.read_request(body, SERVED))) >= 1


@seeded
@given(
    st.dictionaries(
        st.sampled_from(sorted(options.option_names(requests.ChatRequest))), values, max_size=2
    )
)
def test_chat_bodies(fields):
    with suppress(DespinaError):
        body = parse(json.dumps({"messages": []} | fields).encode(), requests.ChatRequest)
        grammars.requested(body), tools.Tools.read(body), options.beams_of(body, 1)
        assert None not in body.values()


@seeded
@given(st.text('[]{}"\\a', max_size=30), st.integers(MAX_JSON_DEPTH - 2, MAX_JSON_DEPTH + 2))
def test_nesting_is_counted_exactly(text, depth):
    value = text
    for level in range(depth):
        value = [text, value] if (depth - level) % 2 == 0 else {text: value}
    if depth <= MAX_JSON_DEPTH:
        assert json_object(json.dumps(value).encode()) == value
    else:
        with pytest.raises(InvalidRequest, match="nested too deeply"):
            json_object(json.dumps(value).encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("layout", [{}, {"indent": "\t"}])
def test_json_as_people_save_it(encoding, layout):
    fields = {"inputs": [{"name": "é", "shape": [1], "datatype": "BYTES", "data": ["日本"]}]}
    body = json.dumps(fields, ensure_ascii=False, **layout).replace("\n", "\r\n").encode(encoding)
    assert json_object(body) == fields
    read = read_inputs(body, {})
    assert read["é"].tolist() == ["日本".encode()]


@seeded
@given(st.integers(0, 200), st.binary(max_size=3), st.integers(0, 3))
@example(33, b"\1", 1)  # A length that passes the end.
def test_a_ticket_opens_only_unchanged(at, inserted, removed):
    request, ticket = GenerateRequest([1, 2], Sampling()), Ticket("host", 1, b"lease", 2)
    sealed = tickets.seal(ticket, request)
    changed = sealed[:at] + inserted + sealed[at + removed :]
    if changed.startswith(sealed):
        assert tickets.in_phase(request, "generation_only", changed, "t").ticket == ticket
    else:
        with pytest.raises(InvalidRequest):
            tickets.in_phase(request, "generation_only", changed, "t")


def test_a_ticket_is_for_one_adapter():
    request = GenerateRequest([1, 2], Sampling())
    sealed = tickets.seal(Ticket("host", 1, b"lease", 2), request)
    adapted = msgspec.structs.replace(request, adapter=SimpleNamespace(digest=b"other"))
    with pytest.raises(InvalidRequest, match="was not issued"):
        tickets.in_phase(adapted, "generation_only", sealed, "t")


ids = st.lists(st.integers(0, 2**40), max_size=4)
logprobs = st.lists(
    st.builds(Logprob, st.floats(allow_nan=False), st.just([(1, -1.0)]), st.binary())
)
news = st.builds(
    messages.StepOutput,
    st.builds(EngineStats),
    ids,
    ids,
    logprobs=st.dictionaries(st.integers(0, 9), logprobs, max_size=1),
) | st.builds(messages.Failed, st.text())


@seeded
@given(st.lists(news, max_size=3), st.lists(st.integers(0, 200), max_size=9))
def test_messages_arrive_however_they_are_cut(sent, cuts):
    data, reader = b"".join(map(messages.encode, sent)), messages.MessageReader(messages.FromEngine)
    ends = [*sorted(cuts), None]
    assert [
        x for a, b in zip([0, *ends], ends, strict=False) for x in reader.feed(data[a:b])
    ] == sent


@seeded
@given(news, st.integers(0, 60), st.binary(min_size=1, max_size=3))
def test_a_damaged_message_is_an_error_or_well_formed(message, at, noise):
    data = messages.encode(message)
    with suppress(msgspec.DecodeError, UnicodeError):
        read = messages.MessageReader(messages.FromEngine).feed(
            data[:at] + noise + data[at + len(noise) :]
        )
        assert all(isinstance(each, messages.FromEngine) for each in read)
