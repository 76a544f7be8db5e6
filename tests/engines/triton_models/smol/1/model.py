"""Stands in for an LLM: it counts, one request at a time, and fails on a prompt that says so."""

import os
import time

import numpy
import triton_python_backend_utils as triton

TOKEN_S = 0.01


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            prompt, tokens = (
                triton.get_input_tensor_by_name(request, name).as_numpy()[0]
                for name in ["text_input", "max_tokens"]
            )
            sender = request.get_response_sender()
            for number in range(tokens):
                time.sleep(TOKEN_S)
                while os.path.exists(os.environ["FROZEN_WHILE_EXISTS"]):
                    time.sleep(TOKEN_S)
                if sender.is_cancelled():
                    break
                if prompt == b"fail after %d" % number:
                    error = triton.TritonError("the prompt asked for a failure")
                    sender.send(triton.InferenceResponse(error=error))
                    break
                text = triton.Tensor("text_output", numpy.array([f"{number} "], dtype=object))
                sender.send(triton.InferenceResponse([text]))
            sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
