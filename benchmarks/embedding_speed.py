"""Texts per second on the CPU, beside sentence-transformers: python benchmarks/embedding_speed.py

Both get the same texts, of 20 to 250 tokens, in one call. They take turns.
"""

import random
import statistics
import sys
import time

from sentence_transformers import SentenceTransformer

import despina
from despina.models.weights.checkpoint import locate

MODEL = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["the", "of", "and", "was", "with", "from", "city", "river", "year", "people"]

rng = random.Random(0)
texts = [" ".join(rng.choices(WORDS, k=rng.randint(18, 248))) for _ in range(256)]
folder = locate(MODEL, with_weights=True, on_progress=lambda _: None)
with despina.LLM(folder, device="cpu") as llm:
    peer = SentenceTransformer(str(folder), device="cpu")
    programs = {"despina": llm.embed, "sentence-transformers": peer.encode}
    rates = {name: [] for name in programs}
    for _ in range(5):
        for name, embed in programs.items():
            began = time.perf_counter()
            embed(texts)
            rates[name].append(len(texts) / (time.perf_counter() - began))
for name, measured in rates.items():
    print(f"{name}: {statistics.median(measured):.0f} texts/s")
