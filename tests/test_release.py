"""What worked with a release goes on working. Additions pass; removals and changes fail.

Each folder in releases/ was written by that release, and never changes.
"""

import json
from pathlib import Path

import msgspec
import pytest
import surface
from servers import web

from despina.bench.report import Report
from despina.cluster.config.file import read_cluster_file

RELEASES = Path(__file__).with_name("releases")


@pytest.fixture(scope="module", params=sorted(RELEASES.iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def server(release, tmp_path_factory):
    """Serves the repository that the release's `despina init` wrote."""
    checkpoint = surface.tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"))
    with surface.serving(release / "models", checkpoint) as running:
        yield running


def shared_part(now, then):
    """`now` without the keys that `then` lacks, at any depth."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: shared_part(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(shared_part, now, then))
    return now


def assert_holds(now, then):
    assert then and shared_part(json.loads(msgspec.json.encode(now)), then) == then


def stored(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("part", surface.OF_THE_PACKAGE)
def test_the_package(release, part):
    assert_holds(part(), stored(release / "surface.json")[part.__name__])


@pytest.mark.parametrize("part", surface.OF_A_SERVER)
def test_a_server(release, server, part):
    assert_holds(part(server), stored(release / "surface.json")[part.__name__])


@pytest.mark.parametrize("model", ["ensemble", "first_sentence"])
def test_the_repository_answers(server, model):
    url = f"{server.url}/v2/models/{model}/generate_stream"
    events = web.post(url, json=surface.TEXT, timeout=60).text.split("data: ")[1:]
    assert "".join(json.loads(each)["text_output"] for each in events)


def test_the_cluster_file_gives_the_same_plan(release):
    file = read_cluster_file(release / "cluster.yaml", {})
    assert not file.diagnostics
    assert_holds(file, stored(release / "cluster.json"))


def test_the_bench_result_opens_whole(release):
    report = msgspec.json.decode((release / "bench.json").read_bytes(), type=Report)
    assert_holds(report, stored(release / "bench.json"))
