import anthropic
import openai
import pytest
from fastapi import FastAPI
from servers import CHAT, MESSAGES, NAME, SHORT, hosting, serving

import tilework as tw
from tilework.server import ServerOptions, create_app

KEY = "open-sesame"


@pytest.fixture(scope="module")
def locked(model):
    with serving(model, api_key=KEY, allowed_hosts=["Chat.example:8443"]) as server:
        yield server


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:8000"])
def test_loopback_names_are_accepted(server, host):
    assert server.call(CHAT, SHORT, Host=host, Origin=f"http://{host}").status == 200


@pytest.mark.parametrize(
    "host",
    ["other.example", "localhost.other.example", "127.0.0.1.example", "a@localhost", "[", ""],
)
@pytest.mark.parametrize("path", ["/", "/health", CHAT, MESSAGES])
def test_a_foreign_host_or_origin_is_refused(server, host, path):
    for headers in ({"Host": host}, {"Origin": f"https://{host}"}, {"Origin": "null"}):
        answer = server.call(path, SHORT, **headers)
        assert answer.status == 403 and "--allow-host" in answer.json["error"]["message"]


def test_an_allowed_hosts_pages_may_call_and_read(locked):
    origin = "https://chat.example"
    asked = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "x-api-key"}
    preflight = locked.call(CHAT, None, "OPTIONS", Origin=origin, **asked)
    answer = locked.call(CHAT, SHORT, Host="chat.example", Origin=origin, x_api_key=KEY)
    for each in (preflight, answer):
        assert (each.status, each.headers["Access-Control-Allow-Origin"]) == (200, origin)
    assert locked.call("/", Host="sub.chat.example").status == 403


def test_off_loopback_any_host_is_accepted_but_only_its_own_pages(model):
    with serving(model, checks_host=False) as server:
        assert server.call(CHAT, SHORT, Host="box:80", Origin="http://box:80").status == 200
        assert server.call(CHAT, SHORT, Host="box:80", Origin="http://other").status == 403


def test_each_client_sends_the_key_in_its_own_way(locked):
    assert locked.openai(KEY).chat.completions.create(model=NAME, **SHORT).choices
    assert locked.anthropic(KEY).messages.create(model=NAME, **SHORT).content
    with pytest.raises(openai.AuthenticationError) as caught:
        locked.openai(KEY[:-1]).chat.completions.create(model=NAME, **SHORT)
    assert caught.value.code == "invalid_api_key"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        locked.anthropic(KEY + "x").messages.create(model=NAME, **SHORT)
    assert locked.call("/v1/models", Authorization="Bearer \xe9").status == 401


def test_only_the_probes_and_the_page_need_no_key(locked):
    assert {locked.call(path).status for path in ("/", "/health", "/ready")} == {200}
    assert {locked.call(path).status for path in ("/metrics", "/v1/models", "/other")} == {401}


def test_the_app_can_be_mounted(model):
    outer = FastAPI()
    outer.mount("/llm", create_app(model, ServerOptions(NAME, api_key=KEY)))
    with hosting(outer) as server:
        assert server.call("/llm/ready").status == 200
        assert server.call(f"/llm{MESSAGES}", SHORT).json["type"] == "error"
        assert server.call(f"/llm{CHAT}", SHORT, x_api_key=KEY).status == 200


@pytest.mark.parametrize(
    "wrong",
    [{"allowed_hosts": ["*"]}, {"allowed_hosts": "a"}, {"api_key": ""}, {"max_requests": 0}],
)
def test_a_wrong_option_is_reported_at_once(model, wrong):
    with pytest.raises(tw.errors.ArgumentError):
        create_app(model, ServerOptions(NAME, **wrong))
