#!/usr/bin/env python3
"""A small model router: prints the model with the least prefill to do for the prompt on stdin."""

import argparse
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post_chat(url: str, model: str, prompt: str, timeout: float) -> Any:
    """Posts a chat. The probe takes the same body as the gateway."""
    chat = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 8}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(url, json.dumps(chat).encode(), headers)
    with OPENER.open(request, timeout=timeout) as response:
        return json.load(response)


def prefill_tokens(probe: str, model: str, prompt: str, timeout: float) -> int | None:
    """Tokens to compute before the reply starts. Any failure means unknown, not uncached."""
    try:
        candidate = post_chat(f"{probe}/v1/routing/probe", model, prompt, timeout)["candidate"]
    except OSError:
        return None
    own: int = candidate["cache"]["effective_prefill_tokens"]
    ahead: int = candidate["load"]["active_prefill_tokens"]
    return own + ahead


def ask_all(probe: str, models: list[str], prompt: str, timeout: float) -> dict[str, int | None]:
    with ThreadPoolExecutor() as pool:
        costs = pool.map(lambda model: prefill_tokens(probe, model, prompt, timeout), models)
        return dict(zip(models, costs, strict=True))


def choose(costs: dict[str, int | None]) -> str:
    """The cheapest model. The first wins a tie, and whenever a cost is unknown."""
    known = {model: cost for model, cost in costs.items() if cost is not None}
    return min(known, key=known.__getitem__) if len(known) == len(costs) else next(iter(costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="in order of preference")
    parser.add_argument("--probe", default="http://127.0.0.1:9004", metavar="URL")
    parser.add_argument("--timeout", type=float, default=1.0, metavar="SECONDS")
    args = parser.parse_args()
    costs = ask_all(args.probe, args.models, sys.stdin.read(), args.timeout)
    print(f"tokens to prefill: {costs}", file=sys.stderr)
    print(choose(costs))


if __name__ == "__main__":
    main()
