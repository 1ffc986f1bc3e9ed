"""Nemotron-H. Each of its layers is one block: Mamba-2, attention, an MLP or experts."""

from typing import Any, ClassVar, Self

import msgspec

from despina.models.families.base import Family, Unsupported
from despina.models.families.recurrent import check_convolution, check_time_step
from despina.models.specs import BlockSpec, LayerSpec, ModelSpec, Positive, Size
from despina.models.specs.recurrent import MambaSpec

# From `layers_block_type` to the letters of the older `hybrid_override_pattern`.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
_OLDER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


class NemotronH(Family, kw_only=True):
    is_published_with_code: ClassVar[bool] = True

    num_hidden_layers: Size = 1  # The pattern's length counts instead.
    layers_block_type: list[str] | None = None
    hybrid_override_pattern: str = "ME*-"
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    rms_norm_eps: float = msgspec.field(default=1e-5, name="layer_norm_epsilon")
    hidden_act: str = msgspec.field(default="relu2", name="mlp_hidden_act")
    mlp_bias: bool = False
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    mamba_hidden_act: str = "silu"
    ssm_state_size: Size = 128
    n_groups: Size = 8
    conv_kernel: Size = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: list[float] | None = None
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    routed_scaling_factor: Positive = 1.0
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        older = {new: config[old] for old, new in _OLDER_NAMES.items() if old in config}
        return super().from_config(config | older)

    def model(self, **differences: Any) -> ModelSpec:
        check_convolution(self.mamba_hidden_act)
        check_time_step(self.time_step_limit)
        return super().model(embedding="embeddings", final_norm="norm_f", **differences)

    def layers(self) -> tuple[LayerSpec, ...]:
        """A feed-forward joins the mixer before it."""
        layers: list[LayerSpec] = []
        for index, kind in enumerate(self.layers_block_type or self.hybrid_override_pattern):
            block = self.block(index, letter := _LETTERS.get(kind, kind))
            if letter in "M*":
                layers.append(LayerSpec(block, None))
            elif layers and not layers[-1].feed_forward:
                layers[-1] = LayerSpec(layers[-1].mixer, block)
            else:
                raise Unsupported("a feed-forward layer that follows neither Mamba nor attention")
        return tuple(layers)

    def block(self, index: int, letter: str) -> BlockSpec:
        names: dict[str, Any] = {"module": f"layers.{index}.mixer", "norm": f"layers.{index}.norm"}
        match letter:
            case "M":
                return MambaSpec(
                    hidden_size=self.hidden_size,
                    num_key_heads=self.n_groups,
                    num_heads=self.mamba_num_heads,
                    key_dim=self.ssm_state_size,
                    value_dim=self.mamba_head_dim,
                    conv_size=self.conv_kernel,
                    bias=self.use_bias,
                    conv_bias=self.use_conv_bias,
                    **names,
                )
            case "*":
                return self.attention(index, rope=None, **names)
            case "-":
                return self.mlp(index, bias=self.mlp_bias, **names)
            case "E":
                return self.mixture(index, names)
        raise Unsupported(f"layers of the type {letter!r}")

    def mixture(self, index: int, names: dict[str, Any]) -> BlockSpec:
        if self.moe_latent_size:
            raise Unsupported("a moe_latent_size")
        module = f"{names['module']}.shared_experts"
        width = self.moe_shared_expert_intermediate_size
        return self.experts(
            index,
            self.n_routed_experts,
            self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            scoring="sigmoid",
            renormalise=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            correction_bias=True,
            num_groups=self.n_group,
            top_groups=self.topk_group,
            shared=self.mlp(index, module=module, width=width, bias=self.mlp_bias),
            **names,
        )

    def activation(self) -> str:
        if self.hidden_act != "relu2":  # The others stand for gated feed-forwards.
            raise Unsupported(f"the mlp_hidden_act {self.hidden_act!r}")
        return self.hidden_act
