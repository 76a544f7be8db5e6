"""Chats and the probe through warmroute, judged by the engines' own counts."""

import pytest
from apis import notes, send
from chats import Chat, chat_on
from servers import CACHE_TOKENS

from wire import until

HITS = {"vllm": "vllm:prefix_cache_hits_total", "sglang": "sglang:cached_tokens_total"}


def test_each_engine_is_detected(gateway, fleet):
    for engine in fleet:
        status = gateway.status_of(engine)
        assert (status["engine"], status["health"]) == (engine.kind, "healthy")


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_chats_stay_and_hit_the_cache(gateway, fleet, sdk):
    chats = {engine: chat_on(gateway, engine, f"{sdk} {engine.port}", sdk) for engine in fleet}
    hits_before = {engine: engine.metric(HITS[engine.kind]) for engine in fleet}

    turns = {engine: [] for engine in fleet}
    for streamed in [True, False, True, False]:
        for engine, chat in chats.items():
            turns[engine].append(chat.ask(streamed))

    for engine in fleet:
        for turn in turns[engine]:
            assert (turn.engine, turn.reason) == (engine, "prefix_affinity")
            recorded = gateway.record(turn.request_id)["usage"]
            assert recorded["prompt_tokens"] == turn.usage.prompt
            assert recorded["cached_tokens"] == turn.usage.cached
        hits = engine.metric(HITS[engine.kind]) - hits_before[engine]
        assert hits == sum(turn.usage.cached for turn in turns[engine])
        assert hits > 0.75 * sum(turn.usage.prompt for turn in turns[engine])


def predicted(gateway, chat):
    """The probe's answer, if it rests on KV events."""
    answer = gateway.probe(chat.messages)
    return answer if answer["candidate"]["cache"]["estimate_source"] == "events" else None


def assert_probe_foretells(gateway, chat, is_settled):
    def settled():
        answer = predicted(gateway, chat)
        return answer if answer and is_settled(answer["candidate"]["cache"]) else None

    # Events travel apart from the replies.
    answer = until("the probe has seen the events", settled)
    there = gateway.engine_at(answer["candidate"]["worker_id"])
    reply = send(there, "chat", "", messages=chat.messages).json()["usage"]
    assert answer["prompt_tokens"] == reply["prompt_tokens"]
    cached = (reply["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    assert answer["candidate"]["cache"]["gpu_prefix_tokens"] == cached


def test_the_probe_follows_kv_events_through_an_eviction(gateway):
    chat = Chat(gateway, "probed")
    first = chat.ask()
    whole_blocks = first.usage.prompt // first.engine.block_tokens * first.engine.block_tokens

    assert_probe_foretells(gateway, chat, lambda cache: cache["gpu_prefix_tokens"] >= whole_blocks)

    # These bypass the gateway, so nothing but events can tell it of the eviction.
    filled = 0
    while filled < 1.25 * CACHE_TOKENS:
        filler = send(first.engine, "completions", notes(f"{filled} filler", 50), tokens=1)
        filled += filler.json()["usage"]["prompt_tokens"]

    assert_probe_foretells(gateway, chat, lambda cache: cache["gpu_prefix_tokens"] < 32)
