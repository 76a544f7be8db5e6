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
    for input in ["core/src", "wire/src", "filter", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    require_target()?;
    let mut flags = vec!["-Ctarget-feature=+simd128".to_owned()];
    flags.extend(neutral_paths()?);
    let status = Command::new(path_from("CARGO")?)
        .current_dir(&root)
        .args(["build", "--locked", "--package", "warmroute-filter"])
        .args(["--profile", "filter", "--target", TARGET])
        // The outer build holds the lock on its own folders.
        .env("CARGO_TARGET_DIR", target_dir)
        .env("CARGO_BUILD_BUILD_DIR", target_dir)
        // The outer build's flags and wrappers are meant for the host.
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .map_err(|error| format!("cannot run cargo to build the filter: {error}"))?;
    if !status.success() {
        return Err(format!("building the filter failed: {status}"));
    }
    Ok(target_dir.join(TARGET).join("filter/warmroute_filter.wasm"))
}

/// The module holds the path of each source file that can panic. These flags take this machine out
/// of them, so that one commit gives one module.
fn neutral_paths() -> Result<Vec<String>, String> {
    let remap = |from: &Path, to: &str| format!("--remap-path-prefix={}={to}", from.display());
    // With rust-src installed, the compiler names that copy of the standard library.
    let library = Path::new(&ask_rustc(&["--print", "sysroot"])?).join("lib/rustlib/src/rust");
    let version = ask_rustc(&["-vV"])?;
    let commit = version.lines().find_map(|line| line.strip_prefix("commit-hash: "));
    let mut flags = vec![remap(&library, &format!("/rustc/{}", commit.unwrap_or_default()))];
    // Each registry or mirror has a folder of its own.
    let registries = std::fs::read_dir(path_from("CARGO_HOME")?.join("registry/src"));
    flags.extend(registries.into_iter().flatten().flatten().map(|it| remap(&it.path(), "/crates")));
    Ok(flags)
}

fn ask_rustc(arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(path_from("RUSTC")?).args(arguments).output();
    let output = output.map_err(|error| format!("cannot run rustc: {error}"))?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn require_target() -> Result<(), String> {
    if Path::new(&ask_rustc(&["--print", "target-libdir", "--target", TARGET])?).is_dir() {
        return Ok(());
    }
    Err(format!(
        "warmroute's filter needs the {TARGET} target. Run `rustup target add {TARGET}` and build again."
    ))
}

fn path_from(variable: &str) -> Result<PathBuf, String> {
    env::var_os(variable).map(PathBuf::from).ok_or(format!("cargo did not set {variable}"))
}
