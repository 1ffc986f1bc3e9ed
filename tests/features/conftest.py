from types import SimpleNamespace

import pytest
from adapters import MODULES, adapted
from checkpoints import random_model, write_bpe_tokenizer


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A random Qwen2 and three adapters, on disk and in `transformers`."""
    folder, model = tmp_path_factory.mktemp("small"), random_model("qwen2", vocab_size=323)
    model.save_pretrained(folder)
    write_bpe_tokenizer(folder, 323)
    configs = {
        "all": {"r": 8, "lora_alpha": 16, "target_modules": MODULES},
        "some": {"r": 4, "lora_alpha": 2, "use_rslora": True, "target_modules": ["v_proj"]},
        "mixed": {
            "r": 12,
            "target_modules": ["k_proj", "up_proj", "down_proj"],
            "rank_pattern": {"up_proj": 3},
            "alpha_pattern": {"layers.1.mlp.down_proj": 30},
        },
    }
    models = {
        name: adapted(model, folder / name, seed, **config)
        for seed, (name, config) in enumerate(configs.items())
    }
    paths = {name: folder / name for name in configs}
    return SimpleNamespace(folder=folder, model=model, adapted=models, adapters=paths)
