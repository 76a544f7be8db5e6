"""Replays the native core's run through the component. `make test-component` runs this."""

import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

import example
from wasmtime.component import Record

COMPONENT = os.environ["COMPONENT"]
ENUM_FIELDS = {"api", "apis", "role", "health", "reason", "freshness"}


def to_wit(value, field=""):
    if isinstance(value, dict):
        return example.record(**{name: to_wit(item, name) for name, item in value.items()})
    if isinstance(value, list):
        return [to_wit(item, field) for item in value]
    return value.replace("_", "-") if value and field in ENUM_FIELDS else value


class Component(unittest.TestCase):
    def assert_same(self, ours, native, where):
        """The native records have more fields than the contract. Costs must match to the bit."""
        if isinstance(ours, Record):
            self.assertTrue(vars(ours), where)
            for name, item in vars(ours).items():
                self.assert_same(item, getattr(native, name), f"{where}.{name}")
        elif isinstance(ours, list):
            self.assertEqual(len(ours), len(native), where)
            for position, pair in enumerate(zip(ours, native, strict=True)):
                self.assert_same(*pair, f"{where}[{position}]")
        else:
            self.assertEqual(ours, native, where)

    def test_hashes_and_picks_equal_the_native_cores(self):
        policy = example.Policy(COMPONENT)
        router = policy.call("[constructor]router")
        flights, picks = {}, 0
        for number, line in enumerate(Path(os.environ["NATIVE_TRACE"]).read_text().splitlines()):
            step = json.loads(line)
            call, args, where = step["call"], to_wit(step["args"]), f"step {number}"
            if call == "default-settings":
                self.assert_same(policy.call(call), to_wit(step["result"]), where)
            elif call == "scan":
                facts = policy.call(call, args[0], args[1].encode())
                self.assert_same(facts, to_wit(step["result"]), where)
            elif call in ("pick", "begin"):
                args[0].facts = facts
                result = policy.call(f"[method]router.{call}", router, *args)
                if call == "begin":
                    flights[picks] = result
                    result = policy.call("[method]flight.decision", result)
                    picks += 1
                self.assert_same(result, to_wit(step["result"]), where)
            elif call in ("set-fleet", "observe", "tick"):
                policy.call(f"[method]router.{call}", router, *args)
            elif call == "drop":
                flights.pop(args[0]).drop(policy.store)
            else:
                policy.call(f"[method]flight.{call}", flights[args[0]], *args[1:])
                if call == "finish":
                    # Neither a second finish nor the drop may release anything again.
                    policy.call("[method]flight.finish", flights[args[0]], *args[1:])
                    flights.pop(args[0]).drop(policy.store)
        self.assertGreaterEqual(picks, 500)

    def test_the_example_spreads_new_prompts_and_returns_to_a_warm_replica(self):
        output = subprocess.check_output([sys.executable, example.__file__, COMPONENT], text=True)
        ships, trains, ships_again = (line.split()[1:] for line in output.splitlines())
        self.assertNotEqual(ships[0], trains[0])
        self.assertEqual(ships_again, [ships[0], "prefix-affinity"])


if __name__ == "__main__":
    unittest.main()
