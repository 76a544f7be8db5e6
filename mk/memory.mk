.PHONY: bench-memory

REQUESTS ?= 100000

bench-memory: debug ## Measure the filter's memory with a full index, over REQUESTS (100000) requests
	REQUESTS=$(REQUESTS) cargo test --locked --workspace --test abi -- --ignored --nocapture
