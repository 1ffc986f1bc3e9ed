"""The status page, in Chromium."""

import shutil

import pytest
from checkpoints import SMOLLM
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from servers import despina, running_server

FLAGS = """--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync
    --disable-background-networking --disable-component-update --window-size=1280,900"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")) or not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.arguments.extend(FLAGS.split())
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


def wait_for(browser, element_id, text):
    WebDriverWait(browser, 30).until(lambda _: text in browser.find_element(value=element_id).text)


def test_a_repository_behind_a_key(browser, tmp_path):
    assert despina("init", SMOLLM, tmp_path / "models").returncode == 0
    with running_server(tmp_path / "models", "--api-key=sesame", "--max-seq-len=512") as server:
        browser.get(server.url)
        for key, state in ("wrong", "Locked"), ("sesame", "Wrong key"):
            wait_for(browser, "state", state)
            browser.find_element(value="key").clear()
            browser.find_element(value="key").send_keys(key, "\n")
        wait_for(browser, "models", "ensemble ready")
        for step in ("preprocessing", "postprocessing", "tensorrt_llm-0"):
            wait_for(browser, "drawings", step)
        browser.find_element(value="send").click()
        wait_for(browser, "answer", "Paris")
        wait_for(browser, "timing", "tokens; the first after")
        WebDriverWait(browser, 30).until(
            lambda _: "first token \N{EN DASH}" not in browser.find_element(value="plots").text
        )
        loaded = browser.execute_script(
            "return performance.getEntriesByType('resource').map(x => x.name)"
        )
        assert all(url.startswith(server.url) for url in loaded)
        assert all("401" in each["message"] for each in browser.get_log("browser"))
    wait_for(browser, "state", "Unreachable")


def test_a_cluster_whose_name_is_markup(browser, endless, tmp_path):
    name, file = "<img src=x onerror=alert(1)>", tmp_path / "cluster.yaml"
    file.write_text(f"model: {endless}\ncontext_servers: {{}}\ngeneration_servers: {{}}\n")
    with running_server(file, "--served-model-name", name) as server:
        browser.get(server.url)
        for text in (name, "context-0", "generation-0"):
            wait_for(browser, "drawings", text)
        assert not browser.find_elements("tag name", "img")
        server.rank("generation-0").kill()
        wait_for(browser, "drawings", "down")
        wait_for(browser, "state", "Ready")
