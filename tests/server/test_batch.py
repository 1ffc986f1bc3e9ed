"""`despina batch`, and the files that it reads and resumes."""

import json
import signal
import subprocess

import pytest
from servers import DESPINA, despina, wait_until, web

from despina import StartupError
from despina.batch.files import read_lines, resume


def line(name, url="/v1/completions", **body):
    request = {"custom_id": name, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def test_bad_lines_fail_alone_and_a_stopped_run_resumes(tiny_checkpoint, tiny_server, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "temperature": 0}
    bad = {
        "cold": (line("cold", prompt="a", temperature=-1), "temperature must be"),
        "lost": (line("lost", "/v1/nothing"), "no such route"),
        "away": (line("away", "http://127.0.0.1:1/v1/completions"), "Give a route"),
        "stream": (line("stream", prompt="a", stream=True), "cannot stream"),
        None: ('{"custom_id": "torn', "Line 6 is not valid"),
    }
    slow = [line(f"{n}", prompt=f"{n}", max_tokens=60, ignore_eos=True) for n in range(12)]
    lines = [line("chat", "/v1/chat/completions", **chat), *(x for x, _ in bad.values()), *slow]
    lines.append(line("responses", "/v1/responses", input="Hi", max_output_tokens=16))
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))
    words = [
        "batch",
        tiny_checkpoint,
        "-i",
        source,
        "-o",
        target,
        "--max-num-seqs=1",
        "--device=cpu",
    ]
    with subprocess.Popen([*DESPINA, *words], stderr=subprocess.PIPE, text=True) as first:
        wait_until(lambda: target.exists() and b'"custom_id":"0"' in target.read_bytes(), 280)
        first.terminate()
        assert "Run this again for the other" in first.communicate()[1]
    assert first.returncode == 128 + signal.SIGTERM
    kept = [each for each in target.read_text().split("\n") if each.endswith('"error":null}')]
    with target.open("a") as file:
        file.write('{"id":"batch_req_12')

    second = despina(*words)
    assert second.returncode == 0 and "has 14 answers and 5 failures." in second.stderr
    written = target.read_text().split("\n")[:-1]
    assert len(written) == len(lines) and kept and written[: len(kept)] == kept
    results = {each["custom_id"]: each for each in map(json.loads, written)}
    for name, (_, message) in bad.items():
        assert message in results[name]["error"]["message"]
    assert results["cold"]["response"]["status_code"] == 400
    assert results["11"]["response"]["body"]["usage"]["completion_tokens"] == 60
    served = web.post(f"{tiny_server.url}/v1/chat/completions", json=chat, timeout=60).json()
    assert results["chat"]["response"]["body"]["choices"] == served["choices"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    text = "\n".join([line("a", prompt="é\u2028"), "", line("b"), " "])
    (clean := tmp_path / "clean").write_text(text, "utf-8")
    (saved := tmp_path / "saved").write_text(text, encoding, newline="\r\n")
    assert read_lines(saved, "m") == read_lines(clean, "m")
    assert [(x.custom_id, x.fault) for x in read_lines(saved, "m")] == [("a", ""), ("b", "")]


def test_a_repeated_id_and_a_bad_byte_spoil_only_their_lines(tmp_path):
    lines = [
        line("a").encode(),
        line("a").encode(),
        line("é").encode("latin-1"),
        line("b").encode(),
    ]
    (path := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    read = read_lines(path, "m")
    assert [bool(each.fault) for each in read] == [False, True, True, False]
    assert "line 1 has the same custom_id" in read[1].fault and read[0].id != read[1].id


@pytest.mark.parametrize(
    "content",
    ["notes", line("a") + "\n", '{"id":"other","custom_id":"a","response":null,"error":null}\n'],
)
def test_another_file_is_never_overwritten(tmp_path, content):
    (path := tmp_path / "out.jsonl").write_text(content)
    with pytest.raises(StartupError, match="choose another --output-file"):
        resume(path, {"ours"})
    assert path.read_text() == content
