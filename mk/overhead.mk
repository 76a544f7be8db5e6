.PHONY: bench-overhead

# A thousand replicas need several descriptors each.
bench-overhead: build envoy ## Measure CPU beside plain Envoy (PARTS=sizes for the three body sizes alone)
	cargo build --locked --release --package warmroute --package warmroute-tests --bin overhead
	ulimit -n "$$(ulimit -Hn)"; $(TARGET)/release/overhead $(PARTS)
