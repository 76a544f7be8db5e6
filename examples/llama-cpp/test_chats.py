"""Chats with two real llama.cpp servers through `warmroute up`. Run it with `make test-llama`."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
import unittest
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import openai

MODEL = "smollm2-135m-instruct"
TOPICS = ["rivers", "baking", "chess", "volcanoes"]
TURNS = 3
PATIENCE_S = 180


@dataclass
class Turn:
    replica: str
    reason: str
    text: str
    prompt_tokens: int
    cached_tokens: int


@contextlib.contextmanager
def running(command: list[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def llama_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [os.environ["LLAMA_SERVER"], "--model", os.environ["SMOLLM2_GGUF"], "--alias", MODEL]
    command += ["--port", str(port), "--threads", "1", "--threads-batch", "1", "--offline"]
    command += ["--parallel", str(len(TOPICS)), "--ctx-size", "8192", "--metrics"]
    one_thread = {**os.environ, "MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryFile("w+") as log,
        running(command, env=one_thread, stdout=log, stderr=log) as server,
    ):
        url = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + PATIENCE_S
        while not is_healthy(url):
            if server.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise RuntimeError(f"llama-server did not start:\n{log.read()}")
            time.sleep(0.1)
        yield url


def is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def gateway(replicas: list[str]) -> Iterator[str]:
    command = [os.environ["WARMROUTE_BIN"], "up", "--listen", "127.0.0.1:0", "--workers", "2"]
    with running([*command, "--backend", *replicas], stdout=subprocess.PIPE) as up:
        urls: dict[str, str] = {}
        for line in up.stdout or []:
            if line == "ready\n":
                yield urls["listen"]
                return
            name, _, url = line.strip().partition(": ")
            urls[name] = url
        raise RuntimeError("warmroute up exited before it was ready")


def opening(topic: str) -> list[Any]:
    """Long enough that computing it again would be a real cost."""
    notes = " ".join(f"Note {number} on {topic} is worth keeping." for number in range(15))
    return [{"role": "system", "content": f"On {topic}, you are the expert. {notes}"}]


def ask(client: openai.OpenAI, messages: list[Any], streamed: bool) -> Turn:
    create: Any = client.chat.completions.with_raw_response.create
    request = {"model": MODEL, "messages": messages, "max_tokens": 8, "temperature": 0}
    if streamed:
        reply = create(**request, stream=True, stream_options={"include_usage": True})
        chunks = list(reply.parse())
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        usage = chunks[-1].usage
    else:
        reply = create(**request)
        completion = reply.parse()
        text, usage = completion.choices[0].message.content, completion.usage
    return Turn(
        replica=reply.headers["x-warmroute-replica"],
        reason=reply.headers["x-warmroute-reason"],
        text=text,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens,
    )


class RealServers(unittest.TestCase):
    replicas: list[str]
    client: openai.OpenAI

    @classmethod
    def setUpClass(cls) -> None:
        stack = contextlib.ExitStack()
        cls.addClassCleanup(stack.close)
        cls.replicas = [stack.enter_context(llama_server()) for _ in range(2)]
        cls.client = stack.enter_context(
            openai.OpenAI(
                base_url=f"{stack.enter_context(gateway(cls.replicas))}/v1",
                api_key="unused",
                max_retries=0,
                timeout=PATIENCE_S,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )
        )

    def test_later_turns_return_to_their_replica_and_find_the_prefix_cached(self) -> None:
        chats = {topic: opening(topic) for topic in TOPICS}
        turns: dict[str, list[Turn]] = {topic: [] for topic in TOPICS}
        for number in range(TURNS):
            for index, (topic, messages) in enumerate(chats.items()):
                messages.append({"role": "user", "content": f"Tell me fact {number}."})
                turn = ask(self.client, messages, streamed=index % 2 == 1)
                messages.append({"role": "assistant", "content": turn.text})
                turns[topic].append(turn)
                print(f"{topic:>9} turn {number + 1}: {turn}")

        for topic, (first, *later) in turns.items():
            with self.subTest(topic):
                self.assertTrue(first.text)
                for turn in later:
                    self.assertEqual(turn.replica, first.replica)
                    self.assertEqual(turn.reason, "prefix_affinity")
                    # The chat template alone gives any replica a few cached tokens.
                    self.assertGreater(turn.cached_tokens, first.prompt_tokens // 2)
        used = {f"http://{first.replica}" for first, *_ in turns.values()}
        self.assertEqual(used, set(self.replicas))

    def test_the_client_lists_the_served_model(self) -> None:
        self.assertIn(MODEL, [model.id for model in self.client.models.list()])

    def test_the_client_understands_a_path_that_is_not_forwarded(self) -> None:
        with self.assertRaises(openai.NotFoundError) as refusal:
            self.client.files.list()
        self.assertEqual(refusal.exception.code, "unknown_url")


if __name__ == "__main__":
    unittest.main()
