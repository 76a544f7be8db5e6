# The core on other targets: its tests in Node, and as a component. Both are held to the native run.

COMPONENT := $(TARGET)/wasm32-wasip2/filter/warmroute_component.wasm
NATIVE_TRACE := $(TARGET)/parity/native.jsonl

# The runner must be of the very release that the tests link.
WASM_BINDGEN := $(shell sed -n '/^name = "wasm-bindgen"$$/{n;s/.*"\(.*\)"/\1/p;}' Cargo.lock)
WASM_RUNNER := $(TOOLS)/wasm-bindgen-$(WASM_BINDGEN)/bin/wasm-bindgen-test-runner

.PHONY: component test-component test-wasm native-trace

$(WASM_RUNNER):
	cargo install --debug --bin wasm-bindgen-test-runner --version $(WASM_BINDGEN) \
		--root $(TOOLS)/wasm-bindgen-$(WASM_BINDGEN) wasm-bindgen-cli

native-trace: wasm-target
	mkdir -p $(dir $(NATIVE_TRACE))
	cargo test --locked --workspace --test parity -- --nocapture | sed -n 's/.*trace: //p' >$(NATIVE_TRACE)
	test -s $(NATIVE_TRACE)

test-wasm: export CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUNNER := $(WASM_RUNNER)
test-wasm: export CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUSTFLAGS := -C target-feature=+simd128
test-wasm: export WASM_BINDGEN_TEST_TIMEOUT := 300
test-wasm: $(WASM_RUNNER) native-trace ## Run the core's tests as wasm in Node, and compare picks with native
	@command -v node >/dev/null || { echo "This target needs Node.js on PATH." >&2; exit 1; }
	@$(call add-target,wasm32-unknown-unknown)
	cargo test --locked --package warmroute-core --target wasm32-unknown-unknown --tests
	@# Into a file, because Node exits without waiting for a pipe to drain.
	cargo test --locked --package warmroute-core --target wasm32-unknown-unknown --test parity \
		-- --nocapture >$(TARGET)/parity/wasm.log
	sed -n 's/.*trace: //p' $(TARGET)/parity/wasm.log | cmp $(NATIVE_TRACE) -
	@echo "wasm and native agree on all $$(wc -l <$(NATIVE_TRACE)) calls"

component: ## Build the core as a WebAssembly component
	@$(call add-target,wasm32-wasip2)
	cargo build --locked --package warmroute-component --target wasm32-wasip2 --profile filter

test-component: component native-trace $(TOOLS)/python/component/installed ## Run the component from Python, and compare picks with native
	COMPONENT=$(COMPONENT) NATIVE_TRACE=$(NATIVE_TRACE) PYTHONPATH=wit \
		$(TOOLS)/python/component/bin/python wit/tests/test_component.py
