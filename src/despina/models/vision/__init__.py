"""Vision towers, which turn an image into prompt embeddings. Every rank has the whole tower."""

from typing import Any

from despina.models.specs.vision import Gemma3Vision, Gemma4Vision, QwenVision, SmolVlmVision
from despina.models.vision.gemma4 import Gemma4Tower
from despina.models.vision.qwen import QwenTower
from despina.models.vision.siglip import Gemma3Tower, SmolVlmTower
from despina.models.vision.tower import Tower, TowerWeights
from despina.models.weights.loader import Loader

_TOWERS: dict[type, Any] = {
    SmolVlmVision: SmolVlmTower,
    Gemma3Vision: Gemma3Tower,
    Gemma4Vision: Gemma4Tower,
    QwenVision: QwenTower,
}


def load_tower(load: Loader) -> Tower:
    spec = load.spec.vision
    assert spec
    tower: Tower = _TOWERS[type(spec)](spec, TowerWeights(load, spec), load.spec.hidden_size)
    return tower
