"""A KV-event publisher on libzmq, in the wire format of vLLM, SGLang and ATOM.

Usage: kv_publisher.py '{"port": 0, "replay_port": 0, "maps": false, "numbered": true}'
A `replay_limit` cuts each replay off after that many messages, as a full queue does.

It prints its ports, then takes one JSON command a line and answers each with a line:
  {"await_subscriber": true}
  {"restart": true}, which starts the numbers and the replay buffer anew but closes nothing
  {"events": [...], "drop": false, "forget": false, "rank": null}
`drop` keeps a batch from the live stream, and `forget` then empties the replay buffer.
"""

import json
import sys
import threading
import time

import msgpack
import zmq

TOPIC = b"kv"
END_OF_REPLAY = b"\xff" * 8
FIELDS = {
    "BlockStored": [
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
    ],
    "BlockRemoved": ["block_hashes", "medium"],
    "AllBlocksCleared": [],
}


def as_array(event):
    return [event["type"], *(event.get(name) for name in FIELDS[event["type"]])]


def bind(socket, port):
    socket.bind(f"tcp://127.0.0.1:{port or '*'}")
    return int(socket.last_endpoint.rsplit(b":", 1)[1])


def serve_replay(socket, buffer, with_topic, limit):
    while True:
        client, _, start = socket.recv_multipart()
        head = [client, b"", TOPIC] if with_topic else [client, b""]
        batches = [batch for batch in list(buffer) if batch[0] >= start]
        for batch in [*batches, (END_OF_REPLAY, b"")][:limit]:
            socket.send_multipart([*head, *batch])


def main():
    options = json.loads(sys.argv[1])
    context = zmq.Context()
    # XPUB is PUB on the wire, and also shows when a subscription has arrived.
    live, replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
    live.setsockopt(zmq.XPUB_VERBOSE, 1)
    ports = [bind(live, options.get("port")), bind(replay, options.get("replay_port"))]
    maps, buffer, count = options.get("maps", False), [], 0
    limit = options.get("replay_limit")
    threading.Thread(target=serve_replay, args=(replay, buffer, maps, limit), daemon=True).start()
    print(json.dumps(ports), flush=True)

    for line in sys.stdin:
        command = json.loads(line)
        if command.get("await_subscriber"):
            while not live.recv().startswith(b"\x01"):
                pass
        elif command.get("restart"):
            buffer.clear()
            count = 0
        else:
            events = [event if maps else as_array(event) for event in command["events"]]
            payload = msgpack.packb([time.time(), events, command.get("rank")])
            number = count.to_bytes(8, "big")
            count += 1
            buffer.append((number, payload))
            if command.get("forget"):
                buffer.clear()
            if not command.get("drop"):
                numbered = options.get("numbered", True)
                live.send_multipart([TOPIC, number, payload] if numbered else [payload])
        print("null", flush=True)


if __name__ == "__main__":
    main()
