VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST_NAME = warmroute-$(VERSION)-$(shell rustc --print host-tuple)

.PHONY: dist test-dist

dist: build ## Pack the binary, filter, schema and completions into dist/
	scripts/dist.sh $(RELEASE_BIN) dist/$(DIST_NAME)

test-dist: dist envoy ## Run `demo` and `up` from the unpacked tarball, away from the checkout
	scripts/test-dist.sh dist/$(DIST_NAME).tar.gz
