"""Keys, TLS, what clients may reach, and what the logs tell."""

import json
import ssl
from contextlib import closing
from http.client import HTTPConnection

import grpc as grpcio
import httpx
import openai
import pytest
import tritonclient.grpc as grpc
import trustme
from checkpoints import random_checkpoint
from clients import inputs, vector
from clusters import SMALL_PROMPT, cluster_file, complete
from engines import engine_for
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from repositories import python_model
from servers import (
    DESPINA,
    free_ports,
    refusal,
    running_server,
    running_triton,
    started_server,
    wait_until,
    web,
)

import despina

KEY = {"authorization": "Bearer open sesame"}
ECHO = """
def execute(self, requests):
    if given(requests[0], "x")[0] == b"fail":
        try:
            open(os.path.join(os.path.dirname(__file__), "missing.bin"))
        except OSError:
            import traceback
            return [pb.InferenceResponse(error=pb.TritonError(traceback.format_exc()))]
    return [reply(y=given(each, "x")) for each in requests]
"""


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name, issuer in ("server", authority), ("client", authority), ("stranger", trustme.CA()):
        made = issuer.issue_cert("127.0.0.1")
        made.cert_chain_pems[0].write_to_path(folder / name)
        made.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    python_model(root := tmp_path_factory.mktemp("models"), "echo", "x STRING", "y STRING", ECHO)
    return root


def client_tls(pem, name):
    context = ssl.create_default_context(cafile=pem / "ca")
    if name:
        context.load_cert_chain(pem / name, pem / f"{name}.key")
    return context


def https(pem, name):
    return httpx.Client(verify=client_tls(pem, name))


def grpcs(server, pem, name):
    own = {"certificate_chain": pem / name, "private_key": pem / f"{name}.key"} if name else {}
    return grpc.InferenceServerClient(server.grpc, ssl=True, root_certificates=pem / "ca", **own)


@pytest.fixture(scope="module")
def guarded(endless, pem):
    flags = ["--tls-cert", pem / "server", "--tls-key", pem / "server.key"]
    flags += ["--tls-client-ca", pem / "ca"]
    with running_server(endless, *flags, env={"DESPINA_API_KEY": "open sesame\n"}) as running:
        yield running
        assert "sesame" not in running.output() and "Traceback" not in running.output()


@pytest.mark.parametrize(
    "headers", [{}, {"authorization": "Bearer open"}, {"authorization": "open sesame"}]
)
def test_all_but_health_needs_the_key(guarded, pem, headers):
    routes = "/ /despina/status /despina/gate /metrics /v1/models /version /v2 /v2/models/ensemble"
    urls = [f"https://{guarded.http}{each}" for each in routes.split()]
    with https(pem, "client") as client:
        for url in (*urls, f"https://{guarded.metrics}/metrics"):
            reply = client.get(url, headers=headers)
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
            assert client.get(url, headers=KEY).status_code == 200
        for route in ("v1/completions", "v2/models/ensemble/generate", "v2/repository/index", "x"):
            reply = client.post(
                f"https://{guarded.http}/{route}", headers=headers, content=bytes(10**6)
            )
            assert reply.status_code == 401
        for route in ("health", "v2/health/live", "v2/health/ready"):
            assert client.get(f"https://{guarded.http}/{route}", headers=headers).status_code == 200
    with grpcs(guarded, pem, "client") as client:
        assert client.is_server_live(headers) and client.is_server_ready(headers)
        given = inputs(grpc, text_input=" ab", max_tokens=2)
        with pytest.raises(grpc.InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("ensemble", given, headers=headers)
        assert client.infer("ensemble", given, headers=KEY).as_numpy("text_output")[0]


def test_grpc_health_needs_no_key_and_reflection_does(guarded, pem):
    files = [(pem / name).read_bytes() for name in ("ca", "client.key", "client")]
    with grpcio.secure_channel(guarded.grpc, grpcio.ssl_channel_credentials(*files)) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        with pytest.raises(grpcio.RpcError, match="UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_401_reaches_a_client_that_sends_all_and_closes(tmp_path):
    """Without TLS, whose own shutdown would hide a reset."""
    python_model(tmp_path, "echo", "x STRING", "y STRING", ECHO)
    with (
        running_server(tmp_path, "--api-key=secret") as server,
        closing(HTTPConnection(server.http)) as client,
    ):
        client.request("POST", "/v1/completions", bytes(2**25), {"Connection": "close"})
        assert client.getresponse().status == 401


def test_the_openai_client_streams_over_tls(guarded, pem):
    settings = {"base_url": f"https://{guarded.http}/v1", "max_retries": 0}
    settings["http_client"] = openai.DefaultHttpxClient(verify=client_tls(pem, "client"))
    asked = {"model": "any", "prompt": " ab", "max_tokens": 5, "stream": True}
    assert list(openai.OpenAI(api_key="open sesame", **settings).completions.create(**asked))
    with pytest.raises(openai.AuthenticationError, match="needs its API key"):
        openai.OpenAI(api_key="other", **settings).completions.create(**asked)


@pytest.mark.parametrize("name", [None, "stranger"])
def test_mutual_tls_admits_no_stranger(guarded, pem, name):
    for url in (f"https://{guarded.http}/health", f"http://{guarded.http}/health"):
        with https(pem, name) as client, pytest.raises(httpx.TransportError):
            client.get(url)
    with grpcs(guarded, pem, name) as client, pytest.raises(grpc.InferenceServerException):
        client.is_server_live(client_timeout=5)


@pytest.mark.parametrize("mutual", [False, True])
def test_tritons_flags_for_tls(models, pem, mutual):
    flags = ["--grpc-use-ssl=1", f"--grpc-use-ssl-mutual={mutual}", "--grpc-root-cert", pem / "ca"]
    flags += ["--grpc-server-cert", pem / "server", "--grpc-server-key", pem / "server.key"]
    with running_triton(models, *flags) as server:
        assert server.is_ready() and grpcs(server, pem, "client").is_server_live()
        refused = grpcs(server, pem, None) if mutual else grpc.InferenceServerClient(server.grpc)
        with pytest.raises(grpc.InferenceServerException):
            refused.is_server_live(client_timeout=5)


def test_a_proxy_finds_workers_that_have_a_key_and_tls(endless, pem, tmp_path):
    sides = [{"urls": [f"127.0.0.1:{port}"]} for port in free_ports(2)]
    path = cluster_file(tmp_path, endless, *sides, device="cpu", hostname="127.0.0.1", port=0)
    guards = "--api-key=open sesame", "--tls-cert", pem / "server", "--tls-key", pem / "server.key"
    foreign = {"command": None, "program": [*DESPINA, "trtllm-serve"]}
    with (
        started_server("disaggregated_mpi_worker", "-c", path, *guards, **foreign),
        running_server("disaggregated", "-c", path, **foreign) as proxy,
    ):
        assert complete(proxy, SMALL_PROMPT)[1]["completion_tokens"] == 6
        assert https(pem, None).get(f"https://{sides[0]['urls'][0]}/v2").status_code == 401


def test_guards_that_cannot_work_stop_the_start(models, pem):
    wrong = "--tls-cert", pem / "server", "--tls-key", pem / "client.key"
    assert "a key that fits the certificate" in refusal(models, *wrong)
    assert "--tls-cert must be given too" in refusal(models, "--tls-client-ca", pem / "ca")
    assert "is empty" in refusal(models, env={"DESPINA_API_KEY": ""})


def test_a_client_reaches_and_sees_nothing_outside(models, tmp_path):
    (tmp_path / "other.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    flags = "--model-control-mode=explicit", "--load-model=echo", "--allow-client-shm"
    with (
        running_triton(models, *flags) as server,
        grpc.InferenceServerClient(server.grpc) as client,
    ):
        error = web.post(f"{server.url}/v2/models/echo/generate", json={"x": "fail"}).json()[
            "error"
        ]
        assert error == "FileNotFoundError: [Errno 2] No such file or directory: 'missing.bin'"
        assert str(models / "echo/1/model.py") in server.output()
        for name in (f"../{models.name}/echo", str(models / "echo"), "..", "echo/1"):
            with pytest.raises(grpc.InferenceServerException, match="has no model"):
                client.load_model(name)
        for config in (
            {"default_model_filename": str(tmp_path / "other.py")},
            {"default_model_filename": f"../../../{tmp_path.name}/other.py"},
            {"parameters": {"tokenizer_dir": {"string_value": str(tmp_path)}}},
        ):
            with pytest.raises(grpc.InferenceServerException, match=r"name alone|only what lies"):
                client.load_model("echo", config=json.dumps({"backend": "python"} | config))
        with pytest.raises(grpc.InferenceServerException, match="takes only the parameter config"):
            client.load_model("echo", config="{}", files={"file:../x": b""})
        with pytest.raises(grpc.InferenceServerException, match="name of a segment"):
            client.register_system_shared_memory("r", f"/../..{tmp_path}/other.py", 1)
        with pytest.raises(grpc.InferenceServerException, match="CUDA shared memory is not"):
            client.register_cuda_shared_memory("r", b"", 0, 1)
        assert web.post(f"{server.url}/v2/cudasharedmemory/region/r/register").status_code == 501
        assert web.post(f"{server.url}/v2/cudasharedmemory/unregister").status_code == 200
    assert not (tmp_path / "ran").exists()


OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_code_runs_only_if_trusted(tmp_path, monkeypatch):
    folder = random_checkpoint(tmp_path / "own", "llama")
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran")))
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {
        "AutoConfig": "own.OwnConfig",
        "AutoModelForCausalLM": "own.OwnForCausalLM",
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(despina.StartupError, match="add --trust-remote-code"):
        engine_for(folder)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("DESPINA_TRUST_REMOTE_CODE", "1")
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    assert engine_for(folder).info.architecture == "own" and (tmp_path / "ran").exists()


def test_json_logs_have_ids_and_no_prompts(endless):
    with started_server(endless, "--log-format=json", "--log-requests") as server:
        server.wait_for_output("Serving")
        url = (
            json.loads(server.output().splitlines()[-1])["message"]
            .split("Status page")[1]
            .split()[0]
        )
        body = {"prompt": " secret words", "max_tokens": 2}
        named = web.post(f"{url}v1/completions", json=body, headers={"X-Request-Id": "mine-1"})
        bad = web.post(f"{url}v1/completions", json=body | {"n": 0})
        assert named.headers["x-request-id"] == "mine-1"
        wait_until(lambda: bad.headers["x-request-id"] in server.output())
        entries = {x["request_id"]: x for x in map(json.loads, server.output().splitlines())}
        assert (entries["mine-1"]["route"], entries["mine-1"]["status"]) == (
            "POST /v1/completions",
            200,
        )
        assert entries[bad.headers["x-request-id"]]["status"] == 400
        assert "secret" not in server.output()


def test_prompts_are_logged_when_asked_for_and_stay_text(models):
    with running_server(models, "--log-prompts", "--log-requests") as server:
        with grpc.InferenceServerClient(server.grpc) as client:
            given = inputs(grpc, x=vector("one\n\x1b[2Jtwo"))
            assert client.infer("echo", given, request_id="r7").as_numpy("y").shape == (1,)
        web.get(f"{server.url}/v2/models/a%0Ab%1B")
        wait_until(lambda: "404 in" in server.output())
        assert r"[r7]: Prompt: {'x': [b'one\n\x1b[2Jtwo']}" in server.output()
        assert "[r7]: /inference.GRPCInferenceService/ModelInfer: OK" in server.output()
        assert "\x1b" not in server.output() and server.is_ready()
