//! Generates the gRPC service. Its messages are those of `warmroute-wire`.

const PROTO_DIR: &str = "../wire/proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO_DIR}");
    let descriptors = protox::compile(["warmroute.proto"], [PROTO_DIR])?;
    tonic_prost_build::configure()
        .extern_path(".warmroute.v1", "::warmroute_wire::v1")
        .compile_fds(descriptors)?;
    Ok(())
}
