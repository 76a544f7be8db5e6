.PHONY: bench-swap

# The debug binary will do: what is measured is Envoy, and the filter is always optimised.
bench-swap: debug envoy ## Measure the gaps between tokens, and Envoy's memory, across edits and hot swaps
	cargo test --locked --workspace --test gateway -- --ignored --nocapture --test-threads 1 swap_cost::
