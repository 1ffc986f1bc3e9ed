"""Texts, as the ONNX embedder's inputs."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        self.tokenizer.enable_padding()  # To the longest of a request's texts.

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "texts").as_numpy()
        encodings = self.tokenizer.encode_batch([text.decode() for text in texts])
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor(name, np.array([getattr(x, field) for x in encodings], np.int64))
                for name, field in FIELDS.items()
            ]
        )
