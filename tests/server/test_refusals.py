"""Bad input and the guards, in plain HTTP."""

import httpx2
import pytest

from kvchat import InputError, SetupError
from kvchat.server import policy
from kvchat.server.listening import listen
from support.serving import serving

ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def http():
    with httpx2.Client(trust_env=False, timeout=60) as client:
        yield client


def fault(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"n": 2}, "can't honour 'n'"),
        ({"logprobs": True}, "can't honour 'logprobs'"),
        ({"frequency_penalty": 0.5}, "can't honour 'frequency_penalty'"),
        ({"temprature": 1}, "Did you mean 'temperature'?"),
        ({"temperature": -1}, "temperature=-1"),
        ({"stream": "yes"}, "stream: This should be true or false"),
        ({"messages": "Hi"}, "messages: This should be a list"),
        ({"messages": []}, "nothing to answer"),
        ({"tool_choice": "required"}, "tool_choice can't be"),
        ({"reasoning_effort": "vast"}, "reasoning_effort: Input should be"),
        ({"chat_template_kwargs": {"date": 1}}, "Choose from: enable_thinking"),
        ({"response_format": {"type": "json_schema"}}, "'json_schema' is missing"),
        ({"response_format": {"type": "json_object"}, "kvchat": {"regex": "a"}}, "only one of"),
        ({"response_format": {"json_schema": {"schema": {}}}}, "'type' is missing"),
        ({"kvchat": {"version": 2}}, "kvchat.version"),
        ({"kvchat": {"raw": [5, -1]}}, "token ids go from 0 to 49,151"),
        ({"kvchat": {"raw": [2**64]}}, "token ids go from 0 to 49,151"),
        ({"kvchat": {"regex": "("}}, "regex can't be used"),
        ({"kvchat": {"settings": {"window": 10**6}}}, "This server's window"),
        ({"kvchat": {"settings": {"cache_folder": "x"}}}, "is an engine option"),
    ],
)
def test_what_cant_be_honoured_is_refused_with_the_cause(http, url, change, cause):
    assert cause in fault(http.post(f"{url}/chat/completions", json=ASK | change), 400)


def test_parameters_that_ask_for_nothing_are_accepted(http, url):
    idle = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "user": "ada", "audio": None}
    assert http.post(f"{url}/chat/completions", json=ASK | idle).status_code == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"[" * 5000, "nested deeper"),
        (b'{"\\ud800": 1}', "can't honour"),
        (b'{"chat_template_kwargs": {"\\ud800": 1}}', "There is no key"),
        (b'{"kvchat": {"settings": {"\\ud800": 1}}}', "Setting name"),
    ],
    ids=range(6),
)
def test_a_malformed_body_is_refused(http, url, body, cause):
    assert cause in fault(http.post(f"{url}/chat/completions", content=body), 400)


def test_a_large_body_is_refused_with_or_without_a_length(http, url, monkeypatch):
    monkeypatch.setattr(policy, "MAX_BODY_BYTES", 1000)
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        assert "limit" in fault(http.post(f"{url}/chat/completions", content=content), 413)


def test_an_unknown_route_names_the_real_ones(http, url):
    assert "/v1/chat/completions" in fault(http.post(f"{url}/responses"), 404)
    assert "no GET" in fault(http.get(f"{url}/chat/completions"), 405)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "localhost.site.example:8000"},
        {"Host": "192.0.2.1"},
        {"Origin": "https://site.example"},
        {"Origin": "null"},
    ],
)
def test_a_foreign_host_or_origin_is_refused(http, url, headers):
    assert "--allow-" in fault(http.get(f"{url}/models", headers=headers), 403)


@pytest.mark.parametrize("host", ["LOCALHOST:8000", "127.0.0.1", "[::1]:8000", "[::1]"])
def test_each_name_for_loopback_is_accepted(http, url, host):
    assert http.get(f"{url}/models", headers={"Host": host}).status_code == 200


def test_a_key_guards_all_but_health_and_named_hosts_and_pages_get_in(http, engine):
    page, key = {"Origin": "https://app.example"}, {"Authorization": "Bearer sesame"}
    policy = {"hosts": ("Desk",), "origins": tuple(page.values()), "public": True}
    with serving(engine, api_keys=("sesame", "other"), **policy) as url:
        for wrong in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": b"Bearer \xe9"}):
            fault(http.post(f"{url}/chat/completions", json=ASK, headers=wrong), 401)
        assert http.get(url.replace("/v1", "/health")).json()["status"] == "ok"
        for host, status in (("desk:8000", 200), ("192.0.2.1", 200), ("site.example", 403)):
            assert http.get(f"{url}/models", headers=key | {"Host": host}).status_code == status
        asking = page | {"Access-Control-Request-Method": "POST"}
        assert http.options(f"{url}/chat/completions", headers=asking).status_code == 200
        allowed = http.get(f"{url}/models", headers=key | page)
        assert allowed.headers["Access-Control-Allow-Origin"] == page["Origin"]


def test_listening_beyond_loopback_needs_a_key():
    with pytest.raises(InputError, match="needs --api-key"):
        listen("0.0.0.0", 0, has_key=False)


def test_a_taken_port_is_reported():
    with listen("127.0.0.1", 0, has_key=False) as first, pytest.raises(SetupError, match="--port"):
        listen("127.0.0.1", first.getsockname()[1], has_key=False)


def test_cheap_refusals_come_before_costly_work(http, url):
    def post(**body):
        return fault(http.post(f"{url}/chat/completions", json=body), 400)

    # Reading either of these would give another error.
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert "reads only text" in post(messages=[{"role": "user", "content": [image]}])
    assert "limit of 1,000" in post(messages=[{"role": "user", "content": "Hi"}], tools=[{}] * 5000)
