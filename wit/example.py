"""Picks replicas from Python. Usage: example.py warmroute_component.wasm"""

import json
import sys
from typing import Any

from wasmtime import Engine, Store, WasiConfig
from wasmtime.component import Component, Linker, Record

INTERFACE = "warmroute:router/pick@0.1.0"


def record(**fields: Any) -> Record:
    """A WIT record. Field names may be written with underscores."""
    value = Record()
    for name, field in fields.items():
        setattr(value, name.replace("_", "-"), field)
    return value


class Policy:
    """An instance of the component. Use it from one thread at a time."""

    def __init__(self, path: str) -> None:
        engine = Engine()
        self.store = Store(engine)
        # Rust's standard library imports WASI. An empty config grants no files or variables.
        self.store.set_wasi(WasiConfig())
        linker = Linker(engine)
        linker.add_wasip2()
        self.instance = linker.instantiate(self.store, Component.from_file(engine, path))
        self.interface = self.instance.get_export_index(self.store, INTERFACE)

    def call(self, name: str, *args: Any) -> Any:
        index = self.instance.get_export_index(self.store, name, self.interface)
        function = self.instance.get_func(self.store, index) if index else None
        if function is None:
            raise LookupError(f"{INTERFACE} has no function {name}")
        return function(self.store, *args)


def replica(endpoint: str) -> Record:
    return record(
        endpoint=endpoint,
        rank=None,
        backend_ref="",
        engine="vllm",
        role="aggregated",
        weight=1,
        apis=[],
        served_models=[],
        context_length=None,
        cordoned=False,
    )


def healthy(endpoint: str) -> Record:
    unknown = ["rank", "queue_depth", "active_requests", "kv_usage", "kv_capacity_tokens"]
    unknown += ["kv_block_tokens", "adapters", "uptime_ms"]
    known = {"endpoint": endpoint, "health": "healthy", "confidence": 1.0, "epoch": 0, "age_ms": 0}
    return record(**known, **dict.fromkeys(unknown))


def main() -> None:
    policy = Policy(sys.argv[1])
    endpoints = ["127.0.0.1:8001", "127.0.0.1:8002"]
    pool = record(
        model="demo",
        aliases=[],
        adapters=[],
        catch_all=False,
        prefill_sidecar=False,
        replicas=[replica(endpoint) for endpoint in endpoints],
    )
    router = policy.call("[constructor]router")
    policy.call("[method]router.set-fleet", router, [pool], policy.call("default-settings"), 0)
    policy.call("[method]router.observe", router, [healthy(endpoint) for endpoint in endpoints], 0)

    for now, topic in enumerate(["ships", "trains", "ships"]):
        body = {"model": "demo", "messages": [{"role": "user", "content": f"{topic} " * 500}]}
        query = record(
            facts=policy.call("scan", "chat", json.dumps(body).encode()),
            api="chat",
            model=None,
            session=None,
            prompt_tokens=None,
            must_pick=False,
            seed=now,
        )
        flight = policy.call("[method]router.begin", router, query, now)
        decision = policy.call("[method]flight.decision", flight)
        print(topic, decision.candidates[0].endpoint, decision.reason)
        # A real router would forward the request here, and report the response as it arrives.
        flight.drop(policy.store)


if __name__ == "__main__":
    main()
