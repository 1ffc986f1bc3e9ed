"""Calling another model from Python (BLS): streams the ensemble's answer up to its first period."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            self.relay(request, sender)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def relay(self, request, sender):
        inner = pb_utils.InferenceRequest(
            model_name="ensemble",
            inputs=[*request.inputs(), pb_utils.Tensor("stream", np.array([[True]]))],
            requested_output_names=["text_output"],
        )
        for reply in inner.exec(decoupled=True):
            if reply.has_error():
                sender.send(reply)
                return
            text = pb_utils.get_output_tensor_by_name(reply, "text_output").as_numpy().item()
            before, period, _ = text.partition(b".")
            piece = pb_utils.Tensor("text_output", np.array([[before + period]], object))
            sender.send(pb_utils.InferenceResponse([piece]))
            if period:
                return  # Dropping the iterator cancels the rest, down to the LLM.
