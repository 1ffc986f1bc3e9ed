"""Rewrites the tables of options in these pages from their declarations: python docs/tables.py

Each table follows a line such as `<!-- table: serve -->`. This also rewrites
protocol/keywords.py, through which type checkers see the same declarations.
"""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path

from despina.cli.bench import BenchOptions
from despina.cli.flags import flag_help, flag_options
from despina.cli.serve import ServeOptions
from despina.cli.server_options import ServerOptions
from despina.llm import KEYWORD_SETTINGS
from despina.protocol.generation import Sampling
from despina.protocol.options import Option, public_options
from despina.protocol.settings import SETTINGS, EngineSettings
from despina.repository.llm.signatures import TEXT_SAMPLING, TOKEN_SAMPLING
from despina.text.options import Options

Row = tuple[str, ...]

KEYWORDS = Path(__file__).parents[1] / "src/despina/protocol/keywords.py"


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def default(option: Option) -> str:
    if isinstance(option.default, bool | int | float):
        return str(option.default).lower().removesuffix(".0")
    return option.unset or (f"`{option.default}`" if option.default else "")


def flags(*holders: type) -> list[Row]:
    options = flag_options(*holders)
    groups = [each.group for each in options]
    options.sort(key=lambda each: groups.index(each.group))
    rows = [(f"`{each.flag}`", default(each), flag_help(each)) for each in options]
    return [("Flag", "Default", "Meaning"), *rows]


def spellings() -> list[Row]:
    rows = [("Setting", "In YAML", "In config.pbtxt", "`trtllm-serve`'s flag")]
    for each in SETTINGS.values():
        others = each.yaml, each.pbtxt, each.trtllm_serve
        if any(others):
            setting = (
                f"`{each.flag}`"
                if each.public or each.vllm
                else f"{each.help} Default: {default(each)}."
            )
            rows.append((setting, *(code(names.split()) for names in others)))
    return rows


def sampling() -> list[Row]:
    rows = [("Option", "Default", "Range", "Meaning")]
    for each in public_options(Sampling) + public_options(Options):
        limit = each.limit.words.replace("**", "^") if each.limit else ""
        rows.append((f"`{each.name}`", default(each), limit, each.description.replace("**", "^")))
    return rows


def tensors() -> list[Row]:
    return [("Option", "`tensorrt_llm`", "Text models")] + [
        (
            f"`{option.name}`",
            *(
                code(x for x in inputs if inputs[x] is option)
                for inputs in (TOKEN_SAMPLING, TEXT_SAMPLING)
            ),
        )
        for option in dict.fromkeys(TEXT_SAMPLING.values())
    ]


TABLES = {
    "serve": flags(ServeOptions, EngineSettings, ServerOptions),
    "bench": flags(BenchOptions),
    "spellings": spellings(),
    "sampling": sampling(),
    "tensors": tensors(),
}


def with_current_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        head, *rows = (f"| {' | '.join(row)} |\n".replace("  ", " ") for row in TABLES[found[2]])
        return "".join([found[1], head, "|-" * len(TABLES[found[2]][0]) + "|\n", *rows])

    return re.sub(r"^(<!-- table: (\w+) -->\n)(?:\|.*\n)*", table, page, flags=re.M)


def typed_keywords() -> str:
    classes = {
        "SettingKeywords": {name: each.type for name, each in KEYWORD_SETTINGS.items()},
        "SamplingKeywords": {each.name: each.type | None for each in public_options(Sampling)},
    }
    lines = ['"""The declared options, for type checkers. docs/tables.py writes this file."""', ""]
    lines += ["# ruff: noqa", "# fmt: off", "from typing import *"]
    for name, types in classes.items():
        lines += ["", "", f"class {name}(TypedDict, total=False):"]
        lines += [f"    {key}: {inspect.formatannotation(x)}" for key, x in types.items()]
    return "\n".join(lines).replace("typing.", "") + "\n"


if __name__ == "__main__":
    KEYWORDS.write_text(typed_keywords())
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(with_current_tables(path.read_text()))
