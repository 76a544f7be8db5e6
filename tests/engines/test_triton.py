"""Two real Triton servers behind warmroute."""

import pytest
from apis import notes
from servers import MODEL

from wire import Exchange, until

EXECUTIONS = "nv_inference_exec_count_total"


def generate(gateway, prompt, tokens=3, route="generate_stream"):
    url = f"{gateway.url}/v2/models/{MODEL}/{route}"
    reply = Exchange(url, {"text_input": prompt, "max_tokens": tokens})
    assert reply.status == 200, reply.text()
    return reply


def served_by(gateway, reply):
    return gateway.engine_at(reply.response.headers["x-warmroute-replica"])


def text_of(reply):
    return "".join(event.data["text_output"] for event in reply.events())


def prompt_on(gateway, engine, topic):
    for number in range(100):
        prompt = notes(f"{number} {topic}", 100)
        reply = generate(gateway, prompt)
        assert text_of(reply) == "0 1 2 "
        if served_by(gateway, reply) is engine:
            return prompt
    raise AssertionError(f"no prompt went to {engine.address}")


def test_each_server_is_detected(gateway, fleet):
    for engine in fleet:
        status = gateway.status_of(engine)
        assert (status["engine"], status["health"]) == ("triton", "healthy")


@pytest.mark.parametrize("index", [0, 1])
def test_a_growing_prompt_stays_by_tritons_own_count(gateway, fleet, index):
    engine = fleet[index]
    prompt = prompt_on(gateway, engine, f"stays on {index}")
    before = engine.metric(EXECUTIONS)

    for turn in range(1, 5):
        reply = generate(gateway, prompt + " Go on." * turn, tokens=1, route="generate")
        assert reply.json()["text_output"] == "0 "
        assert served_by(gateway, reply) is engine
        assert reply.response.headers["x-warmroute-reason"] == "prefix_affinity"

    until("Triton has counted them", lambda: engine.metric(EXECUTIONS) >= before + 4)


def test_a_stream_is_passed_on_as_it_comes(gateway):
    reply = generate(gateway, "A long one", tokens=100_000)

    assert next(reply.events()).data["text_output"] == "0 "
    reply.close()


def test_a_killed_servers_prompts_move_without_a_failure(gateway, fleet):
    other, victim = fleet
    prompt = prompt_on(gateway, victim, "killed")

    victim.stop()

    for _ in range(4):
        reply = generate(gateway, prompt)
        assert (served_by(gateway, reply), text_of(reply)) == (other, "0 1 2 ")
