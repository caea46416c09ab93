"""A web page cannot reach the server by giving its own name the server's address."""

import socket

import pytest
from starlette.datastructures import Headers

from elinvar.server.browsers import check_host, check_origin
from elinvar.server.errors import ApiError
from elinvar.server.options import ServerOptions
from tests.support.browser import chromium
from tests.support.server import serving

CHROME = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"}
FIREFOX = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"}
POWERSHELL = {
    "user-agent": "Mozilla/5.0 (Windows NT 10.0; Microsoft Windows 10.0.26100; en-US) PowerShell/7.5"
}
NODE = {"user-agent": "node", "sec-fetch-mode": "cors", "accept-language": "*"}
FETCH = """async ([path, options]) => {
    const response = await fetch(path, options);
    return [response.status, await response.text()];
}"""


def is_served(host, headers, /, **options):
    try:
        check_host(ServerOptions(**options), Headers(headers | {"host": host}))
    except ApiError:
        return False
    return True


def test_only_browsers_are_asked_for_a_known_name():
    browsers = [CHROME, FIREFOX, {"origin": "http://other.example"}, {"sec-fetch-site": "same-origin"}]
    assert not any(is_served("other.example", headers) for headers in browsers)
    assert all(is_served("other.example", headers) for headers in (POWERSHELL, NODE, {}))


def test_names_that_no_stranger_controls_are_known():
    machine = socket.gethostname()
    known = ["localhost:1", "LOCALHOST.", "a.localhost", "127.0.0.1:1", "[::1]:1", "10.1.2.3", machine]
    assert all(is_served(host, CHROME) for host in known)
    foreign = ["localhost.example", "127.0.0.1.example", f"{machine}.example", "alocalhost", "*", ""]
    assert not any(is_served(host, CHROME, host="0.0.0.0") for host in foreign)


def test_the_operator_adds_names():
    for options in [
        {"allowed_hosts": ["a.example", "LLM.example:9"]},
        {"allowed_hosts": ["*"]},
        {"allowed_origins": ["https://llm.example"]},
        {"host": "llm.example"},
    ]:
        assert is_served("llm.example:8000", CHROME, **options)
    assert is_served("llm.example", {"origin": "http://app"}, allowed_origins=["http://app"])
    assert not is_served("llm.example", {"origin": "http://llm.example"}, allowed_origins=["*"])


def test_patterns_of_origins():
    options = ServerOptions(
        allowed_origins=["chrome-extension://*", "http://localhost:*", "https://*.a.example"]
    )
    allowed = ["chrome-extension://abc", "http://localhost", "http://localhost:3000", "https://b.c.a.example"]
    for origin in allowed:
        check_origin(options, Headers({"origin": origin, "host": "127.0.0.1"}))
    for origin in [
        "http://localhost.example",
        "https://a.example",
        "https://ba.example",
        "https://b.a.example:1",
    ]:
        with pytest.raises(ApiError, match="--allowed-origins"):
            check_origin(options, Headers({"origin": origin, "host": "127.0.0.1"}))
    assert not is_served("other.example", CHROME, allowed_origins=["chrome-extension://*"])


def test_behind_a_proxy_a_page_must_show_that_it_is_the_servers_own():
    def passes(origin, headers, **options):
        try:
            check_origin(
                ServerOptions(**options), Headers(headers | {"host": "127.0.0.1:1", "origin": origin})
            )
        except ApiError:
            return False
        return True

    playground = {"x-elinvar-playground": "1"}
    for proof in (playground, {"sec-fetch-site": "same-origin"}):
        assert passes("http://10.1.2.3", proof) and passes("https://llm.example", proof)
        assert not passes("http://llm.example", proof) and not passes("null", proof)
        assert passes("http://llm.example", proof, allowed_hosts=["llm.example"])
        assert passes("http://llm.example", proof, api_key="sesame")
    for doubt in ({}, playground | {"sec-fetch-site": "same-site"}):
        assert not passes("https://10.1.2.3", doubt, allowed_hosts=["*"], api_key="sesame")


def test_a_rebound_name_is_refused_on_every_protocol(tiny_server):
    headers = {"host": "other.example:8000", "origin": "http://other.example:8000"}
    for path in ("/v1/completions", "/v1/messages", "/generate", "/v2/models/ensemble/generate"):
        response = tiny_server.http.post(path, json={}, headers=headers)
        assert response.status_code == 403 and "--allowed-hosts" in response.text and "key" in response.text
    assert tiny_server.http.get("/livez", headers=headers).status_code == 200
    assert tiny_server.http.get("/v1/models", headers={"host": "proxy.example"}).status_code == 200


@pytest.mark.slow
def test_a_real_page_needs_an_allowed_name_or_the_key(tiny_model):
    def statuses(server, name, **headers):
        page.goto(server.url.replace("127.0.0.1", name) + "/ui")
        post = {"method": "POST", "body": '{"prompt": "a"}', "headers": headers}
        calls = [["/v1/models", {"headers": headers}], ["/v1/completions", post]]
        return [page.evaluate(FETCH, call)[0] for call in calls]

    with chromium(loopback_names=["other.example", "llm.example"]) as browser:
        page = browser.new_page()
        with serving(tiny_model, "--allowed-hosts", "llm.example") as server:
            assert statuses(server, "other.example") == [403, 403]
            assert statuses(server, "other.example", **{"user-agent": "curl"})[1] == 403
            assert statuses(server, "llm.example") == statuses(server, "127.0.0.1") == [200, 200]
        with serving(tiny_model, "--api-key", "sesame") as server:
            assert statuses(server, "other.example") == [401, 401]
            assert statuses(server, "other.example", authorization="Bearer sesame") == [200, 200]
