import re
import shutil

import pytest

from tests.server.process import serving
from tests.server.scripted import MARKUP

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    # It may look up no name at all, so it reaches nothing but the server.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=offline)


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def say(page, text):
    """Gives the messages that the page sends."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_label("Message").press("Enter")
    return [(x["role"], x["content"]) for x in sent.value.post_data_json["messages"]]


def test_a_conversation(page, scripted):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(scripted.url)
    expect(page.locator("#model")).to_have_text("scripted.gguf")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    assert say(page, MARKUP) == [("system", "Be brief."), ("user", MARKUP)]
    expect(page.locator(".speed")).to_contain_text("7 tokens")
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator(".text")).to_contain_text(f"{MARKUP} is <b>")
    assert page.locator("#log img, #log b").count() == 0
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()

    assert [role for role, _ in say(page, "More")] == ["system", "user", "assistant", "user"]
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_role("button", name="New chat").click()
    assert len(say(page, "x" * 2000)) == 2
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value("x" * 2000)
    assert page.locator("article").count() == 0
    assert all(url.startswith(scripted.url) for url in fetched)


def test_the_key_streaming_and_stop(page, path):
    with serving(path, "-t", 1, "--api-key", "secret", "--ignore-eos") as server:
        server.http.headers["authorization"] = "Bearer secret"
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        say(page, "Hello")
        expect(page.locator(".speed")).to_have_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s"))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".speed")).to_contain_text("stopped")
        server.wait_until_idle()
        assert page.locator(".text").text_content()
