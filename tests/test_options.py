"""Each option is declared once, and reaches every interface from there."""

import inspect
import runpy

import pytest
from repositories import ROOT
from surface import STAND_INS, parser_of
from typer.main import get_command
from typer.testing import CliRunner

import despina
from despina import cli
from despina.cluster.config.options import read_engine_options
from despina.cluster.config.tables import read_table
from despina.protocol.options import public_options
from despina.protocol.settings import SETTINGS, EngineSettings


def test_the_tables_in_the_docs_are_current():
    script = runpy.run_path(ROOT / "docs/tables.py")
    pages = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert all(f"<!-- table: {name} -->" in pages for name in script["TABLES"])
    assert script["with_current_tables"](pages) == pages, "Run python docs/tables.py"
    assert script["KEYWORDS"].read_text() == script["typed_keywords"](), "Run python docs/tables.py"


@pytest.mark.parametrize(
    "command", ["", "serve", "vllm serve", "batch", "bench", "init", "check", "slurm", "shims"]
)
def test_help_is_tidy(command):
    shown = CliRunner().invoke(cli._app, [*command.split(), "--help"], env={"COLUMNS": "200"})
    assert shown.exit_code == 0 and "--help" in shown.output
    assert "<bool>" not in shown.output and "[default: (" not in shown.output


@pytest.mark.parametrize("command", STAND_INS)
def test_the_help_of_a_drop_in_command_is_grouped(command):
    assert "\nSecurity:\n" in parser_of(get_command(cli._app), command).format_help()


def test_llm_shows_its_settings_and_is_strict():
    shown = inspect.signature(despina.LLM).parameters
    assert {x.name for x in public_options(EngineSettings)} - shown.keys() == {"lora_modules"}
    with pytest.raises(TypeError, match="Did you mean 'max_seq_len'"):
        despina.LLM("model", max_seqlen=8)
    with pytest.raises(TypeError, match="Did you mean 'tp_size'"):
        despina.LLM("model", tensor_parallel_size=2)
    with pytest.raises(TypeError, match="cpu_sharers"):
        despina.LLM("model", cpu_sharers=2)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("dtype", "int3", "one of auto, bfloat16, float16, float32, not 'int3'."),
        ("dtype", "\udcff", "one of auto,"),
        ("device", None, "auto, cpu, cuda or cuda:N, not None."),
        ("tp_size", True, "from 1 to 4096, not True. Give a whole number."),
        ("max_seq_len", 8.0, "at least 2"),
        ("watchdog_seconds", float("nan"), "from 0 to"),
        ("speculate", 1, "true or false, not 1."),
    ],
)
def test_a_bad_setting_is_named(name, value, message):
    with pytest.raises(despina.StartupError) as caught:
        despina.LLM("model", **{name: value})
    assert str(caught.value).startswith(f"{name} must be {message}")


@pytest.mark.parametrize("modules", [["a"], ["a="], ["=x"], ["a=x", "a=y"], "a=x", [1]])
def test_bad_adapters(modules):
    assert "NAME=PATH" in SETTINGS["lora_modules"].fault(modules, "lora_modules")


def test_yaml_takes_own_names_and_keeps_the_case_of_paths(tmp_path):
    path = tmp_path / "options.yaml"
    path.write_text(
        'tp_size: "2"\ndevice: CUDA:1\nspeculate: "True"\nlora_modules: a=Some/Path\n'
        "hf_overrides: {A: {b: 1}}"
    )
    table = read_table(path)
    expected = {
        "tp_size": 2,
        "device": "cuda:1",
        "speculate": True,
        "lora_modules": ("a=Some/Path",),
        "hf_overrides": {"A": {"b": 1}},
    }
    assert read_engine_options(table).engine == expected and not table.diagnostics
