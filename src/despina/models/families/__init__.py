"""The families that despina runs on its own kernels, by config.json's `model_type`."""

from despina.models.families.base import Family
from despina.models.families.bert import Bert, Roberta
from despina.models.families.deepseek import DeepseekV3, Glm4Moe, Glm4MoeLite
from despina.models.families.gemma import Gemma3
from despina.models.families.gemma4 import Gemma4, Gemma4Unified
from despina.models.families.gpt_oss import GptOss
from despina.models.families.granite import Granite, GraniteHybrid, GraniteMoe
from despina.models.families.llama import Llama, Mistral, SmolVlm
from despina.models.families.mixtral import Mixtral
from despina.models.families.nemotron import NemotronH
from despina.models.families.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe
from despina.models.families.qwen_hybrid import Qwen3Next, Qwen35, Qwen35Moe

ENCODERS: dict[str, type[Family]] = {"bert": Bert, "roberta": Roberta, "xlm-roberta": Roberta}
FAMILIES: dict[str, type[Family]] = {
    "deepseek_v3": DeepseekV3,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteHybrid,
    "idefics3": SmolVlm,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3VlMoe,
    "smolvlm": SmolVlm,
}
