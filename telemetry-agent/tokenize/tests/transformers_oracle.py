"""Prints what `transformers` makes of each chat request on standard input.

Usage: transformers_oracle.py FOLDER < requests.json
"""

import json
import sys

import jinja2
from transformers import AutoTokenizer


def as_engines_pass_it(message):
    """Joins text parts and parses tool arguments, as an engine does before the template."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {**message, "content": content}


def answer(tokenizer, request):
    try:
        text = tokenizer.apply_chat_template(
            [as_engines_pass_it(message) for message in request["messages"]],
            tools=request.get("tools"),
            documents=request.get("documents"),
            add_generation_prompt=request.get("add_generation_prompt", True),
            tokenize=False,
            **request.get("chat_template_kwargs", {}),
        )
    except jinja2.TemplateError:
        return None
    return {"text": text, "ids": tokenizer.encode(text, add_special_tokens=False)}


def main():
    requests = json.load(sys.stdin)
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    json.dump([answer(tokenizer, request) for request in requests], sys.stdout)


if __name__ == "__main__":
    main()
