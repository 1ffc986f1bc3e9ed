"""The backends that a config may name, and how a model's files tell its backend."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Runtime(NamedTuple):
    """A backend whose instances are Python processes."""

    filename: str  # In each version's folder, by default.
    platform: str = ""  # The older name for it.
    module: str = ""  # The built-in Python model that runs that file.
    parameters: str = ""  # Those that it reads.


RUNTIMES = {
    "python": Runtime("model.py"),
    "onnxruntime": Runtime(
        "model.onnx",
        "onnxruntime_onnx",
        "despina.python_backend.runtimes.onnx",
        "intra_op_thread_count inter_op_thread_count execution_mode",
    ),
    "pytorch": Runtime(
        "model.pt",
        "pytorch_libtorch",
        "despina.python_backend.runtimes.torchscript",
        "INTRA_OP_THREAD_COUNT INTER_OP_THREAD_COUNT INFERENCE_MODE DISABLE_OPTIMIZED_EXECUTION",
    ),
}
# In each version's folder.
ENGINE_FILES = {"vllm": "model.json", "pooling": "model.json", "llmapi": "model.yaml"}
LLM_BACKENDS = "tensorrtllm", *ENGINE_FILES

_KNOWN = RUNTIMES | {"tensorrt": Runtime("model.plan", "tensorrt_plan")}


def implied_backend(platform: str, filename: str, folder: Path) -> str:
    """For a config that names none. Empty if nothing tells."""
    for backend, runtime in _KNOWN.items():
        if platform:
            if platform == runtime.platform:
                return backend
        elif filename:
            if Path(filename).suffix == Path(runtime.filename).suffix:
                return backend
        elif any(folder.glob(f"*/{runtime.filename}")):
            return backend
    return "python" if not platform and any(folder.glob("*/model.py")) else ""


def is_llmapi(folder: Path) -> bool:
    """TensorRT-LLM ships that backend as a Python model, which reads the model.yaml beside it."""
    for settings in folder.glob(f"*/{ENGINE_FILES['llmapi']}"):
        with suppress(OSError):
            code = settings.with_name("model.py")
            if b"triton_config" in settings.read_bytes() and (
                not code.exists() or b"tensorrt_llm" in code.read_bytes()
            ):
                return True
    return False
