#!/usr/bin/env python3
"""Starts two simulated models behind warmroute, and lets client.py choose between them."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import client

HERE = Path(__file__).resolve().parent
BUILT = HERE.parents[1] / "target" / "debug"
MODELS = ["first", "second"]
PROMPT = "Summarise this log.\n" + "".join(f"line {n}: all is well\n" for n in range(300))
PATIENCE_SECONDS = 30


def start(stack: ExitStack, command: list[str], env: dict[str, str]) -> dict[str, str]:
    """Runs a server until the stack closes, and returns the URLs that it prints."""
    process = stack.enter_context(
        subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, text=True)
    )
    stack.callback(process.terminate)
    urls: dict[str, str] = {}
    for line in process.stdout or []:
        name, _, url = line.strip().partition(": ")
        if name == "ready":
            return urls
        urls[name] = url
    sys.exit(f"{command[0]} stopped before it was ready")


def ask_until(probe: str, settled: Callable[[list[int]], bool]) -> dict[str, int | None]:
    """Telemetry and finished requests take a moment to reach the agent."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        costs = client.ask_all(probe, MODELS, PROMPT, PATIENCE_SECONDS)
        known = [cost for cost in costs.values() if cost is not None]
        if len(known) == len(MODELS) and settled(known):
            return costs
        time.sleep(0.05)
    sys.exit("the probe's answers did not settle")


def show(state: str, costs: dict[str, int | None]) -> None:
    for model, cost in costs.items():
        print(f"{state}: {model} has {cost} tokens to prefill")
    print(f"{state}: chose {client.choose(costs)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warmroute", default=str(BUILT / "warmroute"), metavar="PATH")
    parser.add_argument(
        "--simulated-replica", default=str(BUILT / "simulated-replica"), metavar="PATH"
    )
    args = parser.parse_args()
    for binary in (args.warmroute, args.simulated_replica):
        if not Path(binary).exists():
            sys.exit(f"{binary} is missing: run `make example-probe`")

    with ExitStack() as stack:
        env = {"WARMROUTE_LOG": "warn"}
        for model in MODELS:
            replica = start(stack, [args.simulated_replica, f"--model={model}"], {})
            env[f"{model.upper()}_REPLICA"] = replica["replica"]
        free_ports = [f"--{name}=127.0.0.1:0" for name in ("listen", "admin", "probe")]
        up = [args.warmroute, "up", f"--config={HERE / 'warmroute.yaml'}", "--workers=1"]
        urls = start(stack, up + free_ports, env)

        show("cold", ask_until(urls["probe"], lambda _: True))
        client.post_chat(f"{urls['listen']}/v1/chat/completions", "second", PROMPT, 60)
        show("warm", ask_until(urls["probe"], lambda costs: min(costs) < costs[0] / 2))


if __name__ == "__main__":
    main()
