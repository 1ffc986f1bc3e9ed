"""The fast samplers draw the same tokens as the reference."""

import numpy as np
import pytest
import torch
from kernel_cases import ON_GPU, cuda_backend

from despina.kernels.cpu import CpuBackend, unavailable_reason
from despina.kernels.reference import ReferenceBackend
from despina.kernels.sampling import RULE, SETTINGS, SamplingState

HISTORY = 20
FILTERS = [
    {"temperature": 0},
    {},
    {"temperature": 1e-30},
    {"temperature": 0.3, "top_p": 0.95},
    {"temperature": 50, "top_k": 4},
    {"temperature": 1e6, "top_p": 0.501},
    {"top_k": 1},
    {"top_p": 1e-9},
    {"top_p": 0.3},
    {"min_p": 0.2},
    {"min_p": 1},
    {"temperature": 1.5, "top_k": 6, "top_p": 0.7, "min_p": 0.05},
]


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    if request.param == "cuda":
        return cuda_backend()
    if reason := unavailable_reason():
        pytest.skip(reason)
    return CpuBackend()


def assert_same_draws(backend, logits, rules=None, **options):
    if backend.name == "cuda" and not ON_GPU:  # The interpreter takes a tenth of a second a row.
        logits = logits[:: -(-len(logits) // 2)]
    rows, vocab_size = logits.shape
    random = np.random.default_rng(1)
    settings = np.zeros(rows, SETTINGS)
    settings["seed"] = random.integers(0, 2**64, rows, np.uint64)
    for name, value in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1} | options).items():
        settings[name] = value
    slots = torch.from_numpy(random.permutation(rows)).int()
    positions = torch.from_numpy(random.integers(HISTORY // 2, HISTORY, rows)).int()
    history = torch.from_numpy(random.integers(0, vocab_size, (rows, HISTORY))).int()
    results = []
    for each in (backend, ReferenceBackend()):
        stored = None if rules is None else rules.to(each.device)
        settings["rules_address"] = 0 if rules is None else stored.data_ptr()
        words = torch.from_numpy(settings.view(np.int32)).view(rows, -1)
        words, *inputs = (
            tensor.to(each.device, copy=True).contiguous()
            for tensor in (words, logits, slots, positions, history)
        )
        chosen = each.sample(*inputs, SamplingState(words, [stored] * rows))
        results.append((chosen.dtype, chosen.tolist(), inputs[-1].tolist()))
    assert results[0] == results[1]


def normal(rows, vocab_size):
    return torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize(("rows", "vocab_size"), [(100, 7), (100, 300), (6, 32001)])
@pytest.mark.parametrize("spread", [0.01, 4])
def test_flat_and_peaked_logits(backend, options, rows, vocab_size, spread):
    assert_same_draws(backend, normal(rows, vocab_size) * spread - 3, **options)


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_ties_stay_or_go_together(backend, options):
    assert_same_draws(backend, normal(100, 41).round(), **options)
    assert_same_draws(backend, torch.zeros(20, 41), **options)


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite(backend, options, odd):
    logits = normal(40, 37)
    logits[logits > torch.linspace(-4, 3, 40)[:, None]] = odd  # From all of a row to none.
    assert_same_draws(backend, logits, **options)


@pytest.mark.parametrize("top_k", [50, 5000, 32000])
def test_wide_top_k(backend, top_k):
    assert_same_draws(backend, normal(12, 32001), temperature=5, top_k=top_k, top_p=0.9)


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3}, {"presence_penalty": 2}, {"frequency_penalty": -1}]
)
def test_penalties(backend, penalty):
    assert_same_draws(backend, normal(50, 20), prompt_len=4, **penalty)


def test_rules(backend):
    rules = [(3, 2.5, 15, 0, 0), (2, -np.inf, 100, 0, 0), (1, 50, 100, 1, 20), (0, 99, 100, 2, 21)]
    words = np.concatenate([np.array(rules, RULE).view(np.int32), np.array([0, 1, 2], np.int32)])
    assert_same_draws(
        backend, normal(200, 4), torch.from_numpy(words), num_rules=4, longest_prefix=2
    )


@pytest.mark.parametrize("vocab_size", [7, 64, 4099])
def test_a_bitmask_bans_tokens_in_its_own_rows(backend, vocab_size):
    logits, rows = normal(4, vocab_size), torch.tensor([3, 0], dtype=torch.int32)
    bits = np.random.default_rng(0).random((2, -(-vocab_size // 32) * 32)) < 0.5
    words = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little").view(np.int32))
    masked, *given = (each.to(backend.device, copy=True) for each in (logits, rows, words))
    backend.apply_bitmask(masked, *given)
    logits[rows] = logits[rows].where(torch.from_numpy(bits[:, :vocab_size]), -torch.inf)
    assert torch.equal(masked.cpu(), logits)
