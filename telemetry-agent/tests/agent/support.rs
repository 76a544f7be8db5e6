//! Starts agents and replicas.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use warmroute_agent::{Options, Running};
use warmroute_core::fleet::Fleet;
use warmroute_sim::replica::{self, Kind, Replica, Spec};

pub(crate) const MODEL: &str = "simulated";

/// Fails the test if `work` does not end in far more time than it needs.
pub(crate) async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(Duration::from_secs(60), work).await;
    outcome.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    soon(what, async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

pub(crate) fn vllm() -> Replica {
    replica(Spec::quick(Kind::Vllm))
}

pub(crate) fn replica(spec: Spec) -> Replica {
    replica::spawn(spec).unwrap()
}

pub(crate) fn endpoint(replica: &Replica) -> String {
    replica.addr().to_string()
}

pub(crate) fn model(name: &str, replicas: &[&Replica]) -> Value {
    let refs: Vec<_> = replicas.iter().map(|at| json!({"endpoint": endpoint(at)})).collect();
    json!({"name": name, "backend_refs": refs})
}

pub(crate) fn config(models: &[Value], mut settings: Value) -> Value {
    settings["scrape_period"] = "50ms".into();
    json!({"providers": {"models": models}, "warmroute": settings})
}

/// One pool with default settings.
pub(crate) fn pool(replicas: &[&Replica]) -> Value {
    config(&[model(MODEL, replicas)], json!({}))
}

pub(crate) struct Agent {
    pub(crate) running: Running,
    pub(crate) file: PathBuf,
    _folder: TempDir,
}

impl Agent {
    pub(crate) async fn start(config: &Value) -> Self {
        Self::start_with(config, |_| {}).await
    }

    pub(crate) async fn start_with(config: &Value, adjust: impl FnOnce(&mut Options)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("warmroute.yaml");
        std::fs::write(&file, config.to_string()).unwrap();
        let mut options = Options::new(warmroute_config::load(&file).unwrap());
        options.config_file = Some(file.clone());
        adjust(&mut options);
        Self { running: warmroute_agent::start(options).await.unwrap(), file, _folder: folder }
    }

    pub(crate) fn edit(&self, config: &Value) {
        std::fs::write(&self.file, config.to_string()).unwrap();
    }

    pub(crate) async fn fleet_when(
        &self,
        what: &str,
        holds: impl Fn(&Fleet) -> bool,
    ) -> Arc<Fleet> {
        let mut fleet = self.running.fleet.clone();
        soon(what, fleet.wait_for(|fleet| holds(fleet))).await.unwrap().clone()
    }

    /// The fleet once every replica's engine is known.
    pub(crate) async fn scraped_fleet(&self) -> Arc<Fleet> {
        self.fleet_when("first scrapes", |fleet| {
            let mut replicas = fleet.pools.iter().flat_map(|pool| &pool.replicas);
            replicas.all(|replica| !replica.engine.is_empty())
        })
        .await
    }
}

pub(crate) fn endpoints(fleet: &Fleet) -> Vec<String> {
    fleet.pools.iter().flat_map(|pool| &pool.replicas).map(|at| at.endpoint.clone()).collect()
}
