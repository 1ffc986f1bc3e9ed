"""`despina init`."""

import json
import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from despina.cli.banner import fail
from despina.errors import StartupError

_TEMPLATE = Path(__file__).with_name("template")


def init(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A checkpoint's folder or hub name.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a short model repository to edit: an ensemble around the LLM, and a BLS example."""
    from despina.models.weights.checkpoint import config_of

    try:
        if folder.exists() and any(folder.iterdir()):
            fail(f"{folder} is not empty. Choose a new folder.")
        config_of(model)
        if (local := Path(model).expanduser()).exists():
            model = str(local.absolute())
        shutil.copytree(_TEMPLATE, folder, ignore=shutil.ignore_patterns("__*"), dirs_exist_ok=True)
        for path in folder.glob("*/config.pbtxt"):
            quoted = json.dumps(model, ensure_ascii=False)
            path.write_text(path.read_text().replace('"${checkpoint}"', quoted), "utf-8")
    except StartupError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{folder} cannot be written: {error.strerror}.")
    body = json.dumps({"text_input": "The capital of France is", "max_tokens": 16, "stream": True})
    print(f"Wrote {folder}. Serve it, and try it:\n\n  despina serve {shlex.quote(str(folder))}")
    print(f"  curl localhost:8000/v2/models/ensemble/generate_stream \\\n    -d '{body}'")
