//! Simulated replicas, and configs that name them.

use serde_json::{Value, json};
use warmroute_sim::replica::{Kind, Replica, Spec, spawn};

use super::client::Reply;

/// The model that a simulated replica serves unless told otherwise.
pub const MODEL: &str = "simulated";

/// Starts a simulated replica.
pub fn replica(spec: Spec) -> Replica {
    spawn(spec).expect("a simulated replica")
}

/// Starts quick simulated vLLM replicas.
pub fn replicas<const N: usize>() -> [Replica; N] {
    std::array::from_fn(|_| replica(Spec::quick(Kind::Vllm)))
}

/// The backend ref of a replica. Its engine is left to be detected.
pub fn backend_ref(replica: &Replica) -> Value {
    let name = format!("replica-{}", replica.addr().port());
    let mut backend = json!({"name": name, "endpoint": replica.url()});
    if let Some(url) = replica.metrics_url() {
        backend["metrics_url"] = url.into();
    }
    backend
}

/// A config with one model for each name that `replicas` serve. JSON is YAML, so it can be changed
/// as a value and then given wherever a config is wanted.
pub fn config<'a>(replicas: impl IntoIterator<Item = &'a Replica>) -> Value {
    let mut models: Vec<(&str, Vec<Value>)> = Vec::new();
    for replica in replicas {
        let name = replica.spec().model.as_str();
        match models.iter_mut().find(|(model, _)| *model == name) {
            Some((_, backends)) => backends.push(backend_ref(replica)),
            None => models.push((name, vec![backend_ref(replica)])),
        }
    }
    let models = models.iter().map(|(name, refs)| json!({"name": name, "backend_refs": refs}));
    json!({"providers": {"models": Vec::from_iter(models)}, "warmroute": {}})
}

/// How many of `replies` each of `replicas` made.
pub fn shares<'a>(
    replicas: impl IntoIterator<Item = &'a Replica>,
    replies: &[Reply],
) -> Vec<usize> {
    let share = |replica| replies.iter().filter(|reply| reply.is_from(replica)).count();
    replicas.into_iter().map(share).collect()
}
