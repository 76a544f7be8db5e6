//! Prints the JSON Schema of a config file, for `make schema`.

fn main() {
    println!("{:#}", warmroute_config::schema());
}
