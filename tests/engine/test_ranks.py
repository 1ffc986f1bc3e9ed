"""What the ranks of an engine may assume of each other."""

import torch

from despina.engine.startup import Startup
from despina.models.group import Group
from despina.protocol.generation import GenerateRequest, Sampling
from despina.protocol.settings import EngineSettings


def test_a_collective_follows_each_steps_last_write_to_the_cache(tiny_checkpoint):
    """Or a fetch could take a cancelled prompt's blocks while another rank still writes to them."""
    seen = []

    class Watching(Group):
        alone = False

        def all_reduce(self, part):
            seen[:] = [cache.clone()]
            return part

    cache, limits = torch.zeros(0), {"max_num_tokens": 16, "max_seq_len": 64, "max_batch_size": 2}
    startup = Startup(tiny_checkpoint, EngineSettings(device="cpu", kv_cache_tokens=128, **limits))
    engine = startup.engine(startup.runner(Watching()))
    cache = startup.site().memory.cache
    engine.submit(0, 0, GenerateRequest([*range(50, 100)], Sampling(max_tokens=2)))
    while engine.advance() is not None:
        assert torch.equal(seen[0], cache)
