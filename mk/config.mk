.PHONY: schema

schema: ## Write schema/warmroute.schema.json from the config types
	cargo run --locked --quiet --package warmroute-config --example schema > schema/warmroute.schema.json
