.PHONY: fuzz

FUZZ_TARGETS ?= request usage metrics snapshot
FUZZ_SECONDS ?= 120
CARGO_FUZZ := $(TOOLS)/cargo-fuzz/bin/cargo-fuzz

$(CARGO_FUZZ):
	cargo install --debug --locked --root $(TOOLS)/cargo-fuzz cargo-fuzz@0.13.2

# The targets are safe Rust, so they need no sanitizer, and hence no nightly compiler.
fuzz: $(CARGO_FUZZ) ## Fuzz each parser for FUZZ_SECONDS (120); needs a C++ compiler
	for target in $(FUZZ_TARGETS); do \
		mkdir -p fuzz/corpus/$$target; \
		nice -n 19 $(CARGO_FUZZ) fuzz run --sanitizer none --codegen-units 16 $$target fuzz/corpus/$$target \
			$$(find fuzz/seeds -type d -name $$target) \
			-- -max_total_time=$(FUZZ_SECONDS) -timeout=20 -verbosity=0 -print_final_stats=1; \
	done
