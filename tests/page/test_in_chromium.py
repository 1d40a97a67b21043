"""The page in a real browser, against real servers."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.images.pictures import SMOL_VLM, disc
from tests.pooling.shared import MINI_LM
from tests.support.servers import serving

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)

HOSTILE = (
    "<img src=x onerror=alert(1)><script>alert(2)</script>\n\n![a](http://other.example/a.png) "
    "[b](javascript:alert(3))\n\n```py\nprint('<b>')\n```\n"
)
GIVE_A_FILE = """(field, [event, bytes]) => {
    const data = new DataTransfer(), Kind = event === "paste" ? ClipboardEvent : DragEvent;
    data.items.add(new File([new Uint8Array(bytes)], `${event}.png`, { type: "image/png" }));
    field.dispatchEvent(new Kind(event, { clipboardData: data, dataTransfer: data, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, chromium_sandbox=os.geteuid() != 0)


@contextmanager
def opened(browser, server):
    """Whatever a test does, nothing leaves the server's origin, and no script fails or is refused."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, urls, faults = context.new_page(), [], []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.goto(server.url)
        yield page
        assert faults == []
        assert [url for url in urls if not url.startswith((f"{server.url}/", "data:"))] == []


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.fixture
def page(browser, server):
    with opened(browser, server) as page:
        give_key(page, "wrong")
        expect(page.get_by_text("That key is wrong.")).to_be_visible()
        give_key(page, server.key)
        expect(page.locator("#model")).to_have_value("small")
        yield page


def say(page, text):
    page.locator("#prompt").fill(text)
    page.keyboard.press("Enter")


def change_requests(page, **fields):
    def changed(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.unroute("**/chat/completions")
    page.route("**/chat/completions", changed)


def test_a_chat_is_edited_retried_stopped_and_kept(page):
    change_requests(page, temperature=0, max_tokens=24)
    say(page, "What is the capital of France?")
    reply, retry = page.get_by_role("article", name="Reply"), page.get_by_role("button", name="Retry")
    expect(reply).to_contain_text("Paris")
    retry.wait_for()
    page.get_by_role("button", name="Edit").press("Enter")
    page.get_by_label("Edited message").fill("What is the capital of Italy?")
    page.keyboard.press("Enter")
    expect(reply).to_contain_text("Rome")
    retry.wait_for()
    change_requests(page, temperature=0, ignore_eos=True)
    retry.click()
    expect(reply).to_contain_text("Rome")
    page.get_by_role("button", name="Stop").click()
    expect(reply).to_contain_text("stopped")
    page.reload()
    expect(reply).to_contain_text("Rome")
    page.get_by_role("button", name="New chat").click()
    expect(reply).to_have_count(0)
    page.get_by_role("button", name="What is the capital of Italy?", exact=True).click()
    expect(reply).to_contain_text("Rome")


def test_what_is_written_stays_text_and_code_is_copied(page):
    change_requests(page, guided_choice=[HOSTILE])
    say(page, HOSTILE)
    page.get_by_role("button", name="Retry").wait_for()
    expect(page.locator(".raw")).to_have_count(0)
    expect(page.locator(".markdown")).to_contain_text("<script>alert(2)</script>")
    assert page.locator("main :is(img, script, b, [href^=javascript])").count() == 0
    page.evaluate(
        "window.kept = navigator.clipboard; delete Navigator.prototype.clipboard"
    )  # as on plain http
    page.locator(".code button").click()
    assert page.evaluate("kept.readText()") == "print('<b>')\n"


def test_thinking_is_folded_a_long_reply_is_whole_and_an_error_is_shown(page):
    text = "A *word*.\n\n" * 2000 + "```\n" + "x = 1\n" * 4000 + "```\nThe end."
    events = [{"choices": [{"delta": delta}]} for delta in ({"reasoning": "Hmm."}, {"content": text})]
    body = "".join(f"data: {json.dumps(one)}\n\n" for one in (*events, {"error": {"message": "It broke."}}))
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_have_text("It broke.")
    expect(page.locator(".raw")).to_have_count(0)
    assert page.locator(".markdown em").count() == 2000
    assert "".join(page.locator(".code pre").all_text_contents()) == "x = 1\n" * 4000
    expect(page.get_by_text("Hmm.")).to_be_hidden()
    page.get_by_text("Thinking").press("Enter")
    expect(page.get_by_text("Hmm.")).to_be_visible()


def test_enter_in_an_input_method_sends_nothing(page):
    page.locator("#prompt").fill("にほん")
    page.locator("#prompt").dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(page.locator("#prompt")).to_have_value("にほん")


def test_status_and_what_fits_at_a_phones_width(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_role("link", name="Status").press("Enter")
    expect(page.locator(".state")).to_have_text("loaded")
    page.get_by_role("link", name="What fits?").press("Enter")
    expect(page.locator("#answer .code")).to_contain_text("xpu-llm serve --model Qwen/Qwen3-8B --device xpu")
    expect(page.locator("#answer svg")).to_have_count(2)
    assert page.locator("main").evaluate("main => main.scrollWidth") <= 360
    page.locator("[name=format]").select_option("stored")
    expect(page.locator("#answer h2").first).not_to_have_text("It fits")


def test_an_image_goes_to_the_model_that_takes_it(browser, small_model, tmp_path):
    disc("red").save(tmp_path / "red.png")
    seeing = {"model": SMOL_VLM, "served-model-name": "seeing", "mm-processor-kwargs": {"max_pixels": 262144}}
    embedding = {"model": MINI_LM, "max-model-len": 256}
    models = [{"model": str(small_model), "served-model-name": "small"}, embedding, seeing]
    settings = {"max-model-len": 512, "load-in-low-bit": "sym_int8", "models": models}
    (tmp_path / "models.yaml").write_text(json.dumps(settings))
    with serving("--config", tmp_path / "models.yaml") as server, opened(browser, server) as page:
        expect(page.locator("#model")).to_have_value("small")
        expect(page.locator("#model option")).to_have_text(["small", "seeing"])
        expect(page.locator("#attach")).to_be_hidden()
        page.locator("#model").select_option("seeing")
        for event in ("paste", "drop"):
            page.locator("#prompt").evaluate(GIVE_A_FILE, [event, list((tmp_path / "red.png").read_bytes())])
            page.get_by_role("button", name=f"Remove {event}.png").click()
        page.locator("#files").set_input_files(tmp_path / "red.png")
        page.locator("#attached img").wait_for()
        change_requests(page, temperature=0, max_tokens=12)
        say(page, "What color is the circle?")
        expect(page.get_by_text("Loading seeing")).to_be_visible()
        expect(page.locator(".markdown")).to_contain_text("red", ignore_case=True)
