import pytest
from checkpoints import random_checkpoint, write_sentencepiece_tokenizer


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    folder = random_checkpoint(tmp_path_factory.mktemp("small"), "llama")
    write_sentencepiece_tokenizer(folder)
    return folder
