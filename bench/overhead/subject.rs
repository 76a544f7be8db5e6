//! The gateways under measurement, and their CPU time as Linux accounts it.

use std::net::SocketAddr;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, ensure};
use nix::unistd::Pid;
use serde_json::{Value, json};
use warmroute_tests::harness::{
    Folder, Gateway, MODEL, Process, envoy_command, http_client, resident_mib, until_some,
    warmroute_command,
};

use crate::load::Load;

const ANY_PORT: &str = "127.0.0.1:0";

pub(crate) enum Subject {
    Alone { envoy: Process, listen: SocketAddr, _folder: Folder },
    Warmroute(Box<Gateway>),
}

/// Microseconds of CPU.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cpu {
    pub(crate) envoy: f64,
    pub(crate) agent: f64,
}

impl Cpu {
    pub(crate) fn total(self) -> f64 {
        self.envoy + self.agent
    }

    pub(crate) fn since(self, earlier: Self, divisor: f64) -> Self {
        Self {
            envoy: (self.envoy - earlier.envoy) / divisor,
            agent: (self.agent - earlier.agent) / divisor,
        }
    }
}

fn cpu_micros(pid: Pid) -> anyhow::Result<f64> {
    let threads =
        fs::read_dir(format!("/proc/{pid}/task")).context("this benchmark needs Linux")?;
    let nanos = threads.flatten().filter_map(|thread| {
        let stat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        stat.split(' ').next()?.parse::<f64>().ok()
    });
    Ok(nanos.sum::<f64>() / 1e3)
}

fn config(replicas: &[SocketAddr]) -> Value {
    let refs = Vec::from_iter(replicas.iter().map(|address| json!({"endpoint": address})));
    json!({"providers": {"models": [{"name": MODEL, "backend_refs": refs}]}})
}

impl Subject {
    /// The router filter alone, with least request.
    pub(crate) async fn plain(replicas: &[SocketAddr], workers: usize) -> anyhow::Result<Self> {
        let (folder, any_port) = (Folder::default(), ANY_PORT.parse()?);
        let bootstrap = warmroute_envoy::plain::bootstrap(any_port, any_port, replicas);
        folder.write("envoy.json", bootstrap.to_string());
        Self::envoy_alone(folder, workers).await
    }

    /// warmroute's Envoy config, with a module that makes the same host calls and computes nothing.
    pub(crate) async fn floor(replicas: &[SocketAddr], workers: usize) -> anyhow::Result<Self> {
        let module = env::var("FLOOR_WASM").context("no FLOOR_WASM: use `make bench-overhead`")?;
        let folder = Folder::default();
        let written = warmroute_command()
            .args(["envoy-config", "--listen", ANY_PORT, "--envoy-admin", ANY_PORT])
            .args(["--config", &folder.write("config.yaml", config(replicas).to_string())])
            .args(["--filter", &module, "--out", &folder.path("")])
            .output()?;
        ensure!(written.status.success(), "{}", String::from_utf8_lossy(&written.stderr));
        Self::envoy_alone(folder, workers).await
    }

    async fn envoy_alone(folder: Folder, workers: usize) -> anyhow::Result<Self> {
        let admin_file = folder.path("admin");
        let envoy = Process::spawn(
            envoy_command()
                .args(["-c", &folder.path("envoy.json"), "--disable-hot-restart"])
                .args(["--concurrency", &workers.to_string(), "--admin-address-path", &admin_file]),
        );
        let client = http_client().build()?;
        let listen = until_some("Envoy listens", async || {
            let admin = fs::read_to_string(&admin_file).ok()?;
            let listeners = client.get(format!("http://{admin}/listeners")).send().await.ok()?;
            listeners.text().await.ok()?.trim().split_once("::")?.1.parse().ok()
        });
        Ok(Self::Alone { listen: listen.await, envoy, _folder: folder })
    }

    /// `warmroute up` with default settings, which record every decision.
    pub(crate) async fn warmroute(replicas: &[SocketAddr], workers: usize) -> Self {
        let gateway =
            Gateway::up_with(config(replicas), &["--workers", &workers.to_string()]).await;
        gateway.until_fresh().await;
        Self::Warmroute(Box::new(gateway))
    }

    pub(crate) fn cpu(&self) -> anyhow::Result<Cpu> {
        match self {
            Self::Alone { envoy, .. } => Ok(Cpu { envoy: cpu_micros(envoy.pid())?, agent: 0.0 }),
            Self::Warmroute(gateway) => {
                let envoy = *gateway.process.children().first().context("`up` has no Envoy")?;
                Ok(Cpu { envoy: cpu_micros(envoy)?, agent: cpu_micros(gateway.process.pid())? })
            }
        }
    }

    /// The resident memory of the agent's process, in MiB.
    pub(crate) fn agent_memory(&self) -> Option<f64> {
        let Self::Warmroute(gateway) = self else { return None };
        resident_mib(gateway.process.pid())
    }

    /// The CPU that one request costs under `load`.
    pub(crate) async fn measure(&self, load: &Load, duration: Duration) -> anyhow::Result<Cpu> {
        let listen = match self {
            Self::Alone { listen, .. } => *listen,
            Self::Warmroute(gateway) => gateway.addr(),
        };
        let before = self.cpu()?;
        let tally = load.run(listen, duration).await?;
        // Idle workers and the agent finish a request's work on their next ticks.
        tokio::time::sleep(Duration::from_millis(250)).await;
        ensure!(
            tally.failed_open == 0,
            "{} requests were not routed by warmroute",
            tally.failed_open
        );
        Ok(self.cpu()?.since(before, tally.requests as f64))
    }
}
