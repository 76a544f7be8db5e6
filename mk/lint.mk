LINT_PYTHON := $(TOOLS)/python/lint/bin
LINT_CONDA := $(TOOLS)/conda/lint/bin

.PHONY: lint lint-rust lint-scripts

lint: lint-scripts lint-rust ## Check formatting, lints, types and licences

lint-rust: wasm-target $(TOOLS)/conda/lint/installed
	cargo fmt --all --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	$(LINT_CONDA)/cargo-deny --locked check licenses sources
	cargo clippy --locked --package warmroute-filter --package warmroute-floor \
		--target wasm32-wasip1 -- --deny warnings
	@$(call add-target,wasm32-wasip2)
	cargo clippy --locked --package warmroute-component --target wasm32-wasip2 -- --deny warnings
	@# No lint looks at the embedded module, so any file will do for it.
	WARMROUTE_FILTER_WASM=$(CURDIR)/LICENSE cargo clippy --locked --workspace --all-targets -- --deny warnings
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --no-default-features \
		--target-dir $(TARGET) -- --deny warnings

lint-scripts: $(TOOLS)/python/lint/installed $(TOOLS)/conda/lint/installed
	$(LINT_CONDA)/shellcheck --external-sources .ci/run $$(git ls-files '*.sh')
	$(LINT_CONDA)/biome lint --error-on-warnings $$(git ls-files '*.js')
	$(LINT_PYTHON)/ruff check .
	$(LINT_PYTHON)/ruff format --check .
	for file in $$(git ls-files '*.py' ':!:*tests/*'); do $(LINT_PYTHON)/mypy "$$file"; done
