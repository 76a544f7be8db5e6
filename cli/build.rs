//! Builds the filter for `wasm32-wasip1`, so that the binary carries it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const TARGET: &str = "wasm32-wasip1";
/// Names a module that is built already, for packagers who build it in a step of their own.
const PREBUILT: &str = "WARMROUTE_FILTER_WASM";

fn main() -> ExitCode {
    match embed() {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("{cause}");
            ExitCode::FAILURE
        }
    }
}

fn embed() -> Result<(), String> {
    println!("cargo::rerun-if-env-changed={PREBUILT}");
    let out = path_from("OUT_DIR")?;
    let module = match env::var_os(PREBUILT) {
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            PathBuf::from(path)
        }
        None => build(&out.join("target"))?,
    };
    std::fs::copy(&module, out.join("filter.wasm"))
        .map_err(|error| format!("cannot read the filter at {}: {error}", module.display()))?;
    Ok(())
}

fn build(target_dir: &Path) -> Result<PathBuf, String> {
    let root = path_from("CARGO_MANIFEST_DIR")?.join("..");
    for input in ["core/src", "wire", "filter", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    require_target()?;
    let status = Command::new(path_from("CARGO")?)
        .current_dir(&root)
        .args(["build", "--locked", "--package", "warmroute-filter"])
        .args(["--profile", "filter", "--target", TARGET])
        // The outer build holds the lock on its own folders.
        .env("CARGO_TARGET_DIR", target_dir)
        .env("CARGO_BUILD_BUILD_DIR", target_dir)
        // The outer build's flags and wrappers are meant for the host.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+simd128")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .map_err(|error| format!("cannot run cargo to build the filter: {error}"))?;
    if !status.success() {
        return Err(format!("building the filter failed: {status}"));
    }
    Ok(target_dir.join(TARGET).join("filter/warmroute_filter.wasm"))
}

fn require_target() -> Result<(), String> {
    let output = Command::new(path_from("RUSTC")?)
        .args(["--print", "target-libdir", "--target", TARGET])
        .output()
        .map_err(|error| format!("cannot run rustc: {error}"))?;
    if Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir() {
        return Ok(());
    }
    Err(format!(
        "warmroute's filter needs the {TARGET} target. Run `rustup target add {TARGET}` and build again."
    ))
}

fn path_from(variable: &str) -> Result<PathBuf, String> {
    env::var_os(variable).map(PathBuf::from).ok_or(format!("cargo did not set {variable}"))
}
