"""A language model as a tensor model, with the tensors of the TensorRT-LLM backend."""
