"""The KV cache's share of a GPU, on a stand-in for an 80 GiB card that holds 16 GiB of weights."""

import pytest
import torch

from despina import StartupError
from despina.engine import sizing
from despina.engine.cache.groups import CacheGroups
from despina.models.sizes import GIB
from despina.protocol.settings import EngineSettings

GPU, BLOCK_BYTES = torch.device("cuda", 0), 2**21
GROUPS = CacheGroups(block_size=16, max_num_tokens=8192)


def cache_gib(monkeypatch, free_gib=63, **given):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 16 * GIB)
    settings, limits = EngineSettings(**given), sizing.Limits(8192, 512, 8192)
    free = sizing.free_memory(GPU, settings)
    blocks = sizing.size_cache(settings, limits, GPU, GROUPS, BLOCK_BYTES, free)
    return round(blocks * BLOCK_BYTES / GIB, 1)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"gpu_memory_fraction": 0.5}, 63 / 2),
        ({"gpu_memory_utilization": 0.5}, 40 - 16 - 1 - 2),
        ({"gpu_memory_utilization": 0.9, "free_gib": 30}, 30 - 2),
        ({"gpu_memory_utilization": 0.9, "gpu_bytes": 27 * GIB}, 9),
        ({"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": 40 * GIB}, 40),
    ],
)
def test_each_share_keeps_its_own_meaning(monkeypatch, given, expected):
    assert cache_gib(monkeypatch, **given) == expected


def test_a_share_that_the_weights_fill(monkeypatch):
    with pytest.raises(StartupError, match=r"within --gpu-memory-utilization 0\.2\."):
        cache_gib(monkeypatch, gpu_memory_utilization=0.2)
