.PHONY: bench-swap

# The debug binary will do: what is measured is Envoy, and the filter is always optimised.
bench-swap: debug envoy ## Measure Envoy's memory across 100 hot swaps under load
	cargo test --locked --workspace --test gateway -- --ignored --nocapture memory_is_flat
