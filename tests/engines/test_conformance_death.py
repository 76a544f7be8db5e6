"""The part of the conformance suite that an engine does not survive, so it runs last."""

import pytest
from apis import PATHS, notes
from test_conformance import ANNOUNCEMENT, assert_events, nested, stream

LAST_EVENTS = {
    "chat": [("error", nested(500, "InternalServerError")[1]), ("done", None)],
    "completions": [("error", nested(500, "InternalServerError")[1]), ("done", None)],
    "responses": [(name, {}) for name in ANNOUNCEMENT],
    "messages": [("error", {"type": "error", "error": {"type": "internal_error"}})],
}


def streams_of_a_killed_worker(engine):
    with engine.frozen():
        replies = {api: stream(engine, api, notes("death")) for api in PATHS}
        assert [reply.status for reply in replies.values()] == [200] * len(PATHS)
        engine.kill_worker()
        for reply in replies.values():
            reply.text()
    return replies


@pytest.mark.only("vllm")
def test_how_streams_end_when_the_worker_is_killed(engine):
    for api, reply in streams_of_a_killed_worker(engine).items():
        assert_events(reply, LAST_EVENTS[api])
        assert reply.cut == (api == "responses")
