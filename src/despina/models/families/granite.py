"""Granite, which is Llama with four multipliers; its mixture of experts; its Mamba-2 hybrid."""

from typing import Any

from despina.models.families.llama import Llama
from despina.models.families.recurrent import check_convolution, check_time_step
from despina.models.specs import AttentionSpec, BlockSpec, ModelSpec, Positive, Rope, Size
from despina.models.specs.experts import ExpertNames
from despina.models.specs.recurrent import MambaSpec

EXPERT_NAMES = ExpertNames(
    router="router.layer", all_gate_up="input_linear.weight", all_down="output_linear.weight"
)
_RENAMES = (
    ("router.weight", f"{EXPERT_NAMES.router}.weight"),
    ("experts.gate_up_proj", EXPERT_NAMES.all_gate_up),
    ("experts.down_proj", EXPERT_NAMES.all_down),
)


class Granite(Llama, kw_only=True):
    embedding_multiplier: float = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def model(self, **differences: Any) -> ModelSpec:
        return super().model(
            input_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            renames=_RENAMES,
            logit_scale=1 / self.logits_scaling,
            **differences,
        )

    def attention(self, index: int, **differences: Any) -> AttentionSpec:
        return super().attention(index, scale=self.attention_multiplier, **differences)


class GraniteMoe(Granite, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def feed_forward(self, index: int) -> BlockSpec:
        module, top_k = f"layers.{index}.block_sparse_moe", self.num_experts_per_tok
        return self.experts(index, self.num_local_experts, top_k, module=module, names=EXPERT_NAMES)


class GraniteHybrid(Granite, kw_only=True):
    layers_block_type: list[str] | None = None  # Another name for `layer_types`.
    position_embedding_type: str | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    shared_intermediate_size: Size = 1024
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Size = 4
    mamba_expand: Size = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: list[float] | None = None

    def __post_init__(self) -> None:
        self.layer_types = self.layers_block_type or self.layer_types

    def mixer(self, index: int) -> BlockSpec:
        if self.layer_types and self.layer_types[index] not in ("mamba", "linear_attention"):
            return super().mixer(index)
        check_convolution(self.hidden_act)
        check_time_step(self.time_step_limit)
        return MambaSpec(
            module=f"layers.{index}.mamba",
            norm=f"layers.{index}.input_layernorm",
            hidden_size=self.hidden_size,
            num_key_heads=self.mamba_n_groups,
            num_heads=self.mamba_n_heads,
            key_dim=self.mamba_d_state,
            value_dim=self.mamba_expand * self.hidden_size // self.mamba_n_heads,
            conv_size=self.mamba_d_conv,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
        )

    def feed_forward(self, index: int) -> BlockSpec:
        at, width = f"layers.{index}", self.shared_intermediate_size
        shared = self.mlp(index, module=f"{at}.shared_mlp", width=width, stored_fused=True)
        if not self.num_local_experts:
            return shared
        sizes, module = (self.num_local_experts, self.num_experts_per_tok), f"{at}.block_sparse_moe"
        return self.experts(index, *sizes, module=module, names=EXPERT_NAMES, shared=shared)

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.position_embedding_type == "rope" else None
