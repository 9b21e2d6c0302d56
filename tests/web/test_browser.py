"""The report and the app in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common.exceptions import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.support.wait import WebDriverWait

from burnish.web.guard import Access
from tests.report.written import MARKUP, training, write_run
from tests.web.serving import served

pytestmark = pytest.mark.slow

FLAGS = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "disable-dev-shm-usage"]
FLAGS += ["disable-background-networking", "disable-component-update"]


@pytest.fixture(scope="module")
def chromium():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (program and driver):
        give_up = pytest.fail if os.environ.get("BURNISH_REQUIRE_BROWSER") else pytest.skip
        give_up("chromium and chromedriver are not on PATH (on Debian: apt-get install chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in FLAGS + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, address, width=1200, scheme="light"):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [preference]})
        self.driver.get(str(address))

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def wait(self, condition):
        passing = (NoSuchElementException, StaleElementReferenceException)
        return WebDriverWait(self.driver, 60, 0.05, passing).until(lambda _: condition())

    def wait_for(self, selector, text):
        self.wait(lambda: text in self.find(selector).text)

    def assert_sound(self):
        """Every picture shows, nothing sticks out sideways, and the console has no complaint."""
        pictures = "[...document.images].filter(image => !image.hidden)"
        self.wait(lambda: self.run(f"return {pictures}.every(image => image.complete)"))
        assert self.run(f"return {pictures}.every(image => image.naturalWidth > 0)")
        assert self.run("return document.documentElement.scrollWidth <= innerWidth")
        assert not self.driver.get_log("browser")


@pytest.fixture
def browser(chromium):
    chromium.get("about:blank")
    chromium.get_log("browser")
    return Browser(chromium)


@pytest.mark.parametrize("name", ["scenes", "questions", "backbone", "masks", "texts"])
def test_a_report_is_whole_on_any_screen(browser, trained, name):
    grounds = set()
    for width, scheme in ((1200, "light"), (360, "dark")):
        browser.open((trained(name).path / "report.html").as_uri(), width, scheme)
        browser.assert_sound()
        assert browser.find("#verdict .badge").text == "✓ Release verified"
        assert browser.find("#examples [data-side]").is_displayed() and browser.find(".line").size["width"] > 50
        assert browser.run("return performance.getEntriesByType('resource').length") == 0
        grounds.add(browser.find("body").value_of_css_property("background-color"))
    assert len(grounds) == 2


def test_typing_searches_and_an_image_finds_itself(browser, trained, client):
    image = next(Path(trained("scenes").config["data"]["path"]).rglob("*#1.png"))
    browser.open(f"{client.base_url}/?run=scenes", 360)
    browser.wait_for("#status", "Some of")
    browser.find("#query").send_keys("two red circles")
    browser.wait_for("#status", "“two red circles”")
    expected = client.get("/api/search?run=scenes&query=two red circles&top=24").json()
    shown = browser.run("return [...document.querySelectorAll('.found img')].map(image => image.alt)")
    assert shown == [Path(hit["path"]).name for hit in expected]

    browser.find("#file").send_keys(str(image))
    browser.wait_for("#status", "Nearest to this image")
    assert browser.find(".found bdi").get_property("textContent") == MARKUP
    caption = client.post("/api/caption?run=scenes", content=image.read_bytes()).json()["text"]
    assert browser.find("#caption").get_property("textContent") == caption
    browser.assert_sound()


def test_a_dropped_file_that_is_no_image_is_explained(browser, trained, client):
    trained("backbone")
    browser.open(f"{client.base_url}/?run=backbone")
    browser.wait_for("#status", "Some of")
    assert not browser.find("#query").is_displayed()
    browser.run(
        """const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["words"], "notes.png"));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer, cancelable: true }));"""
    )
    browser.wait_for("#status", "is not an image")
    browser.find(".found").click()
    browser.wait_for("#status", "Nearest to this image")


def test_a_chosen_image_is_overlaid_with_its_classes(browser, trained, client):
    image = next(Path(trained("masks").config["data"]["path"]).glob("val/images/*.png"))
    browser.open(f"{client.base_url}/?run=masks", 360)
    browser.wait_for("#status", "Some of")
    browser.find("#file").send_keys(str(image))
    browser.wait_for("#regions", "ground")
    answer = client.post("/api/segment?run=masks", content=image.read_bytes()).json()
    assert browser.find("#overlay").get_property("src") == answer["overlay"]
    assert MARKUP in browser.find("#regions").get_property("textContent")
    browser.assert_sound()


def test_a_question_about_a_clicked_image(browser, trained, client):
    trained("questions")
    browser.open(f"{client.base_url}/?run=questions")
    browser.wait_for("#status", "Some of")
    browser.find(".found").click()
    browser.wait(lambda: browser.find("#chosen").is_displayed())
    browser.find("#question").send_keys("Where are the shapes?\n")
    browser.wait_for("#status", "%")
    assert browser.find("#answer").text.isalpha()
    browser.assert_sound()


def test_a_models_output_stays_text(browser, trained, client, monkeypatch):
    trained("texts")
    monkeypatch.setattr("burnish.recipes.seq2seq.inference.TextGenerator.generate", lambda self, text, beams: text)
    browser.open(f"{client.base_url}/?run=texts")
    browser.wait(lambda: browser.find("#input").is_displayed())
    assert browser.find("#input").get_property("value") == trained("texts").summary["next_commands"][0][-1]
    browser.find("#input").clear()
    browser.find("#input").send_keys(MARKUP)
    browser.find("#generate button").click()
    browser.wait_for("#answer", MARKUP)
    browser.assert_sound()


def test_curves_move_and_the_playground_comes_with_the_release(browser, trained, tmp_path):
    run = write_run(tmp_path / "run", training([5.0]), status="running", steps=0)
    access = Access(token="a-token-for-this-test")
    with served(run.path, access) as client:
        browser.open(f"{client.base_url}/?token={access.token}")
        browser.wait_for("#verdict", "Running, at step 1")
        write_run(run.path, training([5.0, 4.0, 3.21]), status="running", steps=0)
        browser.wait_for("#curves", "training 3.21")
        shutil.copytree(trained("texts").path / "release", tmp_path / "release").rename(run.path / "release")
        browser.wait(lambda: browser.find("#input").is_displayed())
        browser.assert_sound()
    browser.wait_for("#offline", "does not answer")


def test_the_api_page_sends_requests(browser, trained, client):
    trained("texts")
    browser.open(f"{client.base_url}/docs", 360)
    browser.find("#generate summary").click()
    browser.find("#generate [name=run]").send_keys("texts\n")
    browser.wait_for("#generate pre", '200\n{\n  "text": ')
    browser.assert_sound()
