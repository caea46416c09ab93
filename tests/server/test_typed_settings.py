"""Settings as people type them work, or are refused at start-up."""

import pytest

from elinvar.errors import SetupError
from elinvar.server.options import ServerOptions


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("api_key", "open sesame\n", "open sesame"),
        ("api_key", "\ufeff sesame\t\r\n", "sesame"),
        ("host", "0.0.0.0\r", "0.0.0.0"),
        ("host", "[::1]", "::1"),
        ("served_model_name", "owl\n", "owl"),
        ("allowed_origins", ["HTTPS://App.example:443/chat/?a=b\n"], ["https://app.example"]),
        ("allowed_origins", ["http://a:3000/, http://[::1]:80", "*"], ["http://a:3000", "http://[::1]", "*"]),
        ("allowed_origins", ["http://bücher.example", "null"], ["http://xn--bcher-kva.example", "null"]),
        ("allowed_origins", ["chrome-extension://abc/", ""], ["chrome-extension://abc"]),
        ("allowed_origins", ["app://*,HTTP://*.a.b:*/"], ["app://*", "http://*.a.b:*"]),
        ("allowed_hosts", ["https://LLM.example:8443/llm/", "a_b:1,c\r\n"], ["llm.example", "a_b", "c"]),
    ],
)
def test_what_is_plain_works(name, typed, clean):
    assert getattr(ServerOptions(**{name: typed}), name) == clean


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        ("api_key", "", "empty"),
        ("api_key", " \n", "empty"),
        ("api_key", "sesame\nsesame", "U\\+000A"),
        ("api_key", "sesame\u200b", "U\\+200B"),
        ("api_key", "sesame\udce9", "position 7"),
        ("host", "http://0.0.0.0", "only an address"),
        ("host", "0.0.0.0:8000", "--port"),
        ("host", "[::]:8000", "--port"),
        ("host", "\n", "only an address"),
        ("allowed_origins", ["localhost:3000"], "http://localhost:3000"),
        ("allowed_origins", ["https://*example"], "patterns"),
        ("allowed_origins", ["http://localhost:80*"], "patterns"),
        ("allowed_origins", ['"http://a"'], "quotes"),
        ("allowed_hosts", [".example"], "patterns"),
        ("allowed_hosts", ["*.example"], "patterns"),
    ],
)
def test_the_rest_is_refused_by_name(name, typed, cause):
    with pytest.raises(SetupError, match=f"--{name.replace('_', '-')} .*{cause}") as caught:
        ServerOptions(**{name: typed})
    assert "sesame" not in str(caught.value)


def test_a_key_that_only_some_clients_can_send_gets_a_warning(caplog):
    assert ServerOptions(api_key="ключ").api_key == "ключ"
    assert "not ASCII" in caplog.text and "ключ" not in caplog.text
