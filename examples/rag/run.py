"""Serves the pipeline, streams the answer to one question, and stops.

python examples/rag/run.py [QUESTION]
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.request import urlopen

from huggingface_hub import hf_hub_download

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
FILES = {"onnx/model.onnx": "embedder/1/model.onnx", "tokenizer.json": "tokenize/1/tokenizer.json"}


def ask(url, question):
    body, source = json.dumps({"question": question}).encode(), None
    with urlopen(f"{url}/models/rag/generate_stream", body) as events:
        for line in filter(bytes.strip, events):
            event = json.loads(line.removeprefix(b"data: "))
            print(event.get("answer") or event.get("error", ""), end="", flush=True)
            source = event.get("source", source)
    print(f"\n\nSource: {source}")


with tempfile.TemporaryDirectory() as folder:
    models = Path(shutil.copytree(Path(__file__).with_name("models"), f"{folder}/models"))
    for name, place in FILES.items():
        (models / place).parent.mkdir(exist_ok=True)
        shutil.copyfile(hf_hub_download(EMBEDDER, name), models / place)
    command = [sys.executable, "-m", "despina", "serve", models]
    command += ["--port=0", "--grpc-port=0", "--metrics-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            banner = (re.search(r"KServe HTTP +(\S+)", line) for line in server.stdout)
            if not (address := next(filter(None, banner), None)):
                sys.exit("The server did not start.")
            ask(address[1], " ".join(sys.argv[1:]) or "How long does the boat trip take?")
        finally:
            server.terminate()
