"""Chat settings and templates from a checkpoint's files, on a real engine."""

import json
import shutil

import openai
import pytest
from adapters import adapted
from chats import byte_tokenizer, function, write_byte_tokenizer
from checkpoints import random_model
from clients import openai_client
from servers import running_server, web

import despina
from despina.text.chat import formats

ASK = [{"role": "user", "content": "Go."}]
TOOLS = [function("f", n={"enum": [1, "}"]}), function("g")]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("chat"), random_model("llama")
    model.save_pretrained(folder)
    write_byte_tokenizer(folder, None)
    (folder / "chat_template.jinja").write_text("plain {{ messages[-1].content }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ greeting }} {{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    adapted(model, folder / "adapter", 0, r=2, target_modules=["v_proj"])
    return folder


@pytest.fixture(scope="module")
def running(checkpoint):
    flags = ["--tool-call-parser=gemma4", "--reasoning-parser=none", "--allowed-origins", '["*"]']
    flags += ['--default-chat-template-kwargs={"greeting": "Hello"}']
    with running_server(checkpoint, *flags, f"--lora-modules=a={checkpoint}/adapter") as server:
        yield server


def prompt_of(server, **fields):
    tokens = web.post(f"{server.url}/tokenize", json={"messages": ASK} | fields).json()["tokens"]
    return web.post(f"{server.url}/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_the_template_for_tools_and_its_default_variables(running):
    assert prompt_of(running) == "plain Go."
    assert prompt_of(running, tools=TOOLS).startswith('Hello [{"type": "function"')
    assert prompt_of(running, tools=TOOLS, chat_template_kwargs={"greeting": "Hi"})[:3] == "Hi "
    headers = web.get(f"{running.url}/health", headers={"Origin": "https://a.example"}).headers
    assert headers["Access-Control-Allow-Origin"] == "https://a.example"


def test_the_checkpoints_own_path_names_it_beside_an_adapter(running, checkpoint):
    create = openai_client(running).completions.create
    for name in str(checkpoint), f"{checkpoint}/":
        assert create(model=name, prompt="a", max_tokens=1).model == checkpoint.name
    with pytest.raises(openai.NotFoundError, match="no model at that path"):
        create(model=f"{checkpoint.parent}/other/{checkpoint.name}", prompt="a")


def test_a_named_parser_gives_the_format(running, checkpoint):
    reply = openai_client(running).chat.completions.create(
        model=checkpoint.name,
        messages=ASK,
        tools=TOOLS,
        tool_choice="required",
        parallel_tool_calls=False,
        n=12,
        seed=0,
        temperature=10,
        extra_body={"return_token_ids": True},
    )
    calls = {
        (x.function.name, x.function.arguments) for c in reply.choices for x in c.message.tool_calls
    }
    assert calls == {("f", '{"n": 1}'), ("f", '{"n": "}"}'), ("g", "{}")}
    written = web.post(f"{running.url}/detokenize", json={"tokens": reply.choices[0].token_ids})
    assert written.json()["prompt"].strip().startswith("<|tool_call>call:")


def test_grammars_with_many_choices(running, checkpoint):
    def complete(**fields):
        body = {"model": checkpoint.name, "prompt": "a", "seed": 0, "max_tokens": 30} | fields
        return web.post(f"{running.url}/v1/completions", json=body, timeout=60).json()

    def wide(count):
        properties = {f"p{i}": {"type": "null"} for i in range(count)}
        return {"type": "object", "properties": properties, "additionalProperties": False}

    words = [f"word {i}." for i in range(2100)]
    assert complete(guided_choice=words)["choices"][0]["text"] in words
    assert complete(guided_json=wide(600))["choices"][0]["text"].startswith("{")
    assert "about 2,000 optional properties" in complete(guided_json=wide(2100))["message"]


def test_python_gets_reasoning_and_whole_calls(checkpoint, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[-1].content }}<think>\n", "utf-16")
    end_of_think = write_byte_tokenizer(tmp_path, None).token_to_id("</think>")
    options = {"tools": TOOLS, "tool_choice": "required", "seed": 1, "max_tokens": 400}
    options["logit_bias"] = {end_of_think: 2, 2: 9}
    with despina.LLM(
        checkpoint, device="cpu", chat_template=str(template), show_progress=False
    ) as llm:
        (whole,), pieces = llm.chat(ASK, **options), list(llm.chat_stream(ASK, **options))
        with pytest.raises(despina.InvalidRequest, match="zzz is not a known option"):
            llm.chat(ASK, zzz=1)
    assert whole.reasoning and (whole.text, whole.finish_reason) == ("", "tool_calls")
    assert "".join(each.reasoning for each in pieces) == whole.reasoning
    streamed = [(x.name, json.loads(x.arguments)) for each in pieces for x in each.tool_calls]
    assert streamed == [(x.name, json.loads(x.arguments)) for x in whole.tool_calls] != []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template": "missing.jinja"}, "chat_template cannot be used.*No such file"),
        ({"chat_template": "{% if %}"}, "chat_template cannot be used"),
        ({"default_chat_template_kwargs": {"tokenize": True}}, "not 'tokenize'"),
        ({"tool_call_parser": "other"}, "must be one of hermes"),
    ],
)
def test_a_bad_setting_is_refused_at_start(settings, message):
    with pytest.raises(despina.StartupError, match=message):
        byte_tokenizer("", **settings)


def test_a_template_of_an_unknown_format_is_taught_hermes():
    source = "{{ tools }}{% for m in messages %}{{ m.content }}<call>{{ m.tool_calls }}{% endfor %}"
    assert byte_tokenizer(source).template_for(has_tools=True).call_format == formats.HERMES


def test_additional_templates_are_downloaded_and_reach_a_proxy(checkpoint, tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    from despina.models.weights.checkpoint import locate, tokenizer_files

    def snapshot(_, allow_patterns, ignore_patterns, **options):
        names = [str(x.relative_to(checkpoint)) for x in checkpoint.rglob("*") if x.is_file()]
        for name in filter_repo_objects(
            names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint / name, tmp_path / name)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: tmp_path / "a")
    names = tokenizer_files(locate("some/model", with_weights=False, on_progress=print))
    assert "additional_chat_templates/tool_use.jinja" in names
    assert not (tmp_path / "adapter").exists()
