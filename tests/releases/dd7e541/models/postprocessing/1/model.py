"""Token ids to text, in whole characters and with their spaces.

A token decoded alone may lose its space, or be part of a character. So each piece is decoded after
the one before it, and held back while it ends within a character.
"""

import json
from collections import OrderedDict

import numpy as np
import triton_python_backend_utils as pb_utils
from transformers import AutoTokenizer

REMEMBERED_STREAMS = 10000


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.tokenizer = AutoTokenizer.from_pretrained(parameters["tokenizer_dir"]["string_value"])
        self.streams = OrderedDict()  # By key: the last tokens, and how much of their text is sent.

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        inputs = {each.name(): each.as_numpy()[0] for each in request.inputs()}
        key, prompt_end = inputs["STREAM_KEY"][0], inputs["INPUT_IDS"][-4:].tolist()
        ids, sent = self.streams.pop(key, None) or (prompt_end, len(self.decode(prompt_end)))
        ids = ids + inputs["OUTPUT_IDS"][0].tolist()
        text = self.decode(ids)
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
        if whole == text and (context := self.decode(ids[-4:])):
            self.streams[key] = ids[-4:], len(context)
        else:
            self.streams[key] = ids, max(len(whole), sent)
        if len(self.streams) > REMEMBERED_STREAMS:
            self.streams.popitem(last=False)
        piece = np.array([[whole[sent:]]], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("TEXT", piece)])

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True)
