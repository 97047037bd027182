"""The page at /. The tests marked `browser` need Chromium on PATH, or its path in CHROMIUM."""

import json
import math
import os
import re
import shutil
import signal

import pytest

from support.checkpoints import checkpoint
from support.clients import reasoning_fields
from support.servers import HELLO, Server, join, wait_for
from support.vision import ask_about, data_url, picture, saved

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> <b>&amp;</b> 東京🙂"
PHONE = {"viewport": {"width": 390, "height": 750}, "has_touch": True, "is_mobile": True}
ENDLESS = {"ignore_eos": True, "max_tokens": 130_000}


def test_it_needs_no_key_and_may_load_nothing(guarded):
    for path in "/", "/llm", "/llm/":
        reply = guarded.get(path, headers={"Authorization": None})
        assert (reply.status_code, reply.headers["content-type"][:9]) == (200, "text/html")
    assert reply.headers["content-security-policy"].startswith("default-src 'none'")
    assert "unsafe" not in reply.headers["content-security-policy"]
    assert re.findall(r' (?:src|href)="(.*?)"', reply.text) == ["data:,"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "Install Chromium, or set CHROMIUM to its path."
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=flags) as b:
        yield b


@pytest.fixture
def visit(browser, request):
    """Opens the page. Afterwards, it must have had no error and have called only under its URL."""
    urls, asked, problems = [], [], []
    with browser.new_context(ignore_https_errors=True, **getattr(request, "param", {})) as context:
        page = context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))

        def visit(url, max_tokens="12"):
            urls.append(url)
            page.goto(url)
            page.get_by_label("Temperature").fill("0")
            if max_tokens:
                page.get_by_label("Max tokens").fill(max_tokens)
            return page

        yield visit
    assert not problems and all(url.startswith(urls[0]) for url in asked)


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def say(page, text):
    """The reply, once it has ended."""
    reply = page.locator(".assistant").nth(page.locator(".assistant:not(.unsent)").count())
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    expect(reply.locator(".note, .error")).to_be_visible()
    return reply


def press(page, name):
    page.get_by_role("button", name=name).click()


def start(page, text="hello"):
    page.get_by_label("Message").fill(text)
    press(page, "Send")


def sent_for(page, text):
    """The body of the request that a message makes."""
    with page.expect_request(re.compile("/completions$")) as request:
        say(page, text)
    return request.value.post_data_json


def wait_until(page, condition):
    wait_for(
        lambda: page.evaluate(f"{{ const log = document.getElementById('log'); {condition} }}"), 30
    )


def text_of(reply, part=".text"):
    return reply.locator(part).text_content()


def content(chat):
    return chat["choices"][0]["message"]["content"]


def add_fields(page, **fields):
    """The page has no setting for these, which decide what the model says."""

    def forward(route):
        route.continue_(post_data=route.request.post_data_json | fields)

    page.route(re.compile("/completions$"), forward)


@pytest.mark.browser
def test_a_conversation_has_its_history_and_settings(visit, server):
    page = visit(server.url)
    first = content(server.chat(max_tokens=12))
    reply = say(page, "hello")
    assert text_of(reply) == first and text_of(reply, ".note").startswith("12 tokens")
    for label, value in ("System", "a fox"), ("Temp", "1.5"), ("Top k", "9"), ("Seed", "7"):
        page.get_by_label(label).fill(value)
    system, settings = {"role": "system", "content": "a fox"}, {"top_k": 9, "seed": 7}
    for history in [*HELLO, {"role": "assistant", "content": first}], []:
        chat = server.chat([system, *history, *HELLO], max_tokens=12, temperature=1.5, **settings)
        assert text_of(say(page, "hello")) == content(chat)
        page.get_by_role("button", name="New chat").click()


@pytest.mark.browser
def test_markup_stays_text(visit, server):
    page = visit(server.url)
    add_fields(page, guided_choice=[MARKUP], max_tokens=200)
    page.get_by_label("Token probabilities").check()
    reply = say(page, MARKUP)
    assert text_of(reply) == text_of(page, ".user") == MARKUP
    assert text_of(reply, ".tokens").startswith(MARKUP)
    assert page.locator("#log :is(img, script, b)").count() == 0


@pytest.mark.browser
@pytest.mark.parametrize("mode", ["chat", "completion"])
def test_token_probabilities(visit, server, mode):
    page = visit(server.url)
    page.locator("#mode").select_option(mode)
    page.get_by_label("Token probabilities").check()
    reply = say(page, "hello")
    prompt = server.json("/tokenize", messages=HELLO)["tokens"] if mode == "chat" else "hello"
    scores = server.complete(prompt, max_tokens=2, logprobs=5)["choices"][0]["logprobs"]
    reply.locator(".tokens span").first.focus()
    for top in scores["top_logprobs"]:
        shown = page.get_by_role("tooltip").locator("span:last-child").all_text_contents()
        assert {f"{100 * math.exp(score):.1f}%" for score in top.values()} <= set(shown)
        page.keyboard.press("ArrowRight")
    page.get_by_label("Token probabilities").uncheck()
    expect(reply.locator(".tokens")).to_be_hidden()
    expect(reply.locator(".text")).to_be_visible()


@pytest.mark.browser
def test_a_stream_shows_in_the_charts_and_can_be_stopped(visit, server):
    page = visit(server.url)
    add_fields(page, **ENDLESS)
    page.get_by_label("Message").fill("hello")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".assistant .text")).not_to_be_empty()
    for title in "Throughput", "Latency", "Queue", "Cache":
        chart = page.locator("figure", has_text=title)
        expect(chart.locator("dd.first")).to_have_text(re.compile("[1-9]"))
        expect(chart.locator("path.first").first).to_have_attribute("d", re.compile("L"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped")
    wait_for(server.is_idle, 20)
    expect(page.locator("figure", has_text="Queue").locator("dd.first")).to_have_text("0")


@pytest.mark.browser
def test_a_refusal_is_shown_and_the_message_is_kept(visit, server):
    page = visit(server.url)
    page.get_by_label("Top p").fill("5")
    assert "top_p must be at most 1" in text_of(say(page, "hello"), ".error")
    expect(page.get_by_label("Message")).to_have_value("hello")
    page.get_by_label("Top p").fill("")
    assert text_of(say(page, "hello")) == content(server.chat(max_tokens=12))
    assert page.locator(".user").count() == 1 and page.locator(".error").count() == 0


@pytest.mark.browser
@pytest.mark.parametrize("root", ["/llm", "/llm/"])
def test_behind_a_key_and_a_root_path(visit, guarded, root):
    page = visit(guarded.url + root)
    expect(page.get_by_role("status")).to_have_text("An API key is needed")
    for key, status in ("wrong", "The API key is wrong"), (" 0123 ", "Ready"):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Connect").click()
        expect(page.get_by_role("status")).to_have_text(status)
    assert page.locator("#model option").all_text_contents() == ["first", "second"]
    add_fields(page, **reasoning_fields(guarded))
    assert text_of(say(page, "hello"), "details div") == "x" * 12


@pytest.mark.browser
def test_a_key_with_a_curly_quote(visit, guarded):
    page = visit(guarded.url + "/llm/")
    page.get_by_label("API key").fill("“0123”")
    press(page, "Connect")
    for _ in range(2):
        expect(page.get_by_role("status")).to_contain_text("The API key is wrong. Is its “")
        expect(page.get_by_label("API key")).to_be_visible()
        page.reload()
    page.get_by_label("API key").fill("-“voilà")
    press(page, "Connect")
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(page.get_by_label("Message")).to_be_focused()


@pytest.mark.browser
@pytest.mark.parametrize("visit", [{}, PHONE], indirect=True, ids=["desktop", "phone"])
def test_an_error_is_in_view_after_a_long_message(visit, server):
    page = visit(server.url)
    say(page, "line\n" * 40)
    page.get_by_label("Top p").fill("5")
    error = say(page, "one\ntwo\nthree\nfour").locator(".error")
    expect(page.get_by_label("Message")).to_have_value("one\ntwo\nthree\nfour")
    expect(error).to_be_in_viewport(ratio=1)


@pytest.mark.browser
def test_only_scrolling_up_stops_the_scrolling(visit, server):
    page = visit(server.url)
    add_fields(page, **ENDLESS)

    def grow():
        wait_until(
            page, f"log.scrollHeight > {page.locator('#log').evaluate('x => x.scrollHeight')}"
        )

    at_end = "log.scrollHeight - log.scrollTop - log.clientHeight < 4"
    start(page, "line\n" * 40)
    grow()
    page.get_by_label("Message").fill("a\n" * 6)
    grow()
    wait_until(page, at_end)
    page.locator("#log").evaluate("log => log.scrollTop = 100")
    grow()
    grow()
    wait_until(page, "log.scrollTop == 100")
    scroll_as_it_grows = "log.scrollTop = log.scrollHeight; log.style.paddingBottom = '200px'"
    page.locator("#log").evaluate(f"log => {{ {scroll_as_it_grows} }}")
    grow()
    wait_until(page, at_end)


@pytest.mark.browser
def test_a_message_stopped_before_its_reply_returns_to_the_box(visit, server):
    page = visit(server.url)
    held = []
    page.route(re.compile("/completions$"), lambda route: held.append(route), times=1)
    start(page, "first")
    page.get_by_label("Message").fill("typed since")
    press(page, "Stop")
    expect(page.get_by_label("Message")).to_have_value("first\ntyped since")
    expect(page.get_by_role("log")).to_be_empty()
    held[0].abort()
    assert sent_for(page, "hello")["messages"] == HELLO


@pytest.mark.browser
def test_a_double_click_sends_once_and_stops_nothing(visit, server):
    page = visit(server.url, max_tokens="100")
    page.get_by_label("Message").fill("hello")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".note")).to_contain_text("tokens")
    reply = {"role": "assistant", "content": text_of(page, ".assistant .text")}
    assert sent_for(page, "hello")["messages"] == [*HELLO, reply, *HELLO]


@pytest.mark.browser
def test_a_change_of_mode_and_a_reload_lose_nothing(visit, server):
    page = visit(server.url)
    page.get_by_label("System").fill("a fox")
    page.get_by_label("Token probabilities").check()
    logs, first = {}, text_of(say(page, "hello"))
    for mode in "completion", "chat":
        page.locator("#mode").select_option(mode)
        say(page, f"in {mode}")
        logs[mode] = page.get_by_role("log").inner_html()
    page.get_by_label("Message").fill("a draft")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("a draft")
    for mode, log in logs.items():
        page.locator("#mode").select_option(mode)
        expect(page.locator(".tokens").first).to_be_visible()
        assert page.get_by_role("log").inner_html() == log
    body = sent_for(page, "again")
    assert [x["content"] for x in body["messages"][:4]] == ["a fox", "hello", first, "in chat"]
    assert (body["temperature"], body["max_tokens"], body["logprobs"]) == (0, 12, True)
    press(page, "New chat")
    page.reload()
    expect(page.get_by_role("log")).to_be_empty()


@pytest.mark.browser
def test_a_reload_keeps_a_reply_that_was_under_way(visit, server):
    page = visit(server.url)
    add_fields(page, **ENDLESS)
    start(page)
    expect(page.locator(".assistant .text")).not_to_be_empty()
    begun = text_of(page, ".assistant .text")
    page.reload()
    expect(page.locator(".user")).to_have_text("hello")
    assert text_of(page, ".assistant .text").startswith(begun)


@pytest.mark.browser
def test_a_frozen_or_killed_server_shows_no_work(visit, model):
    with Server(model) as server:
        page = visit(server.ready().url)
        running = page.locator("figure", has_text="Queue").locator("dd.first")

        def shows(status):
            expect(page.get_by_role("status")).to_contain_text(status)
            if status == "Ready":
                expect(running).to_have_text("1")
            else:
                expect(page.locator("figure dd")).to_have_text(["\N{EN DASH}"] * 8)

        add_fields(page, **ENDLESS)
        start(page)
        shows("Ready")
        for frozen, status in ([server.process], "doesn't answer"), (server.children(), "progress"):
            for number, expected in (signal.SIGSTOP, status), (signal.SIGCONT, "Ready"):
                for process in frozen:
                    process.send_signal(number)
                shows(expected)
        server.process.kill()
        shows("doesn't answer")
        expect(page.locator(".error")).to_have_text("The server doesn't answer")


@pytest.mark.browser
def test_a_decimal_comma(visit, server):
    page = visit(server.url)
    page.get_by_label("Temperature").clear()
    page.get_by_label("Temperature").press_sequentially("0,7")
    assert sent_for(page, "hello")["temperature"] == 0.7
    for label, text in ("Max tokens", "1,000"), ("Top p", "0.9.1"), ("Seed", str(2**60 + 1)):
        page.get_by_label(label).fill(text)
        start(page)
        expect(page.get_by_label(label)).to_be_focused()
        page.get_by_label(label).fill("1")
    assert page.locator(".user").count() == 1


@pytest.fixture(scope="module")
def short(model):
    with Server(model, "--max-model-len", 64) as server:
        yield server.ready()


@pytest.mark.browser
@pytest.mark.parametrize("mode", ["chat", "completion"])
def test_the_first_message_works_in_a_short_context(visit, short, mode):
    page = visit(short.url, max_tokens=None)
    page.locator("#mode").select_option(mode)
    assert re.match(r"\d+ token", text_of(say(page, "hello"), ".note, .error"))


@pytest.mark.browser
def test_a_full_conversation_suggests_a_new_chat(visit, short):
    page = visit(short.url, max_tokens="64")
    add_fields(page, ignore_eos=True)
    error = text_of(say(page, "7" * 100), ".error")
    assert error == "This doesn't fit the model's context of 64 tokens. Shorten it."
    assert "start a new chat" in text_of(say(page, "hello"), ".note")
    error = text_of(say(page, "more"), ".error")
    assert error.endswith("the model's context of 64 tokens. Start a new chat.")
    press(page, "New chat")
    expect(page.get_by_label("Message")).to_have_value("more")


@pytest.mark.browser
@pytest.mark.parametrize("stream_interval", [1, 5])
def test_continued_text_keeps_characters_that_span_tokens(visit, server, stream_interval):
    page, text = visit(server.url), "a 東京 🙂🦊 and 日本語, ok"

    def forward(route):
        """Joins chunks, as a busy server does."""
        chunks = server.stream("/v1/completions", **route.request.post_data_json | fields)
        *chunks, usage = chunks
        groups = (chunks[i : i + stream_interval] for i in range(0, len(chunks), stream_interval))
        events = [*({"choices": join(group)} for group in groups), usage]
        route.fulfill(body="".join(f"data: {json.dumps(x)}\n\n" for x in events) + "data: [DONE]\n")

    fields = {"guided_choice": [text], "max_tokens": 200}
    page.route(re.compile("/completions$"), forward)
    page.locator("#mode").select_option("completion")
    page.get_by_label("Token probabilities").check()
    reply = say(page, "hello")
    assert text_of(reply, ".tokens").startswith(text)
    reply.locator(".part").first.focus()
    expect(page.get_by_role("tooltip")).to_contain_text("part of a character")
    assert "\ufffd" not in page.get_by_role("tooltip").text_content()


@pytest.mark.browser
def test_focus_stays_in_the_composer_and_can_be_seen(visit, server):
    page = visit(server.url)
    add_fields(page, **ENDLESS)
    page.get_by_label("Message").fill("hello")
    for name in "Send", "Stop":
        for _ in "Add image", "New chat", name:
            page.keyboard.press("Tab")
        expect(button := page.get_by_role("button", name=name)).to_be_focused()
        assert button.evaluate("x => parseFloat(getComputedStyle(x).outlineOffset)") >= 2
        page.keyboard.press("Enter")
        expect(page.get_by_label("Message")).to_be_focused()


@pytest.mark.browser
@pytest.mark.parametrize("visit", [PHONE], indirect=True, ids=["phone"])
def test_a_tooltip_goes_away_on_a_phone(visit, server):
    page = visit(server.url)
    page.get_by_label("Token probabilities").check()
    token = say(page, "line\n" * 40).locator(".tokens span").first
    for leave in (
        lambda: page.locator("#log").evaluate("log => log.scrollTop -= 30"),
        lambda: page.evaluate("scrollBy(0, 30)"),
        lambda: page.locator(".note").tap(),
    ):
        token.scroll_into_view_if_needed()
        token.tap()
        expect(page.get_by_role("tooltip")).to_be_visible()
        leave()
        expect(page.get_by_role("tooltip")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.browser
def test_code_has_a_fixed_width_font(visit, server):
    page, text = visit(server.url), "Call `f`:\n````py\nif x:\n```\n    <b>\n````\nDone, ok."
    add_fields(page, guided_choice=[text], max_tokens=200)
    page.get_by_label("Token probabilities").check()
    reply = say(page, text)
    assert "".join(reply.locator(".code").all_text_contents()) == "if x:\n```\n    <b>\n````\n"
    for article in reply.locator(".text"), page.locator(".user"):
        assert article.text_content() == text
        code = article.locator("code, pre")
        assert code.all_text_contents() == ["`f`", "````py\nif x:\n```\n    <b>\n````\n"]
        for each in code.all():
            expect(each).to_have_css("font-family", re.compile("monospace"))


@pytest.mark.browser
def test_an_image_goes_with_its_message(visit):
    image = {"name": "a <b>.png", "mimeType": "image/png", "buffer": saved(picture(40, 30))}
    notes = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"hello"}
    with Server(checkpoint("qwen3-vl")) as server:
        page = visit(server.ready().url)
        page.locator("#files").set_input_files([image | {"buffer": b"not one"}, notes])
        expect(page.locator("#attached .error")).to_have_text("notes.txt isn't an image.")
        assert "Image 0" in text_of(say(page, "what is this"), ".error")
        press(page, "Remove a <b>.png")  # It came back, with its message.
        page.locator("#files").set_input_files(image)
        expected = server.chat(ask_about(data_url(image["buffer"])), max_tokens=12)
        expect(page.locator("#attached img")).to_have_count(1)
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".assistant .note")).to_be_visible()
        assert text_of(page.locator(".assistant")) == content(expected)
        page.reload()
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 40)
        first, _, second = sent_for(page, "and now")["messages"]
        assert [first] == ask_about(data_url(image["buffer"])) and second["content"] == "and now"
