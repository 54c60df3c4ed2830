import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import NAME, PATIENCE, serving

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> &lt; €"


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, timeout=1000 * PATIENCE)


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.set_default_timeout(1000 * PATIENCE)
    yield page
    page.close()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_both_sides_text_stays_text_and_the_history_is_sent(page, server, says):
    says(f"<b>{MARKUP}")
    page.goto(server.url)
    expect(page.get_by_role("heading")).to_have_text(NAME)
    say(page, MARKUP)
    expect(page.get_by_role("status")).to_contain_text("tokens in")
    assert page.locator("#log p").all_text_contents() == [MARKUP, f"<b>{MARKUP}"]
    assert (page.locator("#log p *").count(), page.title()) == (0, "Tilework")

    expect(page.locator("#send")).to_have_text("Send")
    with page.expect_request("**/chat/completions") as sent:
        say(page, "More")
    contents = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert contents == [MARKUP, f"<b>{MARKUP}", "More"]


def test_the_page_asks_for_the_key_and_can_stop_a_reply(page, model, says, gate):
    says("ab")
    with serving(model, api_key="key") as server:
        page.goto(server.url)
        expect(page.get_by_role("status")).to_contain_text("API key")
        page.get_by_label("API key").fill("key")
        say(page, "Hello")
        gate.allow(1)
        expect(page.locator(".assistant")).to_have_text("a")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#send")).to_have_text("Send")
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("#log p")).to_have_count(0)
