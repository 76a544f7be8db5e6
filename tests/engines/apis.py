"""One request, and its usage, in the terms of each API."""

from dataclasses import dataclass
from typing import Any

from servers import MODEL, Engine

from wire import Exchange

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}


def notes(topic: str, count: int = 12) -> str:
    """A prompt that shares nothing with one on another topic: about 11 tokens a note."""
    return " ".join(f"{topic.title()} note {number} is worth keeping." for number in range(count))


def send(engine: Engine, api: str, prompt: str, tokens: int = 4, **more: Any) -> Exchange:
    chat = [{"role": "user", "content": prompt}]
    if api == "generate":
        route = "generate_stream" if more.get("stream") else "generate"
        path = f"/v2/models/{more.get('model', MODEL)}/{route}"
        return Exchange(engine.url + path, {"text_input": prompt, "max_tokens": tokens})
    body = {
        "chat": {"messages": chat, "max_tokens": tokens, "ignore_eos": True},
        "completions": {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True},
        "responses": {"input": prompt, "max_output_tokens": tokens},
        "messages": {"messages": chat, "max_tokens": tokens},
    }[api]
    body |= {"model": MODEL, "temperature": 0, **more}
    return Exchange(engine.url + PATHS[api], body, engine.headers)


@dataclass
class Usage:
    prompt: int
    cached: int
    output: int


def usage_of(api: str, usage: dict[str, Any]) -> Usage:
    if api == "messages":
        cached = usage.get("cache_read_input_tokens") or 0
        written = usage.get("cache_creation_input_tokens") or 0
        return Usage(usage["input_tokens"] + cached + written, cached, usage["output_tokens"])
    if api == "responses":
        cached = usage["input_tokens_details"]["cached_tokens"]
        return Usage(usage["input_tokens"], cached, usage["output_tokens"])
    cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return Usage(usage["prompt_tokens"], cached, usage["completion_tokens"])
