"""Copies a Llama model with only its first and last layers: cut_model.py SOURCE TARGET.

The copy talks nonsense, but has the real tokenizer and template, and costs a CPU very little.
"""

import json
import shutil
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  It teaches numpy bfloat16.
from safetensors.numpy import load_file, save_file

source, target = map(Path, sys.argv[1:])
config = json.loads((source / "config.json").read_text())
kept = [0, config["num_hidden_layers"] - 1]

weights = {}
for name, tensor in load_file(source / "model.safetensors").items():
    match name.split(".", 3):
        case ["model", "layers", layer, rest]:
            if int(layer) in kept:
                weights[f"model.layers.{kept.index(int(layer))}.{rest}"] = tensor
        case _:
            weights[name] = tensor

target.mkdir(parents=True, exist_ok=True)
for name in ["tokenizer.json", "tokenizer_config.json"]:
    shutil.copy(source / name, target)
(target / "config.json").write_text(json.dumps(config | {"num_hidden_layers": len(kept)}))
save_file(weights, target / "model.safetensors", metadata={"format": "pt"})
