VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST_NAME = warmroute-$(VERSION)-$(shell rustc --print host-tuple)

MATURIN := $(TOOLS)/python/maturin/bin/maturin

.PHONY: dist test-dist wheel test-wheel

dist: build ## Pack the binary, filter, schema and completions into dist/
	scripts/dist.sh $(RELEASE_BIN) dist/$(DIST_NAME)

# It packs the debug binary: an optimised build would add ten minutes, and is packed the same way.
test-dist: debug envoy ## Run `demo` and `up` from an unpacked tarball, away from the checkout
	scripts/dist.sh $(DEBUG_BIN) $(TARGET)/dist/$(DIST_NAME)
	scripts/test-dist.sh $(TARGET)/dist/$(DIST_NAME).tar.gz

wheel: wasm-target $(TOOLS)/python/maturin/installed ## Build a Python wheel that holds the binary into dist/
	$(MATURIN) build --locked --release --out dist

test-wheel: wasm-target $(TOOLS)/python/maturin/installed ## Install the wheel into a fresh environment, and run `demo` and `up`
	rm -rf $(TARGET)/wheel
	$(MATURIN) build --locked --profile dev --strip --out $(TARGET)/wheel
	scripts/test-wheel.sh $(TARGET)/wheel/*.whl
