"""Every way to ask a server for text, behind one signature, through the real clients."""

import json
import queue
from contextlib import contextmanager

import numpy as np
import openai
import tritonclient.grpc as grpc
import tritonclient.http as http
from servers import web
from tritonclient.utils import np_to_triton_dtype

_DTYPES = {bool: bool, int: np.int32, float: np.float32, str: object}


class RefusedError(Exception):
    """The server's message, and the HTTP status if there was one."""

    def __init__(self, message, status=None):
        super().__init__(message)
        self.status = status


def openai_client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=web
    )


def anthropic_client(server, api_key="none"):
    import anthropic

    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0, timeout=120)


def vector(*values):
    """For a model with no batch dimension."""
    return np.array(values, _DTYPES[type(values[0])])


def inputs(protocol, **values):
    """An array goes as it is. A scalar is one row of one, and a list one row of several."""
    made = []
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            row = value if isinstance(value, list) else [value]
            value = np.array([row], np.uint64 if "seed" in name else _DTYPES[type(row[0])])
        made.append(protocol.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)))
        made[-1].set_data_from_numpy(value)
    return made


def infer(server, protocol, model, **values):
    address = server.grpc if protocol is grpc else server.http
    with protocol.InferenceServerClient(address) as client:
        return client.infer(model, inputs(protocol, **values))


class Stream:
    def __init__(self, client):
        self.client, self._replies = client, queue.Queue()
        client.start_stream(lambda result, error: self._replies.put(error or result))

    def send(self, model, request_id="", **values):
        self.client.async_stream_infer(model, inputs(grpc, **values), request_id=request_id)

    def receive(self):
        reply = self._replies.get(timeout=200)
        if isinstance(reply, Exception):
            raise RefusedError(str(reply))
        return reply

    def until_final(self, requests=1):
        replies = []
        while requests:
            replies.append(self.receive())
            requests -= is_final(replies[-1])
        return replies


def is_final(reply):
    return reply.get_response().parameters["triton_final_response"].bool_param


@contextmanager
def grpc_stream(server):
    with grpc.InferenceServerClient(server.grpc) as client:
        try:
            yield Stream(client)
        finally:
            client.stop_stream(cancel_requests=True)


def streamed(server, model, **values):
    with grpc_stream(server) as stream:
        stream.send(model, **values)
        return stream.until_final()


def generate(server, route="generate", model="ensemble", **body):
    """The JSON of the reply, or of each of its events."""
    reply = web.post(f"{server.url}/v2/models/{model}/{route}", json=body, timeout=200)
    if reply.status_code != 200:
        raise RefusedError(reply.json()["error"], reply.status_code)
    return [json.loads(line.removeprefix("data: ")) for line in reply.text.split("\n\n") if line]


def chunks(server, route, prompt, max_tokens, **options):
    """The pieces of a greedy continuation. Options have their Triton names."""
    if route.startswith("openai"):
        renamed = {"stop_words": "stop", "random_seed": "seed"}
        try:
            reply = openai_client(server).completions.create(
                model="any",
                prompt=prompt,
                max_tokens=max_tokens,
                stream=route == "openai stream",
                extra_body={"temperature": 0} | {renamed.get(k, k): v for k, v in options.items()},
            )
        except openai.APIStatusError as error:
            raise RefusedError(error.body["message"], error.status_code) from None
        return [each.choices[0].text for each in (reply if route == "openai stream" else [reply])]
    options |= {"text_input": prompt, "max_tokens": max_tokens, "exclude_input_in_output": True}
    if route.startswith("generate"):
        events = generate(server, route, stream=route == "generate_stream", **options)
        return [event["text_output"] for event in events]
    if route == "grpc stream":
        replies = streamed(server, "tensorrt_llm_bls", stream=True, **options)
    else:
        try:
            replies = [infer(server, grpc if route == "grpc" else http, "ensemble", **options)]
        except grpc.InferenceServerException as error:
            status = 400 if error.status() == "StatusCode.INVALID_ARGUMENT" else error.status()
            raise RefusedError(error.message(), int(status)) from None
    return [reply.as_numpy("text_output")[0].decode() for reply in replies]


def text(*args, **options):
    return "".join(chunks(*args, **options))


STREAMS = ["openai stream", "generate_stream", "grpc stream"]
ROUTES = ["openai", "generate", "http", "grpc", *STREAMS]
