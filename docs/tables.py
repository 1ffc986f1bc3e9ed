"""Rewrites the tables of options in these pages from their declarations: python docs/tables.py

Each table follows a line such as `<!-- table: serve -->`.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from despina.cli.bench import BenchOptions
from despina.cli.serve import ServeOptions
from despina.cli.server_options import ServerOptions
from despina.protocol.generation import Sampling
from despina.protocol.options import Option, public_options
from despina.protocol.settings import SETTINGS, EngineSettings
from despina.repository.llm.signatures import TEXT_SAMPLING, TOKEN_SAMPLING
from despina.text.options import Options

Row = tuple[str, ...]


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def default(option: Option) -> str:
    if isinstance(option.default, bool | int | float):
        return str(option.default).lower().removesuffix(".0")
    return option.unset or (f"`{option.default}`" if option.default else "")


def flags(*holders: type) -> list[Row]:
    options = [each for holder in holders for each in public_options(holder)]
    groups = [each.group for each in options]
    options.sort(key=lambda each: groups.index(each.group))
    rows = [(f"`{each.flag}`", default(each), each.description) for each in options]
    return [("Flag", "Default", "Meaning"), *rows]


def spellings() -> list[Row]:
    rows = [("Setting", "In YAML", "In config.pbtxt", "`trtllm-serve`'s flag")]
    for each in SETTINGS.values():
        others = each.yaml, each.pbtxt, each.trtllm_serve
        if any(others):
            setting = f"`{each.flag}`" if each.public else f"{each.help} Default: {default(each)}."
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


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(with_current_tables(path.read_text()))
