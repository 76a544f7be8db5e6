//! Builds the fleet from the config, the addresses found and what each replica says of itself.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::join_all;
use warmroute_config::{Backend, Config, EngineKind, Model, Source};
use warmroute_core::fleet::{Fleet, Pool, Replica, pool_id};
use warmroute_engines::served_name_flag;

use crate::discovery::dns;
use crate::discovery::source::Found;
use crate::replica::profile::Profile;

/// The most names that telemetry adds to one pool.
const MAX_LEARNED_NAMES: usize = 4096;

/// The addresses behind each source that has answered.
pub(crate) type FoundBySource<'a> = HashMap<&'a Source, Arc<[Found]>>;

/// The fleet that `config` gives without an agent: host names are resolved, and nothing is
/// scraped or looked up in Kubernetes.
pub async fn resolve_fleet(config: &Config) -> Fleet {
    let backends = config.models.iter().flat_map(|model| &model.backends);
    let lookups = backends.map(|backend| async move {
        let addresses = match &backend.source {
            Source::Host { host, port } => {
                dns::resolve(host, *port, &[]).await.unwrap_or_else(|error| {
                    tracing::warn!("cannot resolve {host:?}: {error}");
                    Vec::new()
                })
            }
            Source::Kubernetes(_) => Vec::new(),
        };
        (&backend.source, addresses.into_iter().map(Found::serving).collect())
    });
    build(config, &join_all(lookups).await.into_iter().collect(), |_| None).fleet
}

pub(crate) struct Built {
    pub(crate) fleet: Fleet,
    /// What is wrong with it.
    pub(crate) faults: Vec<String>,
}

/// An address with no profile yet is left out, unless its pool has no other.
pub(crate) fn build(
    config: &Config,
    addresses: &FoundBySource<'_>,
    profile_of: impl Fn(&str) -> Option<Arc<Profile>>,
) -> Built {
    let models = config.models.iter().filter(|model| !model.backends.is_empty());
    let members: Vec<_> =
        models.map(|model| (model, members(model, addresses, &profile_of))).collect();
    let Cordon { cordoned, mut faults } = cordon(config, addresses);
    let mut taken: HashSet<String> =
        config.models.iter().filter(|model| !model.catch_all).flat_map(names).cloned().collect();
    taken.extend(config.models.iter().flat_map(|model| &model.adapters).cloned());

    let mut pools = Vec::new();
    for (model, members) in &members {
        let mut pool = Pool {
            id: pool_id(&model.name),
            model: model.name.clone(),
            aliases: model.aliases.clone(),
            adapters: model.adapters.clone(),
            catch_all: model.catch_all,
            prefill_sidecar: model.prefill_sidecar,
            served_name: None,
            cold_start_wait_ms: None,
            unlisted_refs: unlisted_refs(model, addresses),
            replicas: members.iter().flat_map(|member| member.replicas(&cordoned)).collect(),
        };
        if model.catch_all {
            name_after_replicas(&mut pool, members, &mut taken);
        } else {
            faults.extend(name_mismatches(model, members));
        }
        let serving = members.iter().filter(|member| model.catch_all || member.serves(model));
        let seen: BTreeSet<_> = serving.flat_map(|member| &member.profile.adapters).collect();
        let free = seen.into_iter().filter(|name| !taken.contains(*name));
        let learned: Vec<String> = free.take(MAX_LEARNED_NAMES).cloned().collect();
        taken.extend(learned.iter().cloned());
        pool.adapters.extend(learned);
        pools.push(pool);
    }
    Built { fleet: Fleet { pools, settings: config.routing.clone() }, faults }
}

/// One address in one pool.
struct PoolMember<'a> {
    backend: &'a Backend,
    found: Found,
    endpoint: String,
    profile: Arc<Profile>,
}

fn members<'a>(
    model: &'a Model,
    addresses: &FoundBySource<'_>,
    profile_of: impl Fn(&str) -> Option<Arc<Profile>>,
) -> Vec<PoolMember<'a>> {
    let mut seen = HashSet::new();
    let all = model.backends.iter().flat_map(|backend| {
        found_for(backend, addresses).iter().map(move |found| (backend, *found))
    });
    let (mut known, mut unknown) = (Vec::new(), Vec::new());
    for (backend, found) in all {
        if !seen.insert(found.addr) {
            continue;
        }
        let endpoint = found.addr.to_string();
        let profile = profile_of(&endpoint);
        let members = if profile.is_some() { &mut known } else { &mut unknown };
        members.push(PoolMember { profile: profile.unwrap_or_default(), backend, found, endpoint });
    }
    if known.is_empty() { unknown } else { known }
}

/// The refs whose source has never answered.
fn unlisted_refs(model: &Model, addresses: &FoundBySource<'_>) -> Vec<String> {
    let unlisted = model.backends.iter().filter(|backend| !addresses.contains_key(&backend.source));
    unlisted.map(|backend| backend.name.clone()).collect()
}

fn found_for<'a>(backend: &Backend, addresses: &'a FoundBySource<'_>) -> &'a [Found] {
    addresses.get(&backend.source).map_or(&[], |found| found)
}

impl PoolMember<'_> {
    /// What the config says outranks what the engine says.
    fn replicas(&self, cordoned: &HashSet<SocketAddr>) -> Vec<Replica> {
        let Self { backend, profile, .. } = self;
        let replica = |rank| Replica {
            endpoint: self.endpoint.clone(),
            rank,
            backend_ref: backend.name.clone(),
            engine: self.engine().map(EngineKind::as_str).unwrap_or_default().to_owned(),
            role: backend.role.unwrap_or(profile.role),
            weight: backend.weight,
            apis: backend.apis.as_ref().unwrap_or(&profile.apis).clone(),
            served_models: profile.accepted_names().to_vec(),
            context_length: backend.context_length.or(profile.context_length),
            cordoned: self.found.draining || cordoned.contains(&self.found.addr),
            ..Replica::default()
        };
        profile.targets().map(replica).collect()
    }

    fn engine(&self) -> Option<EngineKind> {
        self.backend.engine.or(self.profile.engine)
    }

    fn serves(&self, model: &Model) -> bool {
        let accepted = self.profile.accepted_names();
        accepted.is_empty() || names(model).any(|name| accepted.contains(name))
    }
}

fn names(model: &Model) -> impl Iterator<Item = &String> {
    [&model.name].into_iter().chain(&model.aliases)
}

#[derive(Default)]
struct Cordon {
    cordoned: HashSet<SocketAddr>,
    /// One for each entry that names nothing.
    faults: Vec<String>,
}

fn cordon(config: &Config, addresses: &FoundBySource<'_>) -> Cordon {
    let spelling = |entry: &str| match entry.parse() {
        Ok(address) => dns::canonical(address).to_string(),
        Err(_) => entry.to_lowercase(),
    };
    let entries: BTreeSet<String> = config.cordon.iter().map(|entry| spelling(entry)).collect();
    if entries.is_empty() {
        return Cordon::default();
    }
    let mut known_names = BTreeSet::new();
    let mut cordoned = HashSet::new();
    for backend in config.models.iter().flat_map(|model| &model.backends) {
        let mut ref_names = vec![spelling(&backend.name)];
        if let Source::Host { host, port } = &backend.source {
            ref_names.push(spelling(&format!("{host}:{port}")));
        }
        let whole_ref = ref_names.iter().any(|name| entries.contains(name));
        known_names.extend(ref_names);
        for found in found_for(backend, addresses) {
            let name = spelling(&found.addr.to_string());
            if whole_ref || entries.contains(&name) {
                cordoned.insert(found.addr);
            }
            known_names.insert(name);
        }
    }
    let fault =
        |entry| format!("cordon entry {entry:?} is no backend ref's name or replica's address");
    Cordon { cordoned, faults: entries.difference(&known_names).map(fault).collect() }
}

/// A catch-all pool takes the name that most of its replicas serve; the others become aliases.
fn name_after_replicas(pool: &mut Pool, members: &[PoolMember<'_>], taken: &mut HashSet<String>) {
    let mut votes: BTreeMap<&String, usize> = BTreeMap::new();
    for member in members {
        for (place, name) in member.profile.served_models.iter().enumerate() {
            *votes.entry(name).or_default() += usize::from(place == 0);
        }
    }
    let mut served: Vec<_> = votes.into_iter().collect();
    served.sort_by_key(|(_, votes)| std::cmp::Reverse(*votes));
    let mut learned = Vec::new();
    // A name that the user chose stays.
    let mut needs_name = pool.model == "default";
    for (name, _) in served {
        if learned.len() == MAX_LEARNED_NAMES {
            break;
        }
        if !taken.insert(name.clone()) {
            continue;
        }
        if needs_name {
            pool.model.clone_from(name);
            needs_name = false;
        } else if *name != pool.model && !pool.aliases.contains(name) {
            learned.push(name.clone());
        }
    }
    pool.aliases.extend(learned);
}

/// Bodies are not rewritten, so a replica must accept a name that clients send.
fn name_mismatches<'a>(
    model: &'a Model,
    members: &'a [PoolMember<'_>],
) -> impl Iterator<Item = String> + 'a {
    members.iter().filter(|member| !member.serves(model)).map(|member| {
        let (endpoint, served, name) = (&member.endpoint, &member.profile.served_models, &model.name);
        let flag = served_name_flag(member.engine().unwrap_or(EngineKind::OpenAi));
        format!("replica {endpoint} serves {served:?}, but clients will ask for {name:?} and bodies are not \
             rewritten: set {flag} to that name, or list the served name under `aliases`")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ref_that_lists_no_replica_is_not_unlisted() {
        let refs = ["empty.invalid:1", "silent.invalid:1"].map(String::from);
        let config = warmroute_config::from_backends(&refs).unwrap();
        let [empty, silent] = &config.models[0].backends[..] else { panic!("two refs") };
        let answers = HashMap::from([(&empty.source, Arc::default())]);
        let pool = build(&config, &answers, |_| None).fleet.pools.remove(0);
        assert_eq!((pool.replicas, pool.unlisted_refs), (vec![], vec![silent.name.clone()]));
    }
}
