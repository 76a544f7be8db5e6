"""The SDKs' ordinary calls give the same through warmroute as straight from the engine."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from gateway import Clients
from servers import MODEL
from test_conformance import LONG_PROMPT

from wire import until

HELLO = [{"role": "user", "content": 'Hello, "wörld" 🌍\n'}]
CHAT = {"model": MODEL, "messages": HELLO, "max_tokens": 6, "temperature": 0}
MESSAGE = {"model": MODEL, "messages": HELLO, "max_tokens": 6, "extra_body": {"temperature": 0}}
COMPLETION = {"model": MODEL, "max_tokens": 6, "temperature": 0}
RESPONSE = {"model": MODEL, "input": "Hello", "max_output_tokens": 6, "temperature": 0}
TOO_LONG = {"messages": [{"role": "user", "content": LONG_PROMPT}]}


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "cloudy"]


SCHEMA = Weather.model_json_schema()

# These differ from one call to the next, or with what is cached.
PASSING = {"id", "item_id", "call_id", "previous_response_id", "created", "created_at"}
PASSING |= {"system_fingerprint", "prompt_tokens_details", "input_tokens_details", "logprob"}
CACHE_COUNTS = ["cache_creation_input_tokens", "cache_read_input_tokens"]

CALLS = {}
REFUSALS = {}


def call(function):
    CALLS[function.__name__] = function
    return function


def refused_with(status):
    def add(function):
        REFUSALS[function.__name__] = function, status
        return function

    return add


def lasting(value):
    if isinstance(value, pydantic.BaseModel):
        return lasting(value.model_dump(warnings=False))
    if isinstance(value, list | tuple):
        return [lasting(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "input_tokens" in value:
        value["input_tokens"] += sum(value.pop(count, None) or 0 for count in CACHE_COUNTS)
    return {key: lasting(item) for key, item in value.items() if key not in PASSING}


@call
def list_models(sdk):
    return [(model.id, model.max_model_len) for model in sdk.openai.models.list()]


@call
def list_models_as_anthropic(sdk):
    return [model.id for model in sdk.anthropic.models.list()]


@call
def chat(sdk):
    return sdk.openai.chat.completions.create(**CHAT)


@call
def chat_streamed(sdk):
    with sdk.openai.chat.completions.stream(**CHAT, stream_options={"include_usage": True}) as s:
        chunks = [event.chunk for event in s if event.type == "chunk"]
        return s.current_completion_snapshot.choices[0].message.content, chunks[-1].usage


@call
def chat_with_choices_and_logprobs(sdk):
    sampled = CHAT | {"temperature": 0.5, "seed": 7, "n": 2, "logprobs": True, "top_logprobs": 2}
    return sdk.openai.chat.completions.create(**sampled)


@call
def chat_in_parts_after_a_tool(sdk):
    used = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What is the weather?"}]},
        {"role": "assistant", "content": "", "tool_calls": [used]},
        {"role": "tool", "tool_call_id": "a", "content": "clear"},
    ]
    return sdk.openai.chat.completions.create(**CHAT | {"messages": messages})


@call
def chat_parsed(sdk):
    reply = sdk.openai.chat.completions.parse(**CHAT | {"max_tokens": 60}, response_format=Weather)
    return reply.choices[0].message.parsed


@call
def chat_streaming_a_tool_call(sdk):
    chunks = sdk.openai.chat.completions.create(
        **CHAT | {"max_tokens": 60},
        tools=[{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        stream=True,
    )
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    return "".join(call.function.arguments or "" for call in calls)


@call
def completions_in_a_batch(sdk):
    return sdk.openai.completions.create(**COMPLETION, prompt=["One", "Two"])


@call
def completion_of_token_ids_streamed(sdk):
    chunks = sdk.openai.completions.create(**COMPLETION, prompt=[504, 3575, 282], stream=True)
    return "".join(chunk.choices[0].text for chunk in chunks)


@call
def response(sdk):
    return sdk.openai.responses.create(**RESPONSE)


@call
def response_streamed(sdk):
    with sdk.openai.responses.stream(**RESPONSE) as stream:
        return stream.get_final_response()


@call
def responses_continued_and_fetched(sdk):
    firsts = [sdk.openai.responses.create(**RESPONSE | {"input": f"Hi {n}"}) for n in range(4)]
    nexts = [sdk.openai.responses.create(**RESPONSE, previous_response_id=r.id) for r in firsts]
    return [sdk.openai.responses.retrieve(each.id) for each in firsts + nexts]


@call
def response_in_the_background(sdk):
    started = sdk.openai.responses.create(**RESPONSE, background=True)
    return until("it has ended", lambda: sdk.openai.responses.retrieve(started.id).output_text)


@call
def response_cancelled(sdk):
    started = sdk.openai.responses.create(**RESPONSE | {"max_output_tokens": 900}, background=True)
    return sdk.openai.responses.cancel(started.id).status


@call
def message(sdk):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    return sdk.anthropic.messages.create(**MESSAGE, system=system)


@call
def message_streamed(sdk):
    with sdk.anthropic.messages.stream(**MESSAGE) as stream:
        return stream.get_final_message()


@call
def message_in_beta(sdk):
    return sdk.anthropic.beta.messages.create(**MESSAGE)


@call
def message_using_a_tool(sdk):
    return sdk.anthropic.messages.create(
        **MESSAGE | {"max_tokens": 60},
        tools=[{"name": "weather", "input_schema": SCHEMA}],
        tool_choice={"type": "tool", "name": "weather"},
    )


@call
def count_tokens(sdk):
    return sdk.anthropic.messages.count_tokens(model=MODEL, messages=HELLO)


@refused_with(400)
def chat_too_long(sdk):
    sdk.openai.chat.completions.create(**CHAT | TOO_LONG, stream=True)


@refused_with(400)
def chat_with_a_bad_setting(sdk):
    sdk.openai.chat.completions.create(**CHAT, top_p=7)


@refused_with(404)
def chat_with_an_unknown_model(sdk):
    sdk.openai.chat.completions.create(**CHAT | {"model": "unknown"})


@refused_with(404)
def embeddings_of_a_chat_model(sdk):
    sdk.openai.embeddings.create(model=MODEL, input="Hello")


@refused_with(404)
def response_that_is_unknown(sdk):
    sdk.openai.responses.retrieve("resp_unknown")


@refused_with(400)
def message_too_long(sdk):
    sdk.anthropic.messages.create(**MESSAGE | TOO_LONG)


@refused_with(404)
def message_with_an_unknown_model(sdk):
    sdk.anthropic.messages.create(**MESSAGE | {"model": "unknown"})


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_same_result(engine, gateway, name):
    direct = lasting(CALLS[name](Clients(engine.url)))

    assert direct
    assert lasting(CALLS[name](gateway.clients)) == direct


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_raises_the_same_error(engine, gateway, name):
    function, status = REFUSALS[name]

    def raised(sdk):
        with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as error:
            function(sdk)
        # `type` is "error" in Anthropic's shape, and the kind of error in OpenAI's.
        return type(error.value), error.value.status_code, error.value.body.get("type") == "error"

    direct = raised(Clients(engine.url))

    assert direct[1] == status
    assert raised(gateway.clients) == direct
