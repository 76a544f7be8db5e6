# Real llama.cpp servers on the CPU, with a model small enough for CI.

LLAMA_SERVER := $(TOOLS)/conda/llama/bin/llama-server
LLAMA_PYTHON := $(TOOLS)/python/llama/bin/python
SMOLLM2_DIR := $(TOOLS)/models/SmolLM2-135M-Instruct
SMOLLM2_GGUF := $(TOOLS)/models/smollm2-135m-instruct-q8_0.gguf

.PHONY: llama test-llama

llama: $(TOOLS)/conda/llama/installed $(TOOLS)/python/llama/installed $(SMOLLM2_GGUF) ## Install llama.cpp and SmolLM2-135M-Instruct into .tools/

$(SMOLLM2_DIR)/downloaded: | $(TOOLS)/python/llama/installed
	$(TOOLS)/python/llama/bin/hf download --quiet --local-dir $(@D) HuggingFaceTB/SmolLM2-135M-Instruct \
		config.json model.safetensors tokenizer.json tokenizer_config.json
	touch $@

$(SMOLLM2_GGUF): examples/llama-cpp/to_gguf.py $(SMOLLM2_DIR)/downloaded | $(TOOLS)/python/llama/installed
	$(LLAMA_PYTHON) $< $(SMOLLM2_DIR) $@

test-llama: debug envoy llama ## Chat with two real llama.cpp servers through `warmroute up`
	WARMROUTE_BIN=$(DEBUG_BIN) LLAMA_SERVER=$(LLAMA_SERVER) SMOLLM2_GGUF=$(SMOLLM2_GGUF) \
		$(LLAMA_PYTHON) examples/llama-cpp/test_chats.py
