"""The passages that are nearest to a question. A vector database would stand here."""

from functools import cached_property
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

PASSAGES = np.array(Path(__file__).with_name("passages.txt").read_bytes().splitlines(), object)
NEAREST = 4


def call(model, inputs):
    response = pb_utils.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=[]
    ).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return response.output_tensors()


class TritonPythonModel:
    @cached_property
    def index(self):
        """A unit vector for each passage: the mean of its rows."""
        tokens = call("tokenize", [pb_utils.Tensor("texts", PASSAGES)])
        (mask,) = (each.as_numpy() for each in tokens if each.name() == "attention_mask")
        (rows,) = call("embedder", tokens)
        sums = (rows.as_numpy() * mask[:, :, None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def execute(self, requests):
        return [self.retrieve(request) for request in requests]

    def retrieve(self, request):
        (rows,) = pb_utils.get_input_tensor_by_name(request, "rows").as_numpy()
        nearest = np.argsort(-self.index @ rows.mean(0))[:NEAREST]
        return pb_utils.InferenceResponse([pb_utils.Tensor("passages", PASSAGES[nearest])])
