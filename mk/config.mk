.PHONY: schema proto

schema: ## Write schema/warmroute.schema.json from the config types
	cargo run --locked --quiet --package warmroute-config --example schema > schema/warmroute.schema.json

proto: ## Write the Rust code for the .proto files
	REGENERATE=1 cargo test --locked --workspace --test generated
