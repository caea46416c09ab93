import json
import os
import re
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import trustme
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.browser import chromium
from tests.support.proxy import free_port, nginx
from tests.support.server import COMMAND, running, serving, wait_until

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>it's $(bold)</b>"
NARROW = {"width": 360, "height": 640}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium(loopback_names=["llm.example", "other.example", "localhost"]) as launched:
        yield launched


@contextmanager
def opened(browser, url, path="/ui", **options):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(url + path)
        yield page
        assert not faults
        assert all(each.startswith(f"{url}/") for each in urls)


@pytest.fixture
def page(browser, small_server):
    with opened(browser, small_server.url) as page:
        yield page


@pytest.fixture
def tiny_page(browser, tiny_server):
    with opened(browser, tiny_server.url) as page:
        yield page


def add_to_chats(page, **fields):
    """Gives the page's chat requests fields that its form lacks."""
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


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
    send(page, "Tell me a story.", max_tokens=32, seed=1)
    answered(page)
    page.get_by_text("Replay in a crowd").click()
    expect(page.locator(".verdict")).to_have_text(re.compile("Identical.*among 15 others"))
    assert page.locator("path[d]").count() == 16


def test_a_replay_that_differs_says_so(page):
    send(page, "Tell me a story.", max_tokens=12, seed=1)
    answered(page)
    add_to_chats(page, max_tokens=5)
    page.get_by_text("Replay in a crowd").click()
    expect(page.locator(".verdict")).to_contain_text("Different, from token 4")


def test_markup_stays_text_in_the_page_and_in_the_command(page):
    add_to_chats(page, guided_choice=[MARKUP])
    send(page, MARKUP, max_tokens=64)
    assert answered(page) == page.locator(".question").text_content() == MARKUP
    assert page.locator("article img, article b").count() == 0
    command, _ = copied_curl(page)
    echoed = subprocess.check_output(f'curl() {{ printf %s "$5"; }}; {command}', shell=True)
    assert json.loads(echoed)["messages"] == [{"role": "user", "content": MARKUP}]


def test_stop_frees_the_server_and_keeps_what_came(page, small_server):
    add_to_chats(page, ignore_eos=True)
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
    with opened(browser, small_server.url, viewport=NARROW, color_scheme="dark") as page:
        page.get_by_text("Settings").click()
        send(page, "x" * 200, max_tokens=16)
        answered(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", colour))) < 64


def test_clicks_and_escape_do_only_what_they_say(page):
    add_to_chats(page, ignore_eos=True)
    page.locator("[name=max_tokens]").fill("8000")
    message = page.get_by_label("Message")
    message.fill("Count.")
    button(page, "Send").dblclick()
    expect(page.locator(".token").nth(3)).to_be_visible()
    page.locator("h1").click()
    page.keyboard.press("Escape")
    answered(page)

    send(page, "Go on.")
    expect(page.locator("article").nth(1).locator(".token").first).to_be_visible()
    message.fill("A draft")
    # While the page scrolls, the button moves by parts of a pixel, and Playwright would wait for it to rest.
    button(page, "Stop").dblclick(force=True)
    answered(page, 1)
    expect(page.locator(".facts").last).to_contain_text("interrupted")
    expect(button(page, "Send")).to_be_enabled()
    expect(message).to_have_value("A draft")
    expect(message).to_be_focused()
    assert page.locator(".question").all_text_contents() == ["Count.", "Go on."]


def test_tokens_that_come_at_once_are_laid_out_together_and_followed(page):
    """Laying each out would freeze the page, Stop included."""
    page.set_viewport_size(NARROW)

    def answer_at_once(route):
        body = route.request.post_data_json | {"ignore_eos": True}
        route.fulfill(response=route.fetch(post_data=json.dumps(body)))

    page.route("**/chat/completions", answer_at_once)
    inspector = page.context.new_cdp_session(page)
    inspector.send("Performance.enable")
    send(page, "Count.", max_tokens=600)
    answered(page)
    metrics = {each["name"]: each["value"] for each in inspector.send("Performance.getMetrics")["metrics"]}
    assert metrics["LayoutCount"] < 100
    expect(page.locator(".token").last).to_be_in_viewport()
    expect(page.locator(".token").first).not_to_be_in_viewport()


def test_numbers_are_read_as_people_type_them(tiny_page):
    page = tiny_page
    seeds = {"42 ": 42, "-1": None, "-5": -5, "\uff17": 7, str(2**64 - 1): 2**64 - 1}
    for turn, (typed, seed) in enumerate(seeds.items()):
        with page.expect_request("**/chat/completions") as sent:
            send(page, "Hello", seed=typed, temperature=" 0,7", max_tokens="3 ")
        body = sent.value.post_data_json
        assert (body.get("seed"), body["temperature"], body["max_tokens"]) == (seed, 0.7, 3)
        answer = answered(page, turn)
    expect(page.locator(".facts").last).to_contain_text(f"seed {2**64 - 1}")
    assert copied_curl(page)[1]["message"]["content"] == answer
    for name, typed, said in [
        ("seed", str(2**64), "seed"),
        ("seed", "4.2", "Seed must be a whole number"),
        ("max_tokens", "1,000", "Max tokens must be a whole number"),
    ]:
        send(page, "Hello", **{name: typed})
        expect(page.get_by_role("status")).to_contain_text(said)
        expect(page.locator("[aria-invalid]")).to_have_attribute("name", name)
        expect(page.get_by_label("Message")).to_have_value("Hello")


def test_the_alternatives_keep_to_their_token_and_show_parts_of_characters(tiny_page):
    page = tiny_page
    add_to_chats(page, guided_choice=["🦉" + "\n." * 60])
    send(page, "Hello")
    answered(page)
    tooltip = page.get_by_role("tooltip")
    owl = page.locator(".token", has_text="🦉")
    owl.hover()
    expect(tooltip.locator(".chosen")).to_contain_text('"🦉"part of a character: 89')
    assert "bytes:" not in tooltip.text_content()
    page.mouse.move(0, 0)
    owl.focus()
    gap = tooltip.bounding_box()["y"] - owl.bounding_box()["y"]
    page.evaluate("scrollBy(0, 10)")
    wait_until(lambda: tooltip.bounding_box()["y"] - owl.bounding_box()["y"] == pytest.approx(gap, abs=1), 10)
    page.evaluate("scrollBy(0, 1000)")
    expect(tooltip).to_be_hidden()
    expect(button(page, "New chat")).to_be_in_viewport()


def test_a_full_context_points_to_a_new_chat(tiny_page):
    page = tiny_page
    status = page.get_by_role("status")
    send(page, "x" * 5000)
    expect(status).to_contain_text("The message is too long")
    add_to_chats(page, ignore_eos=True)
    send(page, "x" * 4070)
    expect(status).to_contain_text("has filled the model's context. Press New chat")
    send(page, "x" * 100)
    expect(status).to_contain_text("too long for the model's context. Press New chat")
    button(page, "New chat").click()
    expect(status).to_be_empty()
    expect(page.get_by_label("Message")).to_have_value("x" * 100)
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()


def test_a_reload_keeps_the_chat_and_the_settings(tiny_page):
    page = tiny_page
    send(page, "Hello", system="Be brief.", max_tokens=12)
    first = answered(page)
    facts = page.locator(".facts").text_content()
    page.locator("#shade").uncheck()
    page.get_by_label("Message").fill("A draft")
    page.reload()
    assert (answered(page), page.locator(".facts").text_content()) == (first, facts)
    expect(page.locator("[name=system]")).to_have_value("Be brief.")
    expect(page.locator("#shade")).not_to_be_checked()
    expect(page.get_by_label("Message")).to_have_value("A draft")
    page.get_by_text("Replay in a crowd").click()
    expect(page.locator(".verdict")).to_contain_text("Identical")

    page.route("**/chat/completions", lambda route: None)
    with page.expect_request("**/chat/completions") as sent:
        send(page, "Not yet answered")
    assert sent.value.post_data_json["messages"][2] == {"role": "assistant", "content": first}
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Not yet answered")
    expect(page.locator("article")).to_have_count(1)


def test_a_browser_without_room_still_chats(tiny_page):
    tiny_page.evaluate(
        """() => { for (let size = 1 << 22; size > 8; size >>= 1) {
            try { sessionStorage.setItem(size, "a".repeat(size)); } catch {}
        } }"""
    )
    send(tiny_page, "Hello", max_tokens=3)
    answered(tiny_page)
    expect(tiny_page.get_by_role("status")).to_contain_text("no room")


def test_behind_nginx_under_a_prefix(browser, tiny_server, tmp_path):
    with nginx(tmp_path, tiny_server.url) as url:
        for prefix, path in [("/llm", "/ui/"), ("/plain", "/ui"), ("/plain", "/ui/index.html")]:
            with opened(browser, url + prefix, path) as page:
                send(page, "Hello", max_tokens=3)
                assert answered(page) == copied_curl(page)[1]["message"]["content"]
                expect(page.locator("header")).to_have_css("display", "flex")
    trustme.CA().issue_cert("llm.example").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    with nginx(tmp_path, tiny_server.url, tmp_path / "pem") as url:
        named = url.replace("127.0.0.1", "llm.example")
        with opened(browser, f"{named}/plain", ignore_https_errors=True) as page:
            send(page, "Hello", max_tokens=3)
            answered(page)


def test_behind_nginx_other_pages_are_still_refused(browser, tiny_server, tmp_path):
    post = """([url, options]) => fetch(url, {method: "POST", body: '{"prompt": "a"}', ...options})
        .then(() => "sent", () => "blocked")"""
    accepted = 'elinvar_requests_total{protocol="openai"}'
    before = tiny_server.metrics().get(accepted)
    with nginx(tmp_path, tiny_server.url) as url:
        rebound = url.replace("127.0.0.1", "other.example")
        for prefix in ("/llm", "/plain"):
            with opened(browser, rebound + prefix) as page:
                send(page, "Hello")
                expect(page.get_by_role("status")).to_contain_text("--allowed-hosts")
        # A page with a name that the server trusts, but of another origin than the proxy's.
        with browser.new_page() as page:
            page.goto(tiny_server.url.replace("127.0.0.1", "localhost") + "/v1/models")
            for proxy in (url, rebound):
                target = f"{proxy}/plain/v1/completions"
                assert page.evaluate(post, [target, {"mode": "no-cors"}]) == "sent"
                assert page.evaluate(post, [target, {"headers": {"X-Elinvar-Playground": "1"}}]) == "blocked"
    assert tiny_server.metrics().get(accepted) == before


def test_a_key_a_stopped_server_and_a_restart_with_another_model(browser, tiny_model, tmp_path):
    base = tiny.write_model(tmp_path / "base")
    (base / "tokenizer_config.json").write_text("{}")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    key = "sésame-ключ"

    def server(model, *flags):
        command = [*COMMAND, "serve", model, "--port", str(port), "--grpc-port", "0", *flags]
        return running(command, {"ELINVAR_API_KEY": f"{key}\n"})

    with ExitStack() as stack:
        proxy = stack.enter_context(nginx(tmp_path, url)).replace("127.0.0.1", "llm.example")
        with server(tiny_model, "--served-model-name", "first"):
            page = stack.enter_context(opened(browser, url))
            status, message = page.get_by_role("status"), page.get_by_label("Message")
            expect(status).to_have_text("This server needs an API key.")
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type("鍵")
            message.click()
            expect(status).to_have_text("The server does not accept this API key.")
            page.keyboard.type("Hello\n")
            expect(status).to_have_text("The server does not accept this API key.")
            expect(message).to_have_value("Hello")
            expect(message).to_be_focused()

            proxied = stack.enter_context(opened(browser, f"{proxy}/plain"))
            for each in (page, proxied):
                each.get_by_label("API key").fill(key)
                send(each, "Hello", max_tokens=3)
                answered(each)
                expect(each.locator("#model")).to_have_text("first")

        for each in (page, proxied):
            send(each, "Once upon a time", max_tokens=40)
            expect(each.get_by_role("status")).to_contain_text("the server cannot be reached")

        with server(base, "--served-model-name", "second", "--max-num-seqs", "1") as second:
            message.press("Enter")
            answer = answered(page, 1)
            expect(page.locator("#model")).to_contain_text("second has no chat template")
            command, choice = copied_curl(page, ELINVAR_API_KEY=key)
            assert key not in command
            assert choice["text"] == answer
            page.get_by_text("Replay in a crowd").last.click()
            expect(page.locator(".verdict")).to_have_text(re.compile("Identical.*no other stream"))
            assert second.http.get("/ui/..%2Froutes.py").status_code == 404

            page.reload()
            expect(status).to_have_text("This server needs an API key.")
            stored = page.evaluate(
                "JSON.stringify([{...sessionStorage}, {...localStorage}, document.cookie])"
            )
            assert "Once upon a time" in stored and "ключ" not in stored


def test_a_picker_offers_the_generators_and_remembers_its_choice(browser, tiny_model, tmp_path):
    other = tiny.write_model(tmp_path / "other", hidden_size=64)
    models = [f"vectors={tiny_model}", f"first={tiny_model}", f"<b>second<b>={other}"]
    with (
        serving(models, "--set", "vectors.task=embed") as server,
        opened(browser, server.url, viewport=NARROW) as page,
    ):
        picker = page.get_by_label("Model", exact=True)
        expect(picker.locator("option")).to_have_text(["first", "<b>second<b>"])
        picker.select_option("<b>second<b>")
        page.reload()
        expect(picker).to_have_value("<b>second<b>")
        page.get_by_text("Settings").click()
        send(page, "Hello", seed=1, max_tokens=30)
        answer = answered(page)
        expect(page.locator(".facts")).to_contain_text("<b>second<b>")
        command, choice = copied_curl(page)
        assert '"model":"<b>second<b>"' in command and choice["message"]["content"] == answer
        assert page.evaluate("document.documentElement.scrollWidth") == NARROW["width"]

        picker.select_option("first")
        page.get_by_text("Replay in a crowd").click()
        expect(page.locator(".verdict")).to_contain_text("Identical")
        assert 'elinvar_requests_total{model="first",protocol="openai"}' not in server.metrics()
        send(page, "And you?")
        answered(page, 1)
        expect(page.locator(".facts").last).to_contain_text("first · seed")


def test_with_only_an_embedder_the_page_says_what_to_do(browser, tiny_model):
    with serving(f"vectors={tiny_model}", "--task", "embed") as server, opened(browser, server.url) as page:
        advice = "vectors makes vectors, at /v1/embeddings. To chat, add a chat model to elinvar serve."
        expect(page.get_by_role("status")).to_have_text(advice)
        expect(page.get_by_label("Model", exact=True)).to_be_hidden()
        send(page, "Hello")
        expect(page.get_by_role("status")).to_have_text(advice)
        expect(page.get_by_label("Message")).to_have_value("Hello")
