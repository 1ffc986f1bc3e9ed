"""`despina check`, `tritonserver`, `trtllm-serve` and `shims`."""

import json
import re
import shutil
from multiprocessing.shared_memory import SharedMemory

import pytest
import tritonclient.grpc as grpc
from clients import generate, inputs, text, vector
from repositories import (
    CONFORMANCE,
    copy_conformance_models,
    ensemble,
    python_model,
    write_config,
)
from servers import despina, refusal, running_server, running_triton, wait_until, web

NOTHING = "def execute(self, requests): pass"
BROKEN = "def initialize(self, args): 1 / 0\n" + NOTHING


def triton_refusal(root, *flags):
    return refusal(f"--model-repository={root}", *flags, command="tritonserver")


def test_check_finds_every_fault_with_its_line(tmp_path):
    copy_conformance_models(tmp_path, "affine", "repeater")
    write_config(
        tmp_path,
        "template",
        'backend: "python"  # ${in_a_comment}',
        "max_batch_size: ${triton_max_batch_size}",
        'parameters { key: "a" value { string_value: "${quoted}" } }',
        'input { name: "X" data_type: ${logits_datatype} dims: [1] }',
    )
    write_config(
        tmp_path, "typos", "max_batchsize: 4", 'name: "other"', "colour: 1", 'backend: "onnx"'
    )
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine" / "rank0.engine").touch()
    write_config(
        tmp_path,
        "llm",
        'backend: "tensorrtllm"',
        f'parameters {{ key: "gpt_model_path" value {{ string_value: "{tmp_path}/engine" }} }}',
        'parameters { key: "kv_cache_free_gpu_mem_fraction" value { string_value: "9" } }',
        'parameters { key: "sink_token_length" value { string_value: "4" } }',
        'parameters { key: "max_seq_length" value { string_value: "4" } }',
    )
    python_model(tmp_path, "code", "X INT32", "Y INT32 -2", "def execute(:", "response_cache {}")
    steps = "affine X=X FACTOR=nowhere -> Z=z", "afine X=X -> Y=y", "affine OFFSET=X -> Y=y"
    ensemble(tmp_path, "wiring", "X FP32", "Y INT32", *steps)
    steps = "repeater VALUES=X -> VALUE=A", "repeater VALUES=X -> VALUE=B"
    ensemble(tmp_path, "two_streams", "X INT32", "A INT32, B INT32", *steps)
    ensemble(tmp_path, "circle", "X INT32", "Y INT32", "affine X=a -> Y=Y", "affine X=Y -> Y=a")
    ensemble(tmp_path, "itself", "X INT32", "Y INT32", "itself X=X -> Y=Y")

    result = despina("check", tmp_path)
    ignored, faults = result.stdout.replace(f"{tmp_path}/", "").split("Faults:")
    for wanted in (
        r"template/config.pbtxt:2: \${triton_max_batch_size} is not filled in",
        r"template/config.pbtxt:4: \${logits_datatype} is not filled in",
        r'typos/config.pbtxt:1: .*no field named "max_batchsize"',
        r"typos/config.pbtxt:2: name is 'other'",
        r'typos/config.pbtxt:3: .*no field named "colour"',
        r"typos/config.pbtxt:4: The backend 'onnx' is not supported",
        r"llm/config.pbtxt:2: .*Hugging Face",
        r"llm/config.pbtxt:3: kv_cache_free_gpu_mem_fraction must be",
        r"code/1/model.py:\d+: invalid syntax",
        r"code/config.pbtxt:3: The output 'Y' has a size below -1",
        r"wiring/config.pbtxt:3: No step gives the output 'Y'",
        r"wiring/config.pbtxt:6: The tensor 'X' is INT32 .* but FP32",
        r"wiring/config.pbtxt:7: Nothing gives the tensor 'nowhere'",
        r"wiring/config.pbtxt:8: 'affine' has no output 'Z'",
        r"wiring/config.pbtxt:10: There is no model 'afine' .* Did you mean 'affine'",
        r"wiring/config.pbtxt:14: 'affine' requires the input 'X'",
        r"wiring/config.pbtxt:16: The tensor 'y' has two sources",
        r"two_streams/config.pbtxt:\d+: .*different decoupled models",
        r"circle/config.pbtxt:\d+: Its steps form a cycle",
        r"itself/config.pbtxt:\d+: Ensembles contain each other",
    ):
        assert re.search(wanted, faults), faults
    for wanted in (
        ":4: sink_token_length is ignored",
        "Did you mean 'max_seq_len'?",
        "response_cache",
    ):
        assert wanted in ignored
    assert result.returncode == 1 and "in_a_comment" not in faults and "quoted" not in faults
    output = triton_refusal(tmp_path)
    assert "${triton_max_batch_size}" in output and "${logits_datatype}" in output


def test_check_passes_a_sound_repository():
    result = despina("check", CONFORMANCE / "models")
    assert result.returncode == 0 and result.stdout.endswith("no faults.\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(tmp_path, encoding):
    copy_conformance_models(tmp_path, "affine")
    path = tmp_path / "affine" / "config.pbtxt"
    changed = path.read_text().replace("TYPE_INT32", "type_int32").replace("true", "TRUE")
    changed = changed.replace('"python"', '"Python"').replace("  ", "\t").replace("\n", "\r\n")
    path.unlink()
    path.with_name("Config.PBTXT").write_bytes(changed.encode(encoding))
    with running_server(tmp_path) as server:
        assert generate(server, model="affine", X=2)[0]["Y"] == 4


def test_a_model_that_fails_to_start(tmp_path):
    copy_conformance_models(tmp_path, "affine")
    python_model(tmp_path, "broken", "X INT32", "Y INT32", BROKEN)
    ensemble(tmp_path, "needs_it", "X INT32", "Y INT32", "broken X=X -> Y=Y")
    assert "Model 'broken' failed to load: ZeroDivisionError" in triton_refusal(tmp_path)
    for strict, ready in (("true", 400), ("off", 200)):
        with running_triton(
            tmp_path, "--exit-on-error", "false", f"--strict-readiness={strict}"
        ) as server:
            assert web.get(f"{server.url}/v2/health/ready").status_code == ready
            index = web.post(f"{server.url}/v2/repository/index").json()
            assert [each["state"] for each in index] == ["READY", "UNAVAILABLE", "UNAVAILABLE"]
            assert web.post(f"{server.url}/v2/repository/models/broken/load").status_code == 503


def test_explicit_mode_loads_and_unloads_an_ensembles_steps(tmp_path):
    copy_conformance_models(tmp_path, "affine", "ens_optional", "identity")
    with (
        running_triton(tmp_path, "--model-control-mode=explicit") as server,
        grpc.InferenceServerClient(server.grpc) as client,
    ):
        assert [each.state for each in client.get_model_repository_index().models] == [""] * 3
        client.load_model("ens_optional")
        assert generate(server, model="ens_optional", X=1)[0]["Y"] == 4
        client.load_model("affine")
        assert generate(server, model="ens_optional", X=1)[0]["Y"] == 4
        for name, files in (("..", None), ("../models", None), ("affine", {"file:1/x": b""})):
            with pytest.raises(grpc.InferenceServerException, match=r"has no model|file:1/x"):
                client.load_model(name, files=files)
        config = client.get_model_config("affine", as_json=True)["config"]
        overridden = config | {"parameters": {"note": {"string_value": "sent"}}}
        client.load_model("affine", config=json.dumps(overridden))
        assert "note" in client.get_model_config("affine").config.parameters
        client.load_model("affine")
        assert "note" not in client.get_model_config("affine").config.parameters
        client.unload_model("ens_optional", unload_dependents=True)

        wait_until(lambda: not client.is_model_ready("affine"))


def test_a_region_may_begin_anywhere_in_its_segment(tmp_path):
    copy_conformance_models(tmp_path, "affine")
    segment = SharedMemory(create=True, size=8192)
    try:
        with (
            running_server(tmp_path, "--allow-client-shm") as server,
            grpc.InferenceServerClient(server.grpc) as client,
        ):
            for offset in (4096, 4100):
                segment.buf[offset : offset + 4] = vector(offset).tobytes()
                client.register_system_shared_memory(str(offset), f"/{segment.name}", 4, offset)
                tensor = grpc.InferInput("X", [1], "INT32").set_shared_memory(str(offset), 4)
                assert client.infer("affine", [tensor]).as_numpy("Y") == [2 * offset]
    finally:
        segment.close()
        segment.unlink()


def test_shared_memory_stays_in_its_place(tmp_path):
    copy_conformance_models(tmp_path, "affine")
    secret = tmp_path / "secret"
    secret.write_bytes(bytes(64))
    for flags, key, status in (([], "/any", 501), (["--allow-client-shm"], f"/../..{secret}", 400)):
        with running_server(tmp_path, *flags) as server:
            url = f"{server.url}/v2/systemsharedmemory/region/r/register"
            assert web.post(url, json={"key": key, "byte_size": 8}).status_code == status


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--grpc-use-ssl=true", "TLS for gRPC needs --grpc-server-cert"),
        ("--model-control-mode=poll", "poll is not supported"),
        ("--load-model=affine", "needs --model-control-mode=explicit"),
        ("--http-prot=1", "Did you mean '--http-port'"),
        ("--allow-http=perhaps", "must be true or false"),
    ],
)
def test_flags_that_cannot_work_are_refused(flag, message):
    assert message in triton_refusal(CONFORMANCE / "models", flag)


def test_the_shims_run_existing_scripts(tmp_path, small_checkpoint):
    root, shims = tmp_path / "models", tmp_path / "my bin"
    copy_conformance_models(root, "affine")
    for _ in range(2):
        assert despina("shims", shims).returncode == 0
    flags = "--allow-http=0 --backend-config=python,a=b --log-verbose 1 --trace-config x --id mine"
    with (
        running_triton(root, *flags.split(), program=[shims / "tritonserver"]) as server,
        grpc.InferenceServerClient(server.grpc) as client,
    ):
        assert client.infer("affine", inputs(grpc, X=vector(1))).as_numpy("Y") == [2]
        assert client.get_server_metadata().name == "mine" and server.http is None
        assert f"Started GRPCInferenceService at {server.grpc}" in server.output()
        assert "--trace-config is ignored" in server.output()
    program = {"command": "trtllm-serve", "program": [shims / "trtllm-serve"]}
    with running_server("serve", "--max_seq_len", 64, small_checkpoint, **program) as server:
        assert text(server, "openai", "aa", 4) and "Up to 64 tokens" in server.output()
    assert "--cp_size must be 1" in refusal(
        small_checkpoint, "--context_parallel_size=2", **program
    )


def test_an_installed_vllm_stays(tmp_path):
    (tmp_path / "vllm").write_text("theirs")
    assert "is left as it is" in despina("shims", tmp_path).stderr
    assert (tmp_path / "vllm").read_text() == "theirs" and (tmp_path / "tritonserver").exists()


def test_nobodys_files_are_overwritten(tmp_path, small_checkpoint):
    shutil.copy("/bin/true", tmp_path / "tritonserver")
    for args in (("shims", tmp_path), ("init", small_checkpoint, tmp_path)):
        result = despina(*args)
        assert result.returncode == 1 and "Choose" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["tritonserver"]
