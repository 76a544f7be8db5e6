"""Real vLLMs freeze, die, change their key and drain. Each test leaves the fleet to the next."""

import contextlib
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from apis import send
from chats import Chat, chat_on
from servers import MODEL

from wire import PATIENCE_S, status_of, until

KEY = "rotated-key"


def ask_new_chats(gateway, topic, count=8):
    """Any failure raises. Both SDKs are used, with and without streaming."""
    sdks = ["openai", "anthropic"]
    chats = [Chat(gateway, f"{number} {topic}", sdks[number % 2]) for number in range(count)]
    return [chat.ask(streamed=number % 4 < 2) for number, chat in enumerate(chats)]


def long_stream(gateway, chat):
    """A reply that has begun, and has far to go."""
    raw = gateway.clients.openai.chat.completions.with_raw_response.create(
        model=MODEL,
        messages=chat.messages,
        max_tokens=300,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    chunks = raw.parse()
    next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    return raw.headers, chunks


def trouble(gateway, engine):
    """What `status` prints about the engine, with the likely fix."""
    pattern = rf"{re.escape(engine.address)}.*(?:\n +Likely fix.*)?"
    return "\n".join(re.findall(pattern, gateway.run("status"))).lower()


def until_it_serves(gateway, engine):
    def serves():
        return engine in [turn.engine for turn in ask_new_chats(gateway, time.time(), 2)]

    until("it serves again", serves)


def test_a_chat_leaves_a_frozen_worker(gateway, fleet):
    victim, other = fleet
    chat = chat_on(gateway, victim, "frozen")

    with victim.frozen():
        turn = None
        for _ in range(3):
            with contextlib.suppress(openai.APITimeoutError):
                turn = chat.ask(timeout=6)
                break
        assert turn and turn.engine is other, "three tries all waited on the frozen worker"
        until("status says so", lambda: "stalled" in trouble(gateway, victim))

    until_it_serves(gateway, victim)
    until("status is clear", lambda: "stalled" not in trouble(gateway, victim))


def test_a_killed_worker_fails_only_the_reply_that_had_begun(gateway, fleet):
    victim, other = fleet
    begun, waiting = (chat_on(gateway, victim, topic) for topic in ["begun", "waiting"])
    headers, chunks = long_stream(gateway, begun)
    assert headers["x-warmroute-replica"] == victim.address

    def accepted():
        return victim.log.read_text().count("POST /v1/chat/completions")

    with victim.frozen(), ThreadPoolExecutor() as pool:
        before = accepted()
        turn = pool.submit(waiting.ask)
        until("the second request has its headers", lambda: accepted() > before)
        victim.kill_worker()

        assert turn.result().engine is other
    with pytest.raises(openai.APIError, match="EngineCore"):
        list(chunks)
    assert gateway.record(headers["x-request-id"])["outcome"] == "failed"
    assert {turn.engine for turn in ask_new_chats(gateway, "after a death")} == {other}


def test_a_replica_that_returns_with_a_key_is_left_out_until_the_key_is_given(gateway, fleet):
    victim, other = fleet
    victim.stop()
    victim.start("--api-key", KEY)
    victim.headers = {"authorization": f"Bearer {KEY}"}
    victim.wait_until_ready()

    def is_named():
        assert {turn.engine for turn in ask_new_chats(gateway, time.time(), 4)} == {other}
        return "key" in trouble(gateway, victim)

    until("status names the fix", is_named)
    assert {turn.engine for turn in ask_new_chats(gateway, "locked out", 20)} == {other}

    gateway.write_config(keys={victim.address: KEY})
    until_it_serves(gateway, victim)


def test_a_draining_engine_ends_its_reply_and_its_chats_move(gateway, fleet):
    other, victim = fleet
    begun, returning = (chat_on(gateway, victim, topic) for topic in ["draining", "returning"])
    headers, chunks = long_stream(gateway, begun)
    assert headers["x-warmroute-replica"] == victim.address

    def refuses():
        with contextlib.closing(send(victim, "chat", "Hello", stream=True)) as reply:
            return reply.status == 500

    # Freezing makes the drain last, however fast the machine is.
    with victim.frozen():
        victim.process.send_signal(signal.SIGTERM)
        until("it drains", refuses)
        assert status_of(f"{victim.url}/health") == 200

        assert returning.ask().engine is other
        assert {turn.engine for turn in ask_new_chats(gateway, "during a drain")} == {other}
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    victim.process.wait(PATIENCE_S)
