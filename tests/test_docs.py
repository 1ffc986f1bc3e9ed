"""The examples in the README and in docs/ work, on a small model and on free ports."""

import json
import re
import shlex
import subprocess
import sys
import textwrap

import kubernetes_validate
import pytest
import trustme
import yaml
from adapters import adapted
from checkpoints import SMOLLM, random_model, write_bpe_tokenizer
from repositories import ROOT
from servers import despina, running_server, started_server, web

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SERVING = "serve", "tritonserver", "vllm"


def blocks(language):
    pattern = re.compile(rf"^ *```{language}\n(.*?)^ *```", re.M | re.S)
    return [textwrap.dedent(x) for page in PAGES for x in pattern.findall(page.read_text())]


COMMANDS = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]


def starting(*words):
    return [line for line in COMMANDS if re.match(rf"(\w+=\S+ )?({'|'.join(words)})\b", line)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the files that the examples name."""
    made = tmp_path_factory.mktemp("docs")
    (model := random_model("qwen2")).save_pretrained(made / "model")
    write_bpe_tokenizer(made / "model", 320)
    adapted(model, made / "adapter", 0, target_modules=["q_proj"])
    assert despina("init", made / "model", made / "models").returncode == 0
    (cluster,) = blocks("yaml")
    (made / "cluster.yaml").write_text(yaml.dump(yaml.safe_load(cluster) | {"model": "./model"}))
    issued = trustme.CA().issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(made / "server.pem")
    issued.private_key_pem.write_to_path(made / "server.key")
    return made


def pointed_at(server, example):
    example = re.sub(r"(localhost|127\.0\.0\.1):8000", server.http, example)
    return example.replace("127.0.0.1:8001", server.grpc)


@pytest.mark.parametrize("example", blocks("python"), ids=range(len(blocks("python"))))
def test_python(smollm_server, example, capsys):
    exec(pointed_at(smollm_server, example), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("line", [x for x in starting("curl") if "/audio/" not in x])
def test_curl(smollm_server, line):
    """tests/media runs the one for speech."""
    command = [*shlex.split(pointed_at(smollm_server, line)), "--fail"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("line", starting("despina bench"))
def test_bench(smollm_server, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brief = "--sweep-seconds=0.1" if "--sweep" in line else "--requests=16"
    line = re.sub(
        r"-ms (\d+)", r"-ms \g<1>00", pointed_at(smollm_server, line)
    )  # Two cores are slow.
    done = despina(*shlex.split(line)[1:], brief, "--prompt-tokens=2", "--output-tokens=2")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("line", [x for x in starting("despina") if " bench " not in x])
def test_commands(folder, line, monkeypatch):
    monkeypatch.chdir(folder)
    line = re.sub(rf"MODEL|{SMOLLM}", "./model", line.replace("[FLAGS]", "").partition(">")[0])
    before, _, after = line.partition("despina ")
    command, *arguments = shlex.split(after, comments=True)
    if command in SERVING:
        variables = dict(each.split("=") for each in before.split())
        with running_server(*arguments, command=command, env=variables) as running:
            assert running.http and "Traceback" not in running.output()
    else:
        assert despina(command, *arguments).returncode == 0


def test_the_other_commands_name_what_exists():
    """These install, or need a GPU or Slurm."""
    assert set(COMMANDS) == {
        *starting("curl", "despina", "make", "pip install", "python", "sbatch")
    }
    for line in starting("make"):
        subprocess.run(["make", "--dry-run", line.split()[1]], cwd=ROOT, check=True)
    for line in starting("python"):
        subprocess.run([sys.executable, "-m", "ast", ROOT / line.split()[1]], check=True)


def test_links_and_flags():
    source = "".join(each.read_text() for each in (ROOT / "src").rglob("*.py")).replace("_", "-")
    source += "".join(each.read_text() for each in (ROOT / "benchmarks").glob("*.py"))
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
        for flag in re.findall(r"`--([\w-]+)`", page.read_text()):
            assert flag.replace("_", "-") in source, (page, flag)


def test_the_kubernetes_example(folder):
    deployment, service = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    for manifest in (deployment, service):
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    command, _, *flags = (each.replace("0.0.0.0", "127.0.0.1") for each in container["args"])
    flags[flags.index("--device=cuda")] = "--device=cpu"
    variables = {each["name"]: "secret" for each in container["env"]}
    with started_server(folder / "model", *flags, command=command, env=variables) as server:
        server.wait_for_output("Status page")
        url = re.search(r"Status page +(\S+?)/\\n", server.output())[1]
        for probe in ("startup", "readiness", "liveness"):
            assert web.get(url + container[f"{probe}Probe"]["httpGet"]["path"]).status_code == 200
        assert web.get(f"{url}/v2").status_code == 401
