"""Where a model's tensors come from: safetensors files, or a random generator."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from despina.errors import StartupError
from despina.kernels.quantised import Quantised
from despina.models.specs import ModelSpec
from despina.models.specs.experts import mixtures_of
from despina.models.weights.checkpoint import PICKLED, weight_files
from despina.models.weights.quantised_formats import read_quantised

Shape = tuple[int, ...]
Part = tuple[range, ...]

_TEXT_MODEL = re.compile(r"^(model\.)?(language_model\.|text_model\.)?(model\.|backbone\.)?")
# What tools store beside the weights, and no result here depends on.
_UNNEEDED = re.compile(
    r".*\.(inv_freq|weight_shape|g_idx|(input|output|q|k|v|kv)_(global_scale|scale|zero_point))"
)
_SCALES = "scales", "weight_scale", "weight_scale_inv"


class Weights(Protocol):
    """Names leave out the prefix of the text model, which differs among checkpoints."""

    def get(self, name: str, shape: Shape, part: Part = ()) -> Tensor:
        """The named tensor, on the device and in the precision that the model runs with.

        Only `part` is read: a range for each of the first dimensions.
        """

    def floats(self, name: str, shape: Shape) -> Tensor:
        """The same in fp32, with all the precision that it is stored in."""

    def integers(self, name: str, shape: Shape) -> Tensor:
        """int64."""

    def has(self, name: str, shape: Shape | None = None) -> bool: ...

    def quantised(self, module: str, shape: Shape, expert: int | None = None) -> Quantised | None:
        """All of the module's weight, if it is stored so. Or one expert's, of a tensor of many."""

    def tables(self, embedding: str, *, tied: bool) -> tuple[str, str]:
        """The modules to read the embedding table and the output head from."""

    def unused(self) -> list[str]:
        """The layers' tensors that have not been read."""


class StoredWeights:
    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        *,
        may_be_pickled: bool = False,
    ) -> None:
        self._folder, self._quantization = folder, spec.quantization
        self._device, self._dtype = device, dtype
        self._stored: dict[str, Callable[[], Tensor]] = {}
        self._used: set[str] = set()
        for path in weight_files(folder, may_be_pickled=may_be_pickled):
            try:
                names, read = _opened(path)
            except (SafetensorError, OSError, UnpicklingError, RuntimeError) as error:
                raise StartupError(
                    f"{path} cannot be read ({error}). Download it again; in a git clone, run "
                    "`git lfs pull`."
                ) from None
            self._stored |= {_published(name, spec): partial(read, name) for name in names}

    def mapped(self, name: str) -> Tensor | None:
        """As it is stored, and not yet read from the disk."""
        if name not in self._stored:
            return None
        self._used.add(name)
        return self._stored[name]()

    def get(self, name: str, shape: Shape, part: Part = ()) -> Tensor:
        wanted = self._checked(name, shape)[tuple(slice(each.start, each.stop) for each in part)]
        return wanted.to(self._device).to(self._dtype)

    def floats(self, name: str, shape: Shape) -> Tensor:
        return self._checked(name, shape).to(self._device, torch.float32)

    def integers(self, name: str, shape: Shape) -> Tensor:
        if (tensor := self.mapped(name)) is None or tensor.shape != shape:
            raise StartupError(f"The weights in {self._folder} lack {name} of shape {list(shape)}.")
        return tensor.to(self._device, torch.int64)

    def has(self, name: str, shape: Shape | None = None) -> bool:
        return (tensor := self.mapped(name)) is not None and shape in (None, tensor.shape)

    def _checked(self, name: str, shape: Shape) -> Tensor:
        if (tensor := self.mapped(name)) is None:
            raise StartupError(
                f"The weights in {self._folder} lack {name}. Check that they match config.json."
            )
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise StartupError(
                f"{name} in {self._folder} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"implies floats of shape {list(shape)}. Check that they belong together."
            )
        return tensor

    def quantised(self, module: str, shape: Shape, expert: int | None = None) -> Quantised | None:
        def name(suffix: str) -> str:
            if expert is None:
                return f"{module}.{suffix}"
            return f"{module}_{suffix}".replace("_weight", "")  # Such as down_proj_scale_inv.

        def read(suffix: str) -> Tensor | None:
            if (tensor := self.mapped(name(suffix))) is None:
                return None
            return (tensor if expert is None else tensor[expert]).to(self._device)

        if not self._quantization or not any(name(each) in self._stored for each in _SCALES):
            return None
        try:
            return read_quantised(read, self._quantization, *shape)
        except ValueError as error:
            raise StartupError(
                f"{module} in {self._folder} cannot be read: {error}. Check that the weights "
                "match config.json."
            ) from None

    def tables(self, embedding: str, *, tied: bool) -> tuple[str, str]:
        """As in `transformers`, either of a tied pair stands for both, unless they differ."""
        table, head = self.mapped(f"{embedding}.weight"), self.mapped("lm_head.weight")
        if not tied:
            return embedding, "lm_head"
        if table is None and head is not None:
            return "lm_head", "lm_head"
        if table is None or head is None or torch.equal(table, head.to(table.dtype)):
            return embedding, embedding
        return embedding, "lm_head"

    def largest_kv_scale(self) -> float:
        scales = (self.mapped(x) for x in self._stored if x.endswith(("k_scale", "v_scale")))
        return max((float(each.max()) for each in scales if each is not None), default=1.0)

    def unused(self) -> list[str]:
        def matters(name: str) -> bool:
            if name.endswith(".bias"):  # GPTQ's tools write zeros where a model has no bias.
                return bool((bias := self.mapped(name)) is not None and bias.any())
            return not _UNNEEDED.fullmatch(name)

        unread = (name for name in self._stored if name not in self._used)
        return [name for name in unread if name.startswith("layers.") and matters(name)]


def _opened(path: Path) -> tuple[Iterable[str], Callable[[str], Tensor]]:
    """The file's names, and a function that maps one's tensor into memory."""
    if path.name == PICKLED:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
        return tensors, tensors.__getitem__
    file = safe_open(path, "pt")
    return file.keys(), file.get_tensor


def _published(name: str, spec: ModelSpec) -> str:
    for changed, original in spec.renames:
        name = name.replace(changed, original)
    return _TEXT_MODEL.sub("", name)


class DummyWeights:
    """As large as those of a model before training, so that activations are ordinary numbers."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def get(self, name: str, shape: Shape, part: Part = ()) -> Tensor:
        shape = (*map(len, part), *shape[len(part) :])
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        if ("norm" in name and name.endswith(".weight")) or name.endswith(("scale", "scalar")):
            return tensor.fill_(1)
        return tensor.normal_(0, 0.02, generator=self._generator)

    def floats(self, name: str, shape: Shape) -> Tensor:
        return self.get(name, shape).float()

    def integers(self, name: str, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self._device)

    def has(self, name: str, shape: Shape | None = None) -> bool:
        return False

    def quantised(self, module: str, shape: Shape, expert: int | None = None) -> Quantised | None:
        return None

    def tables(self, embedding: str, *, tied: bool) -> tuple[str, str]:
        return embedding, embedding if tied else "lm_head"

    def unused(self) -> list[str]:
        return []


def spread_over_experts(spec: ModelSpec) -> ModelSpec:
    """For random weights, whose attention makes all of a sequence's rows alike within a few layers.

    They would then go to the same few experts. So in a mixture the embeddings outweigh the rest.
    """
    factor = 256 if any(mixtures_of(spec)) else 1
    return replace(spec, embedding_scale=spec.embedding_scale * factor)
