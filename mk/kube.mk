.PHONY: test-kube

# The tests mostly wait for Leases to expire, and share one API server while they overlap.
test-kube: debug envoy $(TOOLS)/conda/kube/installed ## Test discovery, leader election and the chart against a real kube-apiserver
	KUBE_TOOLS=$(TOOLS)/conda/kube/bin cargo test --locked --workspace --test kubernetes -- --ignored --test-threads 16
