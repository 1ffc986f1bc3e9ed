"""Text to token ids."""

import json
import uuid

import numpy as np
import triton_python_backend_utils as pb_utils
from transformers import AutoTokenizer


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.tokenizer = AutoTokenizer.from_pretrained(parameters["tokenizer_dir"]["string_value"])

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        inputs = {each.name(): each.as_numpy()[0] for each in request.inputs()}
        ids, end_id = self.tokenizer.encode(inputs["TEXT"][0].decode()), self.tokenizer.eos_token_id
        outputs = {
            "INPUT_IDS": np.array([ids], np.int32),
            "INPUT_LENGTH": np.array([[len(ids)]], np.int32),
            "END_ID": np.array([[-1 if end_id is None else end_id]], np.int32),
            "STOP_WORDS_IDS": np.array([self.word_list(inputs.get("STOP_WORDS", []))], np.int32),
            # Lets postprocessing tell this request's pieces from those of others.
            "STREAM_KEY": np.array([[uuid.uuid4().hex]], object),
        }
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])

    def word_list(self, words):
        """All words' ids in one row, and in a second, where each word ends."""
        ids, ends = [], []
        for word in filter(None, words):
            ids += self.tokenizer.encode(word.decode(), add_special_tokens=False)
            ends.append(len(ids))
        return [ids, ends + [-1] * (len(ids) - len(ends))]
