import json
import os
import re
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.browser import chromium
from tests.support.server import serving, wait_until

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>it's $(bold)</b>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@contextmanager
def opened(browser, server, **options):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{server.url}/ui")
        yield page
        assert not faults
        assert all(url.startswith(server.url) for url in urls)


@pytest.fixture
def page(browser, small_server):
    with opened(browser, small_server) as page:
        yield page


def send(page, text, **settings):
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answered(page, turn=0):
    article = page.locator("article").nth(turn)
    expect(article.locator(".facts")).to_contain_text("seed")
    return article.locator(".answer").text_content()


def copied_curl(page, **environment):
    page.get_by_text("Copy as curl").last.click()
    expect(page.get_by_text("Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    output = subprocess.check_output(f"{command} -s --noproxy '*'", shell=True, env=os.environ | environment)
    return command, json.loads(output)["choices"][0]


def test_a_conversation_is_the_apis_own(page, small_server):
    settings = {"seed": 7, "max_tokens": 20, "temperature": 0.9, "top_k": 30}
    send(page, "Name a bird.", system="Be brief.", **settings)
    first = answered(page)
    send(page, "And a fish, in 日本語?")
    second = answered(page, 1)
    turns = [("system", "Be brief."), ("user", "Name a bird."), ("assistant", first)]
    messages = [
        {"role": role, "content": text} for role, text in [*turns, ("user", "And a fish, in 日本語?")]
    ]
    assert first == small_server.chat(messages[:2], **settings)["choices"][0]["message"]["content"]
    (expected,) = small_server.chat(messages, **settings)["choices"]
    assert second == expected["message"]["content"]
    facts = rf"seed 7 · finish: {expected['finish_reason']} · \d+ tokens · \d+ tokens/s"
    expect(page.locator(".facts").last).to_have_text(re.compile(facts))


def test_the_keyboard_reaches_each_tokens_alternatives(page, small_server):
    send(page, "Tell me about owls.", temperature=0, max_tokens=8)
    answered(page)
    reply = small_server.chat(
        "Tell me about owls.", temperature=0, max_tokens=8, logprobs=True, top_logprobs=5
    )
    score = reply["choices"][0]["logprobs"]["content"][1]
    for key in ["Shift+Tab"] * 3 + ["ArrowRight"]:
        page.keyboard.press(key)
    expect(page.locator(".token:focus")).to_have_text(score["token"])
    shown = page.get_by_role("tooltip").locator("code").all_text_contents()
    assert [json.loads(token) for token in shown] == [other["token"] for other in score["top_logprobs"]]
    colours = page.locator(".token").evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)")
    assert len(set(colours)) > 2


def test_a_replay_runs_among_15_others_and_is_identical(page):
    send(page, "Tell me a story.", max_tokens=24)
    answered(page)
    page.get_by_text("Replay in a crowd").click()
    expect(page.locator(".verdict")).to_contain_text("Identical")
    assert page.locator("path[d]").count() == 16


def test_a_replay_that_differs_says_so(page):
    send(page, "Tell me a story.", max_tokens=12, seed=1)
    answered(page)
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | {"max_tokens": 5})),
    )
    page.get_by_text("Replay in a crowd").click()
    expect(page.locator(".verdict")).to_contain_text("Different, from token 4")


def test_markup_stays_text_in_the_page_and_in_the_command(page):
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(
            post_data=json.dumps(route.request.post_data_json | {"guided_choice": [MARKUP]})
        ),
    )
    send(page, MARKUP, max_tokens=64)
    assert answered(page) == page.locator(".question").text_content() == MARKUP
    assert page.locator("article img, article b").count() == 0
    command, _ = copied_curl(page)
    echoed = subprocess.check_output(f'curl() {{ printf %s "$5"; }}; {command}', shell=True)
    assert json.loads(echoed)["messages"] == [{"role": "user", "content": MARKUP}]


def test_stop_frees_the_server_and_keeps_what_came(page, small_server):
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(
            post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True})
        ),
    )
    send(page, "Count.", max_tokens=8000)
    expect(page.locator(".token").first).to_be_visible()
    page.keyboard.press("Escape")
    assert answered(page)
    expect(page.locator(".facts")).to_contain_text("interrupted")
    wait_until(small_server.is_idle, 20)


def test_a_refused_request_says_why_and_keeps_the_question(page):
    send(page, "Hello", repetition_penalty=0)
    expect(page.get_by_role("status")).to_contain_text("repetition_penalty")
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_a_narrow_dark_screen(browser, small_server):
    with opened(browser, small_server, viewport={"width": 360, "height": 640}, color_scheme="dark") as page:
        page.get_by_text("Settings").click()
        send(page, "x" * 200, max_tokens=16)
        answered(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", colour))) < 64


def test_an_api_key_and_a_model_without_a_template(browser, tmp_path):
    model = tiny.write_model(tmp_path / "base")
    (model / "tokenizer_config.json").write_text("{}")
    with serving(model, "--api-key", "sesame") as server, opened(browser, server) as page:
        expect(page.get_by_role("status")).to_have_text("This server needs an API key.")
        page.keyboard.type("sesame")
        send(page, "Once upon a time", max_tokens=10)
        answer = answered(page)
        command, choice = copied_curl(page, ELINVAR_API_KEY="sesame")
        assert "sesame" not in command
        assert choice["text"] == answer
        assert server.http.get("/ui/..%2Froutes.py").status_code == 404
