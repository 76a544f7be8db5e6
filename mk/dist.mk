VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST_NAME = warmroute-$(VERSION)-$(shell rustc --print host-tuple)

.PHONY: dist test-dist

dist: build ## Pack the binary, filter, schema and completions into dist/
	scripts/dist.sh $(RELEASE_BIN) dist/$(DIST_NAME)

# It packs the debug binary: an optimised build would add ten minutes, and is packed the same way.
test-dist: debug envoy ## Run `demo` and `up` from an unpacked tarball, away from the checkout
	scripts/dist.sh $(DEBUG_BIN) $(TARGET)/dist/$(DIST_NAME)
	scripts/test-dist.sh $(TARGET)/dist/$(DIST_NAME).tar.gz
