"""`make bench-vllm`: the queue must not leave a saturated engine idle."""

import time
from concurrent.futures import ThreadPoolExecutor

from apis import notes
from gateway import Gateway
from servers import MODEL

CLIENTS = 32
REQUESTS = 96
LEAST_SHARE = 0.95


def run(gateway, topic):
    """The seconds that a backlog of new prompts takes, and how many of them the gateway held."""

    def ask(number):
        raw = gateway.clients.openai.chat.completions.with_raw_response.create(
            model=MODEL,
            messages=[{"role": "user", "content": notes(f"{number} {topic}", 24)}],
            max_tokens=16,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        assert list(raw.parse())[-1].choices[0].finish_reason == "length"
        return "x-warmroute-queue-reason" in raw.headers

    began = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        held = sum(pool.map(ask, range(REQUESTS)))
    return time.monotonic() - began, held


def test_throughput_with_the_queue_is_that_without_it(fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp
    with (
        Gateway(folder("on"), fleet) as on,
        Gateway(folder("off"), fleet, queue={"enabled": False}) as off,
    ):
        run(on, "warm-up")
        seconds, held = {on: 0.0, off: 0.0}, {on: 0, off: 0}
        for turn, gateway in enumerate([on, off, off, on] * 2):
            took, waited = run(gateway, f"round {turn}")
            seconds[gateway] += took
            held[gateway] += waited

    share = seconds[off] / seconds[on]
    print(f"\nqueue on: {seconds[on]:.1f} s, {held[on]} held; off: {seconds[off]:.1f} s")
    print(f"throughput with the queue: {share:.3f}x (at least {LEAST_SHARE})")
    assert held[on] > 0 and held[off] == 0
    assert share >= LEAST_SHARE
