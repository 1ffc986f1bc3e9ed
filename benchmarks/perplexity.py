#!/usr/bin/env python3
"""What each quantisation costs in perplexity. Usage: perplexity.py [MODEL [TEXT_FILE]].

The text is by default the help topics that come with Python, cut into windows of 512 tokens.
"""

import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

import despina

WINDOW, WINDOWS = 512, 12
MODES = [
    {},
    *({"quantization": kind} for kind in ("int8", "fp8", "int4")),
    {"kv_cache_dtype": "fp8"},
]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", path: str = "") -> None:
    text = Path(path).read_text() if path else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(model).backend_tokenizer.encode(text).ids
    stride = (len(tokens) - WINDOW) // WINDOWS
    windows = [tokens[index * stride :][:WINDOW] for index in range(WINDOWS)]
    for mode in MODES:
        with despina.LLM(model, show_progress=False, **mode) as llm:
            scored = llm.generate(windows, max_tokens=1, prompt_logprobs=0)
        values = [each.value for window in scored for each in window.prompt_logprobs]
        print(mode or "as stored", f"{math.exp(-sum(values) / len(values)):.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
