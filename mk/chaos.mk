# The run repeats its deck of faults until this many seconds have passed; 0 deals it once.
CHAOS_SECONDS ?= 0
CHAOS_SEED ?= 1

.PHONY: chaos

chaos: debug envoy ## Stream through real Envoy while things are killed and frozen (CHAOS_SECONDS=, CHAOS_SEED=)
	CHAOS_SECONDS=$(CHAOS_SECONDS) CHAOS_SEED=$(CHAOS_SEED) \
		cargo test --locked --workspace --test chaos -- --ignored --nocapture
