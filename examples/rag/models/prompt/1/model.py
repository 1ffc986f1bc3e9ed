"""The LLM's request, from the question and the passage that the reranker likes best."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils

TEMPLATE = "<|im_start|>user\n{source}\n\n{question}<|im_end|>\n<|im_start|>assistant\n"
SAMPLING = json.dumps({"max_tokens": 48, "temperature": 0})


class TritonPythonModel:
    def execute(self, requests):
        return [self.write(request) for request in requests]

    def write(self, request):
        (question,), passages, scores = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy()
            for name in ("question", "passages", "scores")
        )
        source = passages[scores.argmax()].decode()
        prompt = TEMPLATE.format(source=source, question=question.decode())
        texts = {"prompt": prompt, "source": source, "sampling": SAMPLING}
        outputs = [pb_utils.Tensor(name, np.array([text], object)) for name, text in texts.items()]
        return pb_utils.InferenceResponse([*outputs, pb_utils.Tensor("streams", np.array([True]))])
