"""Writes an engine's folder in tests/fixtures/engines. `make record-engines` runs it."""

import os
from pathlib import Path

import pytest
from apis import PATHS, notes, send
from test_conformance import FIXTURES, LONG_PROMPT, stream
from test_conformance_death import streams_of_a_killed_worker

from wire import Exchange, until

VERSIONS = {"llama-cpp": "9222", "sglang": "0.5.23", "triton": "2.51.0", "vllm": "0.32.0"}
ROUTES = {
    "llama-cpp": ["/health", "/props", "/slots", "/v1/models"],
    "sglang": ["/ready", "/server_info", "/v1/loads", "/v1/models"],
    "triton": ["/v2", "/v2/health/ready"],
    "vllm": ["/health", "/version", "/v1/models"],
}
# What six requests at once make of the metrics.
LOADS = {
    "llama-cpp": {"llamacpp:requests_processing": 4, "llamacpp:requests_deferred": 2},
    "sglang": {"sglang:num_running_reqs": 4, "sglang:num_queue_reqs": 2},
    "triton": {"nv_inference_pending_request_count": 5},
    "vllm": {"vllm:num_requests_running": 4, "vllm:num_requests_waiting": 2},
}


@pytest.fixture
def keep(engine):
    def write(name, exchange):
        path = FIXTURES / f"{engine.kind}-{VERSIONS[engine.kind]}" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        tools = str(Path(os.environ["ENGINES"]).parent)
        path.write_text(exchange.text().replace(tools, ".tools"))

    return write


@pytest.mark.only("vllm", "sglang", "llama-cpp")
def test_replies(engine, keep):
    for api in PATHS:
        send(engine, api, notes("recorded")).text()
        keep(f"{api}.json", send(engine, api, notes("recorded"), tokens=6))
        keep(f"{api}.sse", stream(engine, api, notes("recorded")))
    keep("chat-no-usage.sse", send(engine, "chat", notes("recorded"), stream=True))
    keep("chat-too-long.json", send(engine, "chat", LONG_PROMPT))


@pytest.mark.only("sglang")
def test_refusals_inside_a_stream(engine, keep):
    for api in ["responses", "messages"]:
        keep(f"{api}-too-long.sse", stream(engine, api, LONG_PROMPT))


@pytest.mark.only("triton")
def test_generated_replies(engine, keep):
    keep("generate.json", send(engine, "generate", "Hello", tokens=1))
    keep("generate.sse", stream(engine, "generate", "Hello"))
    keep("generate-failed.sse", stream(engine, "generate", "fail after 2"))


def test_routes_under_load(engine, keep):
    api = "generate" if engine.kind == "triton" else "completions"

    def is_loaded():
        return all(engine.metric(name) == count for name, count in LOADS[engine.kind].items())

    replies = [send(engine, api, f"Load {number}", 600, stream=True) for number in range(6)]
    until("the queue has formed", is_loaded)
    for route in ROUTES[engine.kind]:
        keep(f"routes/{route[1:].replace('/', '.')}", Exchange(engine.url + route))
    keep("routes/metrics", Exchange(engine.metrics_url))
    assert is_loaded()
    for reply in replies:
        reply.close()


@pytest.mark.only("vllm")
def test_a_killed_worker(engine, keep):
    for api, reply in streams_of_a_killed_worker(engine).items():
        keep(f"{api}-worker-killed.sse", reply)
