import pytest

from despina.bench.prompts import random_prompts


@pytest.mark.parametrize("as_ids", [True, False])
def test_a_seed_repeats_all_of_a_prompt_but_its_start(as_ids):
    def run(seed):
        prompts = random_prompts([40] * 20, as_ids=as_ids, seed=seed)
        return [prompt if as_ids else prompt.split() for prompt in prompts]

    first, again, other = run(1), run(1), run(2)
    assert {len(prompt) for prompt in first} == {40}
    assert [p[6:] for p in first] == [p[6:] for p in again] != [p[6:] for p in other]
    assert len({tuple(prompt[:6]) for prompt in first + again}) == 40
