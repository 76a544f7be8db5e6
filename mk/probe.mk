# The probe against the real things: transformers, libzmq and llama.cpp.

.PHONY: test-probe example-probe

test-probe: export PROBE_PYTHON := $(TOOLS)/python/probe/bin/python
test-probe: export HF_HOME := $(TOOLS)/huggingface
test-probe: debug envoy llama $(TOOLS)/python/probe/installed ## Check the probe against transformers, pyzmq and llama.cpp
	LLAMA_SERVER=$(LLAMA_SERVER) SMOLLM2_DIR=$(SMOLLM2_DIR) SMOLLM2_GGUF=$(SMOLLM2_GGUF) \
		cargo test --locked --workspace --no-fail-fast --test transformers --test kv_events --test probe \
		-- --ignored --nocapture

example-probe: debug envoy ## Choose between two simulated models with the probe
	examples/probe/run.py --warmroute $(DEBUG_BIN) --simulated-replica $(TARGET)/debug/simulated-replica
