"""New weights for a running model, at the addresses that its graphs and recordings read.

The model is built again from the new checkpoint, so its weights are sharded, fused, quantised and
packed just as at start. Each part is copied over the old one as soon as it is made, and then
dropped, so only about a layer's worth of memory is needed.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from despina.errors import InvalidRequest
from despina.kernels.interface import Norm
from despina.models.config import read_config
from despina.models.layers.block import Block
from despina.models.native import NativeDecoder
from despina.models.sizes import quantization_of
from despina.models.weights.loader import Loader, Part
from despina.models.weights.sources import Part as Ranges
from despina.models.weights.sources import Shape, StoredWeights
from despina.protocol.settings import EngineSettings

_FP16_HEADROOM = 2  # How far a norm's weights may outgrow the gain that the graphs have for them.


class WeightUpdater:
    """Its methods raise `InvalidRequest`, or `StartupError` for a folder that cannot be read."""

    def __init__(self, first: Loader, settings: EngineSettings, dtype: torch.dtype) -> None:
        """`first` has loaded the model. It is not held, since it keeps the files mapped."""
        self._spec, self._backend, self._kept = first.spec, first.backend, first.kept
        self._overrides, self._dtype = settings.hf_overrides, dtype
        rounding = None if first.spec.quantization else quantization_of(first.spec, settings)
        sizes = first.max_seq_len, first.expert_groups, first.stages, first.max_num_tokens
        self._arguments = first.group, rounding, *sizes

    @property
    def tensors(self) -> list[Tensor]:
        """An update writes all of each."""
        return [x for x in dict(_leaves(self._kept, "")).values() if isinstance(x, Tensor)]

    def check(self, folder: Path, on_layer: Callable[[int], None]) -> None:
        """Do all that `load` would, except the writing."""
        if (folder / "config.json").is_file():
            self._check_config(folder)
        weights = _FiniteWeights(folder, self._spec, self._backend.device, self._dtype)
        self._build(weights, on_layer, writes=False)

    def load(self, folder: Path, on_layer: Callable[[int], None]) -> None:
        weights = StoredWeights(folder, self._spec, self._backend.device, self._dtype)
        self._build(weights, on_layer, writes=True)

    def _check_config(self, folder: Path) -> None:
        spec = replace(read_config(folder, self._overrides, "generate"), dtype=self._spec.dtype)
        ours, theirs = (
            dict(_leaves(replace(x, warnings=(), vision=None, max_drafts=0), ""))
            for x in (self._spec, spec)
        )
        if differing := [x for x in ours | theirs if ours.get(x) != theirs.get(x)]:
            raise InvalidRequest(
                f"The config.json in {folder} describes another model, which differs in "
                f"{differing[0].lstrip('.')}. Only the weights can change: restart the server for "
                "anything else."
            )

    def _build(
        self, weights: StoredWeights, on_layer: Callable[[int], None], *, writes: bool
    ) -> None:
        loader = _Reloader(self._spec, weights, self._backend, *self._arguments)
        loader.old_parts, loader.writes = self._kept, writes
        NativeDecoder(loader, on_layer)


class _Reloader(Loader):
    old_parts: list[Any]
    writes: bool

    def keep(self, name: str, part: Part) -> Part:
        old: Part = self.old_parts[len(self.kept)]
        if old is not None and old is not part and any(old is each for each in self.kept):
            raise InvalidRequest(
                f"The new {name} differs from the embeddings, to which the model ties it. Make "
                "the two equal, or leave it out."
            )
        olds, news = (dict(_leaves(each, name)) for each in (old, part))
        for path in olds | news:
            _check_alike(path, olds.get(path), news.get(path), self.backend.dtype)
        for path, new in news.items() if self.writes else ():
            _overwrite(olds[path], new)
        return super().keep(name, old)


class _FiniteWeights(StoredWeights):
    def get(self, name: str, shape: Shape, part: Ranges = ()) -> Tensor:
        return _finite(name, super().get(name, shape, part))

    def floats(self, name: str, shape: Shape) -> Tensor:
        return _finite(name, super().floats(name, shape))


def _finite(name: str, tensor: Tensor) -> Tensor:
    if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise InvalidRequest(
            f"{name} has a value that is not finite in {tensor.dtype}. Check whether the training "
            "has diverged."
        )
    return tensor


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The tensors, norms and plain values in it, by their paths. Functions are left out."""
    if isinstance(value, Tensor | Norm | int | float | str | range):
        yield path, value
        return
    members: dict[Any, Any] = {}
    if isinstance(value, dict):
        members = value
    elif isinstance(value, tuple | list):
        members = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, Block):
        members = vars(value)
    elif is_dataclass(value):
        members = {each.name: getattr(value, each.name) for each in fields(value)}
    for name, member in members.items():
        yield from _leaves(member, f"{path}.{str(name).lstrip('_')}")


def _check_alike(path: str, old: Any, new: Any, dtype: torch.dtype) -> None:
    if isinstance(old, Norm) and isinstance(new, Norm):
        if dtype == torch.float16 and new.gain > _FP16_HEADROOM * old.gain:
            raise InvalidRequest(
                f"The new weights of {path} are so much larger than those at start that float16 "
                "could overflow. Start the server from these weights, or with --dtype bfloat16."
            )
    elif _layout(old) != _layout(new):
        raise InvalidRequest(
            f"The new weights do not fit in the place of the old: {path} would be {_layout(new)}, "
            f"and is {_layout(old)}. Store them as the model's checkpoint does, or restart the "
            "server on them."
        )


def _layout(leaf: Any) -> str:
    return f"{leaf.dtype} {list(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)


def _overwrite(old: Any, new: Any) -> None:
    if isinstance(old, Norm):  # Graphs hold the gain. Both are powers of two, so nothing rounds.
        old.weight.copy_(new.weight * (new.gain / old.gain))
    elif isinstance(old, Tensor):
        old.copy_(new)
