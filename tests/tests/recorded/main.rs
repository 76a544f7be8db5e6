//! What real engines sent gives its true values. `tests/fixtures/engines` says how it was recorded.

mod replies;
mod telemetry;

use std::path::{Path, PathBuf};

use warmroute_tests::harness::say_skipped;

const VLLM: &str = "vllm-0.32.0";
const SGLANG: &str = "sglang-0.5.23";
const TRITON: &str = "triton-2.51.0";
const LLAMA_CPP: &str = "llama-cpp-9222";

fn fixture(engine: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/engines").join(engine).join(name)
}

/// The folder of further runs, which is kept outside the repository.
fn samples() -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples/cpu-runs");
    if !folder.is_dir() {
        say_skipped(&format!("there is no {}", folder.display()));
        return None;
    }
    Some(folder)
}
