"""Reading a checkpoint's JSON files."""

import json
import math
from pathlib import Path
from typing import Any

from despina.errors import StartupError


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise StartupError(f"{path} must hold a JSON object. Correct it, or download it again.")
    return content


def read_json_value(path: Path) -> Any:
    try:
        # Given bytes, it detects a byte-order mark.
        return json.loads(path.read_bytes(), object_hook=_with_infinity)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(
            f"{path} is not valid JSON: {error}. Correct it, or download it again."
        ) from None


def _with_infinity(fields: dict[str, Any]) -> Any:
    """JSON has none, so `transformers` 5 writes it as an object."""
    return math.inf if fields == {"__float__": "Infinity"} else fields
