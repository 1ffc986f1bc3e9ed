"""The wheel, installed outside the checkout, serves a model."""

import subprocess
import sys
import sysconfig
import zipfile

from checkpoints import SMOLLM
from clients import text
from expected import CAPITAL
from repositories import ROOT
from servers import running_server, web


def test_the_wheel_serves(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("despina-*.whl")
    packed = zipfile.ZipFile(wheel).namelist()
    sources = [x for x in (ROOT / "src").rglob("*") if x.is_file() and "__pycache__" not in x.parts]
    assert {str(each.relative_to(ROOT / "src")) for each in sources} <= set(packed)
    assert any(name.endswith("licenses/LICENSE") for name in packed)

    # The new environment borrows this one's dependencies, but not its link to the checkout.
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wheel], check=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    found = subprocess.check_output([python, "-c", "import despina; print(despina.__file__)"])
    assert found.decode().startswith(str(site))
    program = [python.with_name("despina"), "serve"]
    with running_server(SMOLLM, "--max-seq-len=256", program=program) as server:
        assert text(server, "openai", CAPITAL, 2) == " Paris."
        assert "<title>despina</title>" in web.get(server.url).text
