.PHONY: bench-overhead

# A thousand replicas need several descriptors each.
bench-overhead: build envoy ## Measure CPU beside plain Envoy (PARTS=sizes for the three body sizes alone)
	cargo build --locked --release --package warmroute --bin warmroute --package warmroute-bench --example overhead
	cargo build --locked --package warmroute-floor --profile filter --target wasm32-wasip1
	ulimit -n "$$(ulimit -Hn)"; \
		FLOOR_WASM=$(TARGET)/wasm32-wasip1/filter/warmroute_floor.wasm $(TARGET)/release/examples/overhead $(PARTS)
