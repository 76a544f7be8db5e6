"""A conversation through the gateway, with either SDK."""

from dataclasses import dataclass
from typing import Any

from apis import Usage, notes, usage_of
from gateway import Gateway
from servers import MODEL, Engine


@dataclass
class Turn:
    engine: Engine
    request_id: str
    reason: str
    usage: Usage


class Chat:
    def __init__(self, gateway: Gateway, topic: str, sdk: str = "openai"):
        self.gateway = gateway
        self.sdk = sdk
        self.messages: list[Any] = [{"role": "user", "content": notes(topic, 24)}]

    def ask(self, streamed: bool = True, **options: Any) -> Turn:
        """Gets the next reply, and prepares the next question."""
        request = {"model": MODEL, "messages": self.messages, "max_tokens": 4, **options}
        send = self._openai if self.sdk == "openai" else self._anthropic
        headers, text, usage = send(request, streamed)
        assert text
        self.messages += [{"role": "assistant", "content": text}]
        self.messages += [{"role": "user", "content": "Go on."}]
        engine = self.gateway.engine_at(headers["x-warmroute-replica"])
        return Turn(engine, headers["x-request-id"], headers["x-warmroute-reason"], usage)

    def _openai(self, request: dict[str, Any], streamed: bool) -> tuple[Any, str, Usage]:
        create = self.gateway.clients.openai.chat.completions.with_raw_response.create
        if streamed:
            raw = create(
                **request, temperature=0, stream=True, stream_options={"include_usage": True}
            )
            *chunks, last = raw.parse()
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        else:
            raw = create(**request, temperature=0)
            last = raw.parse()
            text = last.choices[0].message.content
        return raw.headers, text, usage_of("chat", last.usage.model_dump())

    def _anthropic(self, request: dict[str, Any], streamed: bool) -> tuple[Any, str, Usage]:
        messages = self.gateway.clients.anthropic.messages
        request |= {"extra_body": {"temperature": 0}}
        if streamed:
            with messages.stream(**request) as stream:
                headers, message = stream.response.headers, stream.get_final_message()
        else:
            raw = messages.with_raw_response.create(**request)
            headers, message = raw.headers, raw.parse()
        return headers, message.content[0].text, usage_of("messages", message.usage.model_dump())


def chat_on(gateway: Gateway, engine: Engine, topic: str, sdk: str = "openai") -> Chat:
    """A chat whose first turn that engine served."""
    for number in range(100):
        chat = Chat(gateway, f"{number} {topic}", sdk)
        if chat.ask().engine is engine:
            return chat
    raise AssertionError(f"no chat went to {engine.address}:\n{gateway.run('status')}")
