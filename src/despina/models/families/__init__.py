"""The families that despina runs on its own kernels, by config.json's `model_type`."""

from despina.models.families.base import Family
from despina.models.families.llama import Llama, Mistral
from despina.models.families.qwen import Qwen2, Qwen3

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
