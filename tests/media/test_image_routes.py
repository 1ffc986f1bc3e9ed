"""SmolVLM through real clients, against `transformers`."""

import asyncio
import base64
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openai
import pytest
import transformers
import tritonclient.grpc as grpc
from checkpoints import downloaded
from clients import anthropic_client, infer, openai_client
from engines import engine_for
from PIL import Image, ImageDraw
from servers import running_server

import despina
from despina.protocol.settings import EngineSettings
from despina.text.media.images import ImageReader
from despina.text.tokenizer import Tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}  # A tile takes seconds on a CPU.
QUESTION, LENGTH = "What colour is the circle?", 6
PROMPT = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"


def circle(colour, size=(200, 150)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((100, 75), 50, colour)
    return image


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


RED, BLUE = png(circle("red")), png(circle("blue"))


def messages(*urls):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": QUESTION}]}]


def ask(server, *urls):
    return openai_client(server).chat.completions.create(
        model="any", messages=messages(*urls), max_tokens=LENGTH, temperature=0
    )


def answer(server, *urls):
    return ask(server, *urls).choices[0].message.content


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    (folder / "a circle.png").write_bytes(RED)
    (folder.parent / "outside.png").write_bytes(RED)
    (folder / "link.png").symlink_to(folder.parent / "outside.png")
    return folder


@pytest.fixture(scope="module")
def server(pictures):
    flags = [f"--mm-processor-kwargs={json.dumps(ONE_TILE)}", '--limit-mm-per-prompt={"image": 2}']
    flags += ["--allowed-media-domains=127.0.0.1", f"--allowed-local-media-path={pictures}"]
    with running_server(SMOLVLM, "--max-seq-len=1024", "--max-num-tokens=48", *flags) as running:
        yield running
        running.wait_until_idle()


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(downloaded(SMOLVLM), backend="pil")


@pytest.fixture(scope="module")
def expected(processor):
    """By the files in the prompt."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        downloaded(SMOLVLM), dtype="float32"
    )

    def generated(files):
        images = [Image.open(io.BytesIO(each)) for each in files]
        text = PROMPT.replace("<image>", "<image>" * len(files))
        inputs = processor(text=text, images=[images], return_tensors="pt", **ONE_TILE)
        output = model.generate(**inputs, max_new_tokens=LENGTH, do_sample=False)
        return processor.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    return {files: generated(files) for files in [(RED,), (BLUE, RED)]}


@pytest.fixture(scope="module")
def site():
    """It has /red, and redirects /to/HOST to that on the host. It notes what it is asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            _, redirects, host = self.path.partition("/to/")
            self.send_response(302 if redirects else 200 if self.path == "/red" else 404)
            self.send_header("Location", f"http://{host}:{self.server.server_port}/red")
            self.end_headers()
            self.wfile.write(RED)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever).start()
        yield http.server_port, asked
        http.shutdown()


def test_alone_and_in_a_crowd(server, expected):
    assert "red" in expected[RED,].lower()
    assert answer(server, data_url(RED)) == expected[RED,]
    asked = [*expected, (BLUE,)] * 2
    with ThreadPoolExecutor(len(asked)) as threads:
        replies = threads.map(lambda files: answer(server, *map(data_url, files)), asked)
        for files, reply in zip(asked, replies, strict=True):
            assert reply == expected[files] if files in expected else "blue" in reply.lower()
    assert ask(server, data_url(RED)).usage.prompt_tokens_details.cached_tokens >= 64


def test_responses_messages_and_tensors(server, expected):
    parts = [{"type": "input_image", "image_url": data_url(RED)}]
    parts.append({"type": "input_text", "text": QUESTION})
    response = openai_client(server).responses.create(
        model="any",
        input=[{"role": "user", "content": parts}],
        max_output_tokens=LENGTH,
        temperature=0,
    )
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(RED).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    message = anthropic_client(server).messages.create(
        model="any",
        messages=[{"role": "user", "content": blocks}],
        max_tokens=LENGTH,
        extra_body={"temperature": 0},
    )
    image = np.array([[RED]], object)
    result = infer(server, grpc, "ensemble", text_input=PROMPT, image=image, max_tokens=LENGTH)
    tensor = result.as_numpy("text_output").item().decode()
    texts = {response.output_text, message.content[0].text, tensor.rpartition("Assistant:")[2]}
    assert {each.strip() for each in texts} == {expected[RED,].strip()}


def test_only_allowed_hosts_and_files_are_read(server, expected, site, pictures):
    port, asked = site
    here = f"http://127.0.0.1:{port}"
    for url in f"{here}/red", f"{here}/to/127.0.0.1", (pictures / "a circle.png").as_uri():
        assert answer(server, url) == expected[RED,]
    asked.clear()
    for url, remedy in [
        (f"http://localhost:{port}/red", "--allowed-media-domains"),
        (f"{here}/to/localhost", "--allowed-media-domains"),
        (f"{here}/absent", "status 404"),
        (f"file://{pictures}/../outside.png", "--allowed-local-media-path"),
        (f"file://{pictures}/link.png", "--allowed-local-media-path"),
        (f"file://{pictures}/absent.png", "Check its path"),
    ]:
        with pytest.raises(openai.BadRequestError, match=remedy):
            ask(server, url)
    assert asked == ["/to/localhost", "/absent"]


@pytest.mark.parametrize(
    ("urls", "problem"),
    [
        ([data_url(RED), data_url(RED[:100])], r"an image \(number 2\) that is damaged"),
        ([data_url(b"")], "is empty"),
        (["data:image/png;base64,A"], "not valid base64"),
        (["red.png"], "not a data:"),
        ([data_url(RED)] * 3, "has 3 images; the limit is 2"),
    ],
)
def test_bad_images_are_refused(server, urls, problem):
    with pytest.raises(openai.BadRequestError, match=f"messages .*{problem}"):
        ask(server, *urls)


def test_a_stream_goes_on_while_an_image_is_encoded(server):
    stream = openai_client(server).completions.create(
        model="any", prompt="Once", max_tokens=900, stream=True, extra_body={"ignore_eos": True}
    )
    with stream, ThreadPoolExecutor() as threads:
        next(stream)
        reply, count = threads.submit(answer, server, data_url(png(circle("green")))), 0
        while not reply.done() and next(stream):
            count += 1
    assert "green" in reply.result().lower()
    assert count > 2 * LENGTH  # In one step for the image, it would have been about LENGTH.


def test_tiles_are_those_of_the_processor(processor):
    folder, image = downloaded(SMOLVLM), circle("red", (700, 300))
    info = engine_for(folder, load_format="dummy", kv_cache_tokens=256, max_seq_len=256).info
    reader = ImageReader(folder, Tokenizer.load(folder), info, EngineSettings())
    prompt = asyncio.run(reader.prompt(PROMPT, [image], True, 4096))
    exact = processor(text=PROMPT, images=[[image]], return_tensors="np")
    assert prompt == exact.input_ids[0].tolist()
    tiles = [np.frombuffer(x.media.values, np.uint8).reshape(x.media.shape) for x in prompt.media]
    assert np.abs(np.stack(tiles) / 127.5 - 1 - exact.pixel_values[0]).max() < 1e-6


def test_the_python_api(expected):
    with despina.LLM(SMOLVLM, max_seq_len=512, mm_processor_kwargs=ONE_TILE) as llm:
        options = {"max_tokens": LENGTH, "temperature": 0}
        parts = [{"type": "image", "image": circle("red")}, {"type": "text", "text": QUESTION}]
        [chatted] = llm.chat([{"role": "user", "content": parts}], **options)
        [plain] = llm.generate(PROMPT, images=[RED], **options)
        assert chatted.text == plain.text == expected[RED,]
        with pytest.raises(despina.InvalidRequest, match="one <image> for each image"):
            llm.generate("No place for it", images=[RED])
