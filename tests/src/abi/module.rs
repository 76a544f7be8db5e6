//! Finds and compiles the filter, once for each test binary.

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use wasmi::{Engine, Module};

pub(super) static FILTER: LazyLock<(Engine, Module)> = LazyLock::new(|| {
    let engine = Engine::default();
    let module = Module::new(&engine, read().expect("the filter")).expect("a valid module");
    (engine, module)
});

/// `$WARMROUTE_FILTER_WASM`, or else the module inside the `warmroute` binary.
fn read() -> Result<Vec<u8>> {
    if let Some(path) = std::env::var_os("WARMROUTE_FILTER_WASM") {
        return std::fs::read(&path).with_context(|| format!("reading {}", path.display()));
    }
    let folder = tempfile::tempdir()?;
    let (config, out) = (folder.path().join("warmroute.yaml"), folder.path().join("envoy"));
    let one_model = "providers: {models: [{name: m, backend_refs: [{endpoint: '127.0.0.1:1'}]}]}";
    std::fs::write(&config, one_model)?;
    let mut command = crate::harness::warmroute_command();
    command.arg("envoy-config").arg("--config").arg(config).arg("--out").arg(&out);
    let output = command.output().context("running `warmroute envoy-config`")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut files = std::fs::read_dir(out)?.flatten().map(|entry| entry.path());
    let is_module = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "wasm");
    Ok(std::fs::read(files.find(is_module).context("envoy-config wrote no module")?)?)
}
