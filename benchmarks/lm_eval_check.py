#!/usr/bin/env python3
"""Score two small tasks with `lm-eval`, through a running server and through `transformers`.

Usage: lm_eval_check.py URL MODEL. It needs `pip install 'lm-eval[api]'`. Serve with
--dtype float32. The exit status is 1 if a score, a text or a log-likelihood differs.
"""

import json
import sys
import tempfile
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

ITEMS = [
    {
        "question": f"{a} {sign} {b} =",
        "choices": [str(right + off) for off in offsets],
        "gold": gold,
    }
    for a in range(4, 12)
    for b, gold, offsets in ((2, 0, (0, 1, 3)), (3, 1, (2, 0, -1)), (4, 2, (5, 1, 0)))
    for sign, right in (("+", a + b), ("*", a * b))
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[gold]}}",
        "generation_kwargs": {"until": ["\n", ".", ","], "max_gen_toks": 3, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def main(url, model):
    backends = {
        "local-completions": f"model={model},base_url={url}/v1/completions,max_retries=1",
        "hf": f"pretrained={model},dtype=float32",
    }
    with tempfile.TemporaryDirectory() as folder:
        (items := Path(folder, "items.jsonl")).write_text("\n".join(map(json.dumps, ITEMS)))
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(items)}}}
        for name, task in TASKS.items():
            shared = {"task": name, "test_split": "test", "doc_to_text": "question"}
            Path(folder, f"{name}.yaml").write_text(json.dumps(task | data | shared))
        manager = TaskManager(include_path=folder, include_defaults=False)
        runs = [
            simple_evaluate(kind, arguments, list(TASKS), device="cpu", task_manager=manager)
            for kind, arguments in backends.items()
        ]
    scores = [
        (x["results"]["choose"]["acc,none"], x["results"]["write"]["exact_match,none"])
        for x in runs
    ]
    texts = [[each["resps"] for each in run["samples"]["write"]] for run in runs]
    ours, theirs = (
        [x[0][0] for each in run["samples"]["choose"] for x in each["resps"]] for run in runs
    )
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(
        f"Scores: {scores}. Same texts: {texts[0] == texts[1]}. Log-likelihoods within {gap:.1e}."
    )
    sys.exit(scores[0] != scores[1] or texts[0] != texts[1] or gap > 1e-3)


if __name__ == "__main__":
    main(*sys.argv[1:])
