"""What an engine puts on the wire. A real engine and its simulated replica must both pass."""

import itertools
import re
import select
from pathlib import Path
from unittest.mock import ANY

import pytest
from apis import PATHS, Usage, notes, send, usage_of
from servers import CONTEXT_TOKENS

from wire import Exchange, status_of, until

FIXTURES = Path(__file__).parent.parent / "fixtures/engines"
SILENCE_S = 1

ANNOUNCEMENT = ["response.created", "response.in_progress"]
RESPONSE = [
    *ANNOUNCEMENT,
    "response.output_item.added",
    "response.content_part.added",
    "response.output_text.delta",
    "response.output_text.done",
    "response.content_part.done",
    "response.output_item.done",
]
MESSAGE = [
    "message_start",
    "content_block_start",
    "content_block_delta",
    "content_block_stop",
    "message_delta",
    "message_stop",
]
EVENTS = {
    "vllm": {
        "chat": ["role", "token", "usage", "done"],
        "completions": ["token", "usage", "done"],
        "responses": [*RESPONSE, "response.completed"],
        "messages": MESSAGE,
    },
    "sglang": {
        "chat": ["role", "token", "finish", "usage", "done"],
        "completions": ["token", "usage", "done"],
        "responses": [*RESPONSE, "response.incomplete"],
        "messages": MESSAGE,
    },
    "llama-cpp": {
        "chat": ["role", "token", "finish", "usage", "done"],
        "completions": ["token", "finish", "done"],
        "responses": [*RESPONSE, "response.completed"],
        "messages": MESSAGE,
    },
    "triton": {"generate": ["token"]},
}


def stream(engine, api, prompt):
    asks = {"stream_options": {"include_usage": True}} if api in ["chat", "completions"] else {}
    return send(engine, api, prompt, tokens=6, stream=True, **asks)


@pytest.mark.each(EVENTS)
def test_the_order_of_a_streams_events(engine, api, expected):
    reply = stream(engine, api, notes("order"))

    assert reply.status == 200
    assert reply.response.headers["content-type"].startswith("text/event-stream")
    assert [name for name, _ in itertools.groupby(e.name for e in reply.events())] == expected
    assert not reply.cut


# None means that not even the headers come.
BEFORE_PREFILL = {
    "vllm": {"chat": [], "completions": [], "responses": ANNOUNCEMENT, "messages": []},
    "sglang": {"chat": None, "completions": None, "responses": ANNOUNCEMENT, "messages": []},
    "triton": {"generate": None},
}


@pytest.mark.each(BEFORE_PREFILL)
def test_what_is_sent_before_prefill(engine, api, expected):
    with engine.frozen():
        reply = stream(engine, api, notes("early"))
        if expected is None:
            assert select.select([reply.socket], [], [], SILENCE_S)[0] == []
        else:
            assert reply.status == 200
            events = reply.events()
            assert [event.name for event in itertools.islice(events, len(expected))] == expected
            reply.socket.settimeout(SILENCE_S)
            with pytest.raises(TimeoutError):
                next(events)
        reply.close()


@pytest.mark.only("vllm")
def test_a_frozen_worker_looks_healthy_and_idle(engine):
    def figures():
        names = ["num_requests_running", "num_requests_waiting", "prompt_tokens_total"]
        return [engine.metric(f"vllm:{name}") for name in names]

    send(engine, "chat", "Let earlier requests end.").text()
    until("the engine is idle", lambda: figures()[:2] == [0, 0])
    with engine.frozen():
        before = figures()
        reply = stream(engine, "chat", notes("frozen"))

        assert reply.status == 200
        assert status_of(f"{engine.url}/health") == 200
        assert figures() == before
    assert list(reply.events())[-1].name == "done"


def streamed_usage(api, events):
    """Later events add to, and correct, what earlier ones said."""
    usage = {}
    for event in events:
        data = event.data or {}
        usage |= data.get("response", data.get("message", data)).get("usage") or {}
    return usage_of(api, usage)


@pytest.mark.only("vllm", "sglang", "llama-cpp")
@pytest.mark.parametrize("api", PATHS)
def test_a_repeat_is_cached_but_for_its_last_block(engine, api):
    prompt = notes(f"{api} usage")
    cold = streamed_usage(api, stream(engine, api, prompt).events())
    reusable = (cold.prompt - 1) // engine.block_tokens * engine.block_tokens

    # The chat template alone gives a few cached tokens.
    assert cold.cached < 32 < cold.prompt
    assert 0 < cold.output <= 6
    warm = Usage(cold.prompt, reusable, cold.output)
    assert streamed_usage(api, stream(engine, api, prompt).events()) == warm
    assert usage_of(api, send(engine, api, prompt, tokens=6).json()["usage"]) == warm


@pytest.mark.only("vllm")
def test_a_streamed_message_tells_of_the_cache_only_at_its_end(engine):
    events = {event.name: event.data for event in stream(engine, "messages", notes("end")).events()}

    first, last = events["message_start"]["message"]["usage"], events["message_delta"]["usage"]
    assert first == {"input_tokens": usage_of("messages", last).prompt, "output_tokens": 0}
    assert last["cache_creation_input_tokens"] > last["input_tokens"]


@pytest.mark.only("vllm", "sglang", "llama-cpp")
def test_a_chat_stream_has_no_usage_unless_asked(engine):
    events = list(send(engine, "chat", "Hello", stream=True).events())

    assert events[-1].name == "done"
    assert not any(event.data.get("usage") for event in events[:-1])


@pytest.mark.only("vllm", "sglang", "llama-cpp")
def test_generated_tokens_are_cached(engine):
    prompt = notes("generated")
    # Nonsense would not be read back as the tokens that made it, so the reply is " the" throughout.
    first = send(engine, "completions", prompt, tokens=70, logit_bias={"260": 100}).json()

    next_turn = send(engine, "completions", prompt + first["choices"][0]["text"] + " And then?")

    cached = usage_of("completions", next_turn.json()["usage"]).cached
    assert cached >= first["usage"]["prompt_tokens"] + 32


def holds(actual, expected):
    if not isinstance(expected, dict):
        return actual == expected
    return all(key in actual and holds(actual[key], value) for key, value in expected.items())


def nested(code, kind):
    return code, {"error": {"message": ANY, "type": kind, "code": code}}


def anthropic(code, kind):
    return code, {"type": "error", "error": {"message": ANY, "type": kind}}


FLAT_400 = 400, {"object": "error", "message": ANY, "type": "BadRequestError", "code": 400}
TOO_LONG = {
    "vllm": dict.fromkeys(PATHS, nested(400, "BadRequestError"))
    | {"messages": anthropic(400, "BadRequestError")},
    "sglang": {
        "chat": FLAT_400,
        "completions": FLAT_400,
        "responses": nested(400, "invalid_request_error"),
        "messages": anthropic(400, "BadRequestError"),
    },
    "llama-cpp": dict.fromkeys(PATHS, nested(400, "exceed_context_size_error")),
}
SERVED = 200, {"usage": ANY}
UNKNOWN_MODEL = {
    "vllm": dict.fromkeys(PATHS, nested(404, "NotFoundError"))
    | {"messages": anthropic(404, "NotFoundError")},
    "sglang": dict.fromkeys(PATHS, SERVED) | {"responses": nested(404, "invalid_request_error")},
    "llama-cpp": dict.fromkeys(PATHS, SERVED),
    "triton": {"generate": (404, {"error": ANY})},
}
LONG_PROMPT = "word " * 2 * CONTEXT_TOKENS


def assert_answer(reply, expected):
    status, body = expected
    assert reply.status == status and holds(reply.json(), body), reply.text()


@pytest.mark.each(TOO_LONG)
def test_a_prompt_that_is_too_long(engine, api, expected):
    assert_answer(send(engine, api, LONG_PROMPT), expected)


@pytest.mark.each(UNKNOWN_MODEL)
def test_an_unknown_model(engine, api, expected):
    assert_answer(send(engine, api, "Hello", model="unknown"), expected)


# A list is of the events of a 200, each with what its data holds.
TOO_LONG_STREAMED = TOO_LONG | {
    "sglang": TOO_LONG["sglang"]
    | {
        "responses": [
            *((name, {}) for name in ANNOUNCEMENT),
            ("response.failed", {"response": {"error": {"code": "server_error"}}}),
        ],
        "messages": [
            ("message_start", {}),
            ("error", {"error": {"type": "invalid_request_error"}}),
            ("message_stop", {}),
        ],
    }
}


def assert_events(reply, expected):
    events = list(reply.events())
    assert (reply.status, [event.name for event in events]) == (200, [name for name, _ in expected])
    for event, (_, data) in zip(events, expected, strict=True):
        assert holds(event.data, data), event


@pytest.mark.each(TOO_LONG_STREAMED)
def test_a_streamed_prompt_that_is_too_long(engine, api, expected):
    check = assert_events if isinstance(expected, list) else assert_answer
    check(stream(engine, api, LONG_PROMPT), expected)


# These need a GPU, or a newer Triton than runs here.
NOT_RECORDED = ("nv_gpu_", "nv_trt_llm_", "nv_inference_first_response_")


def series(scrape):
    return set(re.findall(r"^(?:vllm:|sglang:|llamacpp:|nv_)\w+", scrape, re.MULTILINE))


METRICS = {
    "vllm": [
        "vllm:cache_config_info",
        "vllm:generation_tokens_total",
        "vllm:kv_cache_usage_perc",
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "vllm:prefix_cache_hits_total",
        "vllm:prefix_cache_queries_total",
        "vllm:time_to_first_token_seconds_bucket",
    ],
    "sglang": [
        "sglang:cached_tokens_total",
        "sglang:generation_tokens_total",
        "sglang:max_total_num_tokens",
        "sglang:num_queue_reqs",
        "sglang:num_running_reqs",
        "sglang:prompt_tokens_total",
        "sglang:time_to_first_token_seconds_bucket",
        "sglang:token_usage",
    ],
    "llama-cpp": [
        "llamacpp:requests_deferred",
        "llamacpp:requests_processing",
        "llamacpp:tokens_predicted_total",
    ],
    "triton": ["nv_inference_pending_request_count", "nv_inference_request_success"],
}


def test_the_metrics_that_routing_reads(engine):
    assert set(METRICS[engine.kind]) - series(Exchange(engine.metrics_url).text()) == set()


@pytest.mark.simulated
def test_no_metric_is_invented(engine):
    (recorded,) = FIXTURES.glob(f"{engine.kind}-*/routes/metrics")

    invented = series(Exchange(engine.metrics_url).text()) - series(recorded.read_text())

    assert [name for name in invented if not name.startswith(NOT_RECORDED)] == []
