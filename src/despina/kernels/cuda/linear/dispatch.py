"""Which kernel multiplies a weight, by its format and the number of rows."""

from dataclasses import replace

import torch
from torch import Tensor

from despina.kernels.cuda import epilogues
from despina.kernels.cuda.epilogues import Epilogue
from despina.kernels.cuda.launch import Launcher
from despina.kernels.cuda.linear import fp8, gemm, gemm_hopper, gemv, tiles, tiles_hopper
from despina.kernels.cuda.linear.packed import Packed, unpack
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.cuda.linear.tiles_hopper import HopperTile
from despina.kernels.cuda.residual import RowScale
from despina.kernels.interface import Projection


class Dispatcher:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self.has_unpacked = False  # Whether any step has dequantised a weight for cuBLAS.

    def tile(self, M: int, N: int, K: int) -> Tile | None:
        """None leaves a GEMM of 16-bit weights to cuBLAS."""
        choose = (
            tiles.choose_deterministic_tile
            if self._launch.policy.deterministic
            else tiles.choose_tile
        )
        return choose(self._launch.card, M, N, K)

    def _gemv_tile(self, M: int, N: int, K: int) -> Tile | None:
        may_use = M == 1 and not self._launch.policy.deterministic
        return tiles.choose_gemv_tile(self._launch.card, N, K) if may_use else None

    def _hopper_tile(self, M: int, N: int, K: int, block_k: int | None) -> HopperTile | None:
        deterministic = self._launch.policy.deterministic
        return tiles_hopper.choose_hopper_tile(self._launch.card, M, N, K, block_k, deterministic)

    def project(
        self, x: Tensor, scale: RowScale | None, projection: Projection, epilogue: Epilogue
    ) -> None:
        shape = len(x), projection.out_features, projection.in_features
        if projection.low_rank:
            result = self.multiply(x, projection, x.new_empty(len(x), projection.out_features))
            gemm.apply_epilogue(self._launch, result, scale, projection.bias, epilogue)
        elif isinstance(projection, Packed):
            self._project_packed(x, scale, projection, epilogue)
        elif one_row := self._gemv_tile(*shape):
            gemv.matvec(self._launch, x, scale, projection, epilogue, one_row)
        elif hopper := self._hopper_tile(*shape, None):
            self._project_hopper(x, scale, projection, epilogue, hopper)
        elif tile := self.tile(*shape):
            gemm.matmul(self._launch, x, scale, projection, epilogue, tile)
        else:
            result = torch.mm(x, projection.weight.T)
            gemm.apply_epilogue(self._launch, result, scale, projection.bias, epilogue)

    def _project_packed(
        self, x: Tensor, scale: RowScale | None, weight: Packed, epilogue: Epilogue
    ) -> None:
        launch, card = self._launch, self._launch.card
        shape = len(x), weight.out_features, x.shape[1]
        if weight.order is not None:
            x = x.index_select(1, weight.order)
        deterministic = self._launch.policy.deterministic
        may_quantise = weight.takes_fp8 and weight.groups is None and not deterministic
        if may_quantise and tiles.quantises_activations(card, len(x)):
            x, scale = fp8.quantise_rows(launch, x, scale, weight.weight.shape[1])
            if tile := tiles.choose_fp8_tile(card, *shape):
                gemm.matmul(launch, x, scale, weight, epilogue, tile)
            else:
                result = fp8.matmul(launch, x, weight.weight.view(x.dtype))
                gemm.apply_epilogue(
                    launch, result, scale, weight.bias, epilogue, w_scales=weight.w_scales
                )
        elif hopper := self._hopper_tile(*shape, weight.block_k):
            self._project_hopper(x, scale, weight, epilogue, hopper)
        elif tile := tiles.choose_packed_tile(
            card, *shape, weight.block_k, weight.slabs, deterministic
        ):
            gemm.matmul(launch, x, scale, weight, epilogue, tile)
        else:
            self.has_unpacked = True
            self.project(x, scale, unpack(launch, weight, x.dtype), epilogue)

    def _project_hopper(
        self,
        x: Tensor,
        scale: RowScale | None,
        weight: Projection,
        epilogue: Epilogue,
        tile: HopperTile,
    ) -> None:
        if tile.split_k == 1:
            gemm_hopper.matmul(self._launch, x, scale, weight, epilogue, tile)
        else:
            partials = x.new_empty(tile.split_k, len(x), weight.out_features)
            bare = replace(weight, bias=None)
            gemm_hopper.matmul(self._launch, x, None, bare, epilogues.store(partials), tile)
            gemm.apply_epilogue(self._launch, partials, scale, weight.bias, epilogue)

    def multiply(self, x: Tensor, projection: Projection, out: Tensor) -> Tensor:
        """x @ weight.T, plus the LoRA term if there is one, without the bias."""
        shape = len(x), projection.out_features, projection.in_features
        low_rank = projection.low_rank  # With LoRA, cuBLAS saves compiling a kernel for each size.
        if isinstance(projection, Packed) or (not low_rank and self.tile(*shape)):
            bare = replace(projection, bias=None, low_rank=None)
            self.project(x, None, bare, epilogues.store(out))
        elif out.dtype == x.dtype:
            torch.mm(x, projection.weight.T, out=out)
        else:
            torch.mm(x, projection.weight.T, out_dtype=out.dtype, out=out)
        return low_rank.add(x, out) if low_rank else out
