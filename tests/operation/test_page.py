"""The status page, in Chromium."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from clients import generate
from repositories import ensemble, python_model
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from servers import running_server, wait_until, web

NAME = "<img src=x onerror=alert(1)> it's " + "a-very-long-name-" * 2
GATED = """
def initialize(self, args):
    self.gate = os.path.join(args["model_repository"], "gate")
def execute(self, requests):
    while os.path.exists(self.gate):
        time.sleep(0.02)
    return [reply(Y=[os.getpid()])]
"""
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


@pytest.fixture(scope="module")
def cluster(endless, tmp_path_factory):
    file = tmp_path_factory.mktemp("cluster") / "cluster.yaml"
    file.write_text(f"model: {endless}\ncontext_servers: {{}}\ngeneration_servers: {{}}\n")
    with running_server(file, "--served-model-name", NAME, "--api-key=sesame") as server:
        yield server


@pytest.fixture
def page(browser, cluster):
    """Of the cluster, with the key given."""
    browser.get(cluster.url)
    browser.execute_script("sessionStorage.setItem('key', 'sesame')")
    browser.refresh()
    wait_for(browser, "state", "Ready")
    return browser


def element(browser, element_id):
    return browser.find_element(value=element_id)


def wait_for(browser, element_id, text):
    WebDriverWait(browser, 60, 0.05).until(lambda _: text in element(browser, element_id).text)


def fill(browser, element_id, text):
    element(browser, element_id).clear()
    element(browser, element_id).send_keys(text)


def row(browser, name):
    heading, *rows = browser.execute_script(
        "return [...document.querySelectorAll('tr')].map(r => [...r.cells].map(c => c.innerText))"
    )
    return next((dict(zip(heading, x, strict=True)) for x in rows if x[0] == name), {})


def wait_for_row(browser, name, **cells):
    wait_until(lambda: {k: str(v) for k, v in cells.items()}.items() <= row(browser, name).items())


def run_example(browser):
    command = ["sh", "-c", element(browser, "example").text + " --noproxy '*'"]
    variables = {"DESPINA_API_KEY": "sesame", "PATH": "/usr/bin:/bin"}
    return json.loads(subprocess.run(command, capture_output=True, env=variables).stdout)


def send_endlessly(browser):
    """The model never ends by itself at temperature 0."""
    fill(browser, "prompt", "ab cd")
    fill(browser, "length", "90000")
    webdriver.ActionChains(browser).double_click(element(browser, "send")).perform()
    wait_for(browser, "timing", "a second")


def test_a_key_is_asked_for_and_can_be_forgotten(page, cluster):
    page.get_log("browser")
    element(page, "forget").click()
    for key, state in ("wrong", "Locked"), ("sesame", "Wrong key"):
        wait_for(page, "state", state)
        assert not element(page, "main").is_displayed()
        fill(page, "key", f"{key}\n")
    wait_for(page, "state", "Ready")
    loaded = page.execute_script("return performance.getEntriesByType('resource').map(x => x.name)")
    assert all(url.startswith(cluster.url) for url in loaded)
    assert all("401" in each["message"] for each in page.get_log("browser"))


def test_its_example_works_and_is_counted_under_the_served_name(page, cluster):
    assert all(x in element(page, "addresses").text for x in (f"{cluster.url}/v1", cluster.grpc))
    before, key = row(page, NAME), {"Authorization": "Bearer sesame"}
    assert run_example(page)["model"] == NAME
    assert web.post(f"{cluster.url}/v1/completions", json={}, headers=key).status_code == 400
    wait_for_row(page, NAME, Done=int(before["Done"]) + 1, Failed=int(before["Failed"]) + 1)
    assert not page.find_elements("tag name", "img")
    assert element(page, "llm").size["width"] == element(page, "prompt").size["width"]


def test_only_stop_stops_an_answer_and_its_end_is_marked(page):
    send_endlessly(page)
    element(page, "length").send_keys("\n")
    wait_for_row(page, NAME, Running=1)
    assert not element(page, "ending").text
    element(page, "length").clear()  # The form is now invalid.
    element(page, "stop").click()
    wait_for(page, "ending", "Stopped.")
    wait_for_row(page, NAME, Running=0)
    fill(page, "length", "1\n")
    wait_for(page, "ending", "Cut off at the limit of 1 token.")
    assert element(page, "timing").text.startswith("1 token;")


def test_a_refresh_keeps_the_selection_and_the_scrolling(page):
    page.execute_script("""
        window.card = document.querySelector("#drawings .card");
        card.parentElement.style.width = "100px";
        card.scrollLeft = 50;
        getSelection().selectAllChildren(document.querySelector("#models td"));
    """)
    first = element(page, "plots").get_attribute("innerHTML")
    wait_until(lambda: element(page, "plots").get_attribute("innerHTML") != first)
    kept = "return [card.isConnected, card.scrollLeft, getSelection().toString()]"
    assert page.execute_script(kept) == [True, 50, NAME]


def test_a_lost_worker_shows_apart_from_the_answer(page, cluster):
    failed = int(row(page, NAME)["Failed"])
    send_endlessly(page)
    cluster.rank("generation-0").kill()
    wait_for(page, "ending", "The engine has stopped")
    assert "engine has stopped" not in element(page, "answer").text
    wait_for(page, "drawings", "down")
    wait_for_row(page, NAME, Restarts=1, Failed=failed + 1)
    wait_for(page, "state", "Ready")


def test_a_server_that_drains_and_then_is_gone(page, cluster):
    """It stops the cluster, so it is the last to use it."""
    send_endlessly(page)
    cluster.process.terminate()
    wait_for(page, "state", "Shutting down")
    assert "ready" not in element(page, "models").text
    cluster.process.kill()
    wait_for(page, "state", "Unreachable")
    wait_for(page, "ending", "The connection to the server failed")
    assert row(page, NAME)["State"] == "unknown" and not page.find_elements("class name", "good")


def test_a_pipeline_counts_its_clients_requests(browser, tmp_path):
    python_model(tmp_path, "step", "X INT64 1", "Y INT64 1", GATED)
    ensemble(tmp_path, "chain", "X INT64 1", "Y INT64 1", "step X=X -> Y=a", "step X=a -> Y=Y")
    with running_server(tmp_path) as server, ThreadPoolExecutor() as threads:
        browser.get(server.url)
        wait_for(browser, "drawings", "an ensemble of 2 steps")
        (gate := tmp_path / "step/gate").touch()
        for _ in range(3):
            threads.submit(generate, server, model="chain", X=1)
        try:
            wait_for_row(browser, "step", Running=1, Waiting=2)
            wait_for(browser, "plots", "running 1\nwaiting 2")
        finally:
            gate.unlink()
        wait_for_row(browser, "step", Done=6)
        assert web.get(f"{server.url}/despina/status").json()["requests"]["succeeded"] == 3
        psutil.Process(run_example(browser)["Y"]).kill()
        wait_for_row(browser, "step", Restarts=1)
