.PHONY: bench-agent

bench-agent: build ## Measure the agent's CPU and memory with 100 and 1,000 simulated replicas
	ulimit -n "$$(ulimit -H -n)"; \
	WARMROUTE_BIN=$(RELEASE_BIN) cargo test --locked --release --package warmroute-tests --test agent \
		-- --ignored --nocapture cost::
