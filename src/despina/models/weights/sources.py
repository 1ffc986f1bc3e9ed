"""Where a model's tensors come from: safetensors files, or a random generator."""

from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from despina.errors import StartupError
from despina.kernels.quantised import Quantised
from despina.models.weights.checkpoint import weight_files
from despina.models.weights.quantised_formats import read_quantised
from despina.models.weights.quantization_config import QuantizationConfig

Shape = tuple[int, ...]
Part = tuple[range, ...]

_SCALES = "scales", "weight_scale", "weight_scale_inv"


class Weights(Protocol):
    def get(self, name: str, shape: Shape, part: Part = ()) -> Tensor:
        """The named tensor, on the device and in the precision that the model runs with.

        Only `part` is read: a range for each of the first dimensions.
        """

    def quantised(self, module: str, shape: Shape) -> Quantised | None:
        """All of the module's weight, if it is stored so."""


class StoredWeights:
    def __init__(
        self,
        folder: Path,
        quantization: QuantizationConfig | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._folder, self._quantization, self._device, self._dtype = (
            folder,
            quantization,
            device,
            dtype,
        )
        self._files: dict[str, safe_open] = {}  # By tensor name.
        for path in weight_files(folder):
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{path} cannot be read ({error}). Download it again; in a git clone, run "
                    "`git lfs pull`."
                ) from None
            self._files |= dict.fromkeys(file.keys(), file)

    def get(self, name: str, shape: Shape, part: Part = ()) -> Tensor:
        if name not in self._files:
            raise StartupError(
                f"The weights in {self._folder} lack {name}. Check that they match config.json."
            )
        tensor: Tensor = self._files[name].get_tensor(name)  # Mapped, and not yet read.
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise StartupError(
                f"{name} in {self._folder} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"implies floats of shape {list(shape)}. Check that they belong together."
            )
        wanted = tensor[tuple(slice(each.start, each.stop) for each in part)]
        return wanted.to(self._device).to(self._dtype)

    def quantised(self, module: str, shape: Shape) -> Quantised | None:
        def read(suffix: str) -> Tensor | None:
            file = self._files.get(name := f"{module}.{suffix}")
            return file.get_tensor(name).to(self._device) if file else None

        if not self._quantization or not any(f"{module}.{each}" in self._files for each in _SCALES):
            return None
        try:
            return read_quantised(read, self._quantization, *shape)
        except ValueError as error:
            raise StartupError(
                f"{module} in {self._folder} cannot be read: {error}. Check that the weights "
                "match config.json."
            ) from None


class DummyWeights:
    """As large as those of a model before training, so that activations are ordinary numbers."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def get(self, name: str, shape: Shape, part: Part = ()) -> Tensor:
        shape = (*map(len, part), *shape[len(part) :])
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        return tensor.normal_(0, 0.02, generator=self._generator)

    def quantised(self, module: str, shape: Shape) -> Quantised | None:
        return None
