//! The deployment under test, and what can be done to it.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use warmroute_sim::replica::{Failure, Kind, Replica, Spec, Telemetry, Worker};
use warmroute_tests::harness::*;

use crate::load::Target;

const SPEEDUP: f64 = 4.0;
/// The gateway that faults strike. Nothing that goes through the first may fail on its account.
const OTHER: usize = 1;

/// In the order in which they are healed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    KillAgent,
    FreezeAgent,
    EditConfig,
    KillGateway,
    FreezeGateway,
    KillEnvoy,
    KillReplica,
    FreezeReplica,
    HangWorker,
    FailInStream,
    Refuse,
    StallMetrics,
    SwapFilter,
}

impl Fault {
    pub(crate) const ALL: [Self; 13] = [
        Self::KillAgent,
        Self::FreezeAgent,
        Self::EditConfig,
        Self::KillGateway,
        Self::FreezeGateway,
        Self::KillEnvoy,
        Self::KillReplica,
        Self::FreezeReplica,
        Self::HangWorker,
        Self::FailInStream,
        Self::Refuse,
        Self::StallMetrics,
        Self::SwapFilter,
    ];

    /// Whether both need the same process. Two replicas do not fail at once either, since a request
    /// is repeated only once.
    pub(crate) fn clashes(self, other: Self) -> bool {
        let groups = [
            Self::KillAgent..=Self::EditConfig,
            Self::KillGateway..=Self::KillEnvoy,
            Self::KillReplica..=Self::Refuse,
        ];
        groups.iter().any(|group| group.contains(&self) && group.contains(&other))
    }
}

pub(crate) struct Rig {
    gateways: [Gateway; 2],
    agent: Agent,
    replicas: [Replica; 3],
    /// A replica in a process of its own, which a signal can freeze.
    process: Process,
    config: Value,
    folder: Folder,
    module: Vec<u8>,
    swaps: u32,
}

impl Rig {
    pub(crate) async fn start() -> Self {
        let write_interval = Duration::from_millis(20);
        let replicas = [Kind::Vllm, Kind::Sglang, Kind::LlamaCpp].map(|kind| {
            replica(Spec { kind, speedup: SPEEDUP, write_interval, ..Spec::default() })
        });
        let mut command = Command::new(built("simulated-replica"));
        let process = Process::start(command.arg(format!("--speedup={SPEEDUP}"))).await;
        let mut config = config(&replicas);
        refs(&mut config).push(json!({"endpoint": process.addr("replica")}));
        // There are more clients than places, so some requests always wait.
        config["warmroute"]["max_requests_per_replica"] = 2.into();
        config["warmroute"]["queue"]["wait_at_limit"] = true.into();
        let agent = Agent::start(&config, &[]).await;

        let folder = Folder::default();
        let module = built_in_module(&config);
        folder.write("filter.wasm", &module);
        let gateways = [join(&agent, &folder).await, join(&agent, &folder).await];
        for gateway in &gateways {
            gateway.until_fresh().await;
        }
        Self { gateways, agent, replicas, process, config, folder, module, swaps: 0 }
    }

    pub(crate) fn gateway_urls(&self) -> Vec<String> {
        self.gateways.iter().map(|gateway| gateway.url().to_owned()).collect()
    }

    pub(crate) fn targets(&self) -> Vec<Target> {
        let replicas = self.replicas.iter().map(Replica::addr).chain([self.process_addr()]);
        replicas.map(Target::Replica).chain([0, OTHER].map(Target::Gateway)).collect()
    }

    /// Starts a fault, and names the process whose requests it may fail.
    pub(crate) async fn strike(
        &mut self,
        fault: Fault,
        random: &mut fastrand::Rng,
    ) -> Option<Target> {
        let other = &mut self.gateways[OTHER].process;
        match fault {
            Fault::KillAgent => self.agent.process.kill(),
            Fault::FreezeAgent => self.agent.process.signal(Signal::SIGSTOP),
            Fault::EditConfig => {
                let mut edited = self.config.clone();
                let gone = random.usize(..self.replicas.len());
                refs(&mut edited).remove(gone);
                self.agent.edit_config(edited);
                let gone = self.replicas[gone].addr();
                until("the edit applies", async || self.agent.admin.replica(gone).await.is_null())
                    .await;
            }
            Fault::KillGateway => other.kill(),
            Fault::FreezeGateway => other.signal_family(Signal::SIGSTOP),
            Fault::KillEnvoy => other.children().into_iter().for_each(|envoy| {
                kill(envoy, Signal::SIGKILL).expect("Envoy is there");
            }),
            Fault::KillReplica => {
                let victim = &self.replicas[random.usize(..self.replicas.len())];
                victim.kill();
                return Some(Target::Replica(victim.addr()));
            }
            Fault::FreezeReplica => {
                self.process.signal(Signal::SIGSTOP);
            }
            Fault::HangWorker | Fault::FailInStream | Fault::Refuse => {
                self.replicas[random.usize(..self.replicas.len())].inject(|faults| match fault {
                    Fault::HangWorker => faults.worker = Worker::Frozen,
                    Fault::Refuse => faults.fail_with = Some(429),
                    _ => faults.failure = Some(Failure::Error { code: 500, after_tokens: 0 }),
                });
            }
            Fault::StallMetrics => self.set_telemetry(&Telemetry::Stalled),
            Fault::SwapFilter => {
                self.swaps += 1;
                self.folder.write("filter.wasm", self.current_module());
            }
        }
        fault.clashes(Fault::KillGateway).then_some(Target::Gateway(OTHER))
    }

    pub(crate) async fn heal(&mut self, fault: Fault, target: Option<Target>) {
        match fault {
            Fault::KillAgent => self.agent.restart().await,
            Fault::FreezeAgent => self.agent.process.signal(Signal::SIGCONT),
            Fault::EditConfig => self.agent.edit_config(&self.config),
            Fault::KillGateway => self.gateways[OTHER] = join(&self.agent, &self.folder).await,
            Fault::FreezeGateway => self.gateways[OTHER].process.signal_family(Signal::SIGCONT),
            Fault::KillEnvoy => {
                let gateway = &self.gateways[OTHER];
                let ask = async || {
                    gateway.client().get(format!("{}/healthz", gateway.url())).send().await
                };
                until("`up` has restarted Envoy", async || ask().await.is_ok()).await;
            }
            Fault::KillReplica => {
                let hit = |replica: &&Replica| target == Some(Target::Replica(replica.addr()));
                self.replicas.iter().filter(hit).for_each(|replica| replica.restart().unwrap());
            }
            Fault::FreezeReplica => self.process.signal(Signal::SIGCONT),
            Fault::HangWorker | Fault::FailInStream | Fault::Refuse => {
                for replica in &self.replicas {
                    replica.inject(|faults| {
                        (faults.worker, faults.fail_with, faults.failure) =
                            (Worker::Running, None, None);
                    });
                }
            }
            Fault::StallMetrics => self.set_telemetry(&Telemetry::Live),
            Fault::SwapFilter => {}
        }
    }

    pub(crate) async fn is_connected(&self) -> bool {
        self.running_modules().await.len() == self.gateways.len()
    }

    pub(crate) async fn until_swapped(&self) {
        let digest = Sha256::digest(self.current_module());
        let digest = json!(String::from_iter(digest.iter().map(|byte| format!("{byte:02x}"))));
        let expected = vec![digest; self.gateways.len()];
        until_eq("the gateways' modules", expected, async || self.running_modules().await).await;
    }

    pub(crate) async fn until_idle(&self) {
        self.agent.admin.until_idle().await;
        for gateway in &self.gateways {
            until_eq("a filter's own count", 0, async || gateway.filter_stat("in_flight").await)
                .await;
        }
    }

    async fn running_modules(&self) -> Vec<Value> {
        let status = self.agent.admin.status().await;
        let gateways = status["gateways"].as_array().expect("a list of gateways");
        gateways.iter().map(|gateway| gateway["module_sha256"].clone()).collect()
    }

    /// The built-in module with a custom section that tells this swap from the others.
    fn current_module(&self) -> Vec<u8> {
        match self.swaps {
            0 => self.module.clone(),
            swaps => [&self.module[..], b"\x00\x09\x04swap", &swaps.to_le_bytes()].concat(),
        }
    }

    fn process_addr(&self) -> SocketAddr {
        self.process.addr("replica")
    }

    fn set_telemetry(&self, telemetry: &Telemetry) {
        self.replicas.iter().for_each(|replica| replica.set_telemetry(telemetry.clone()));
    }
}

fn refs(config: &mut Value) -> &mut Vec<Value> {
    config["providers"]["models"][0]["backend_refs"].as_array_mut().expect("a list of refs")
}

async fn join(agent: &Agent, folder: &Folder) -> Gateway {
    Gateway::join(&[agent], &["--filter", &folder.path("filter.wasm")]).await
}

fn built_in_module(config: &Value) -> Vec<u8> {
    let folder = Folder::default();
    let (config, out) = (folder.write("warmroute.yaml", config.to_string()), folder.path("out"));
    let output =
        warmroute_command().args(["envoy-config", "--config", &config, "--out", &out]).output();
    assert!(output.as_ref().is_ok_and(|output| output.status.success()), "{output:?}");
    let mut files = std::fs::read_dir(out).unwrap().map(|file| file.unwrap().path());
    std::fs::read(files.find(|file| file.extension() == Some("wasm".as_ref())).unwrap()).unwrap()
}
