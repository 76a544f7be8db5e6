RELEASES := 794964c

.PHONY: test-compat

test-compat: debug envoy ## Check that what was written against a release still works
	for release in $(RELEASES); do scripts/test-compat.sh $$release $(TARGET); done
