"""Text in, chunks of audio out, while the LLM is still generating."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton_python_backend_utils as pb_utils

CHUNK_TOKENS = 5


def call(model, output, decoupled=False, **inputs):
    tensors = [pb_utils.Tensor(name, np.array([row])) for name, row in inputs.items()]
    request = pb_utils.InferenceRequest(
        model_name=model, inputs=tensors, requested_output_names=[output]
    )
    return request.exec(decoupled=decoupled)


def values(response):
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return response.output_tensors()[0].as_numpy().ravel()


def read_chunks(text, num_tokens, chunks):
    """Puts each chunk of tokens on the queue, and then None."""
    try:
        tokens = []
        for response in call(
            "tensorrt_llm",
            "output_ids",
            decoupled=True,
            input_ids=np.array(list(text), np.int32),  # A real system would tokenise.
            request_output_len=num_tokens,
            streaming=[True],
            runtime_top_k=np.array([50], np.int32),
            temperature=np.array([0.8], np.float32),
        ):
            tokens += values(response).tolist()
            if len(tokens) >= CHUNK_TOKENS:
                chunks.put(tokens)
                tokens = []
        chunks.put(tokens or None)
    finally:
        chunks.put(None)


class TritonPythonModel:
    def initialize(self, args):
        self.reader = ThreadPoolExecutor(1)

    def execute(self, requests):
        for request in requests:
            inputs = {each.name(): each.as_numpy() for each in request.inputs()}
            sender, chunks = request.get_response_sender(), queue.SimpleQueue()
            reading = self.reader.submit(
                read_chunks, inputs["text"][0], inputs["num_tokens"], chunks
            )
            while (tokens := chunks.get()) and not request.is_cancelled():
                audio = values(call("vocoder", "waveform", tokens=np.array(tokens, np.int32)))
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("waveform", audio)]))
            reading.result()
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
