"""Stands in for a vocoder: 40 ms of a tone for each token."""

import numpy as np
import triton_python_backend_utils as pb_utils

TIMES = np.arange(960, dtype=np.float32) / 24000


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        tokens = pb_utils.get_input_tensor_by_name(request, "tokens").as_numpy()
        hertz = (200 + tokens % 600).astype(np.float32)
        waveform = np.sin(2 * np.pi * hertz[..., None] * TIMES).reshape(len(tokens), -1)
        return pb_utils.InferenceResponse([pb_utils.Tensor("waveform", waveform)])
