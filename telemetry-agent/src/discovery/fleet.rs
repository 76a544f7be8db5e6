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
pub(crate) type Addresses<'a> = HashMap<&'a Source, Arc<[Found]>>;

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
    build(config, &join_all(lookups).await.into_iter().collect(), |_| None).0
}

/// The fleet, and what is wrong with it. An address with no profile yet is left out, unless its
/// pool has no other.
pub(crate) fn build(
    config: &Config,
    addresses: &Addresses<'_>,
    profile_of: impl Fn(&str) -> Option<Arc<Profile>>,
) -> (Fleet, Vec<String>) {
    let models = config.models.iter().filter(|model| !model.backends.is_empty());
    let seats: Vec<_> = models.map(|model| (model, seats(model, addresses, &profile_of))).collect();
    let (cordoned, mut faults) = cordoned(config, addresses);
    let mut taken: HashSet<String> =
        config.models.iter().filter(|model| !model.catch_all).flat_map(names).cloned().collect();
    taken.extend(config.models.iter().flat_map(|model| &model.adapters).cloned());

    let mut pools = Vec::new();
    for (model, seats) in &seats {
        let mut pool = Pool {
            id: pool_id(&model.name),
            model: model.name.clone(),
            aliases: model.aliases.clone(),
            adapters: model.adapters.clone(),
            catch_all: model.catch_all,
            prefill_sidecar: model.prefill_sidecar,
            replicas: seats.iter().flat_map(|seat| seat.replicas(&cordoned)).collect(),
            ..Pool::default()
        };
        if model.catch_all {
            name_after_replicas(&mut pool, seats, &mut taken);
        } else {
            faults.extend(name_mismatches(model, seats));
        }
        let serving = seats.iter().filter(|seat| model.catch_all || seat.serves(model));
        let seen: BTreeSet<_> = serving.flat_map(|seat| &seat.profile.adapters).collect();
        let learned = seen.into_iter().filter(|name| taken.insert((*name).clone()));
        pool.adapters.extend(learned.take(MAX_LEARNED_NAMES).cloned());
        pools.push(pool);
    }
    (Fleet { pools, settings: config.routing.clone() }, faults)
}

/// One address in one pool.
struct Seat<'a> {
    backend: &'a Backend,
    found: Found,
    endpoint: String,
    profile: Arc<Profile>,
}

fn seats<'a>(
    model: &'a Model,
    addresses: &Addresses<'_>,
    profile_of: impl Fn(&str) -> Option<Arc<Profile>>,
) -> Vec<Seat<'a>> {
    let mut seen = HashSet::new();
    let all = model.backends.iter().flat_map(|backend| {
        found_for(backend, addresses).iter().map(move |found| (backend, *found))
    });
    let (mut known, mut unknown) = (Vec::new(), Vec::new());
    for (backend, found) in all.filter(|(_, found)| seen.insert(found.addr)) {
        let endpoint = found.addr.to_string();
        let profile = profile_of(&endpoint);
        let seats = if profile.is_some() { &mut known } else { &mut unknown };
        seats.push(Seat { profile: profile.unwrap_or_default(), backend, found, endpoint });
    }
    if known.is_empty() { unknown } else { known }
}

fn found_for<'a>(backend: &Backend, addresses: &'a Addresses<'_>) -> &'a [Found] {
    addresses.get(&backend.source).map_or(&[], |found| found)
}

impl Seat<'_> {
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

/// The cordoned addresses, and a fault for each entry that names none.
fn cordoned(config: &Config, addresses: &Addresses<'_>) -> (HashSet<SocketAddr>, Vec<String>) {
    let spelling = |entry: &str| match entry.parse() {
        Ok(address) => dns::canonical(address).to_string(),
        Err(_) => entry.to_lowercase(),
    };
    let mut matched: BTreeMap<String, bool> =
        config.cordon.iter().map(|entry| (spelling(entry), false)).collect();
    if matched.is_empty() {
        return Default::default();
    }
    let mut listed = |name: &str| matched.get_mut(&spelling(name)).map(|hit| *hit = true).is_some();
    let mut cordoned = HashSet::new();
    for backend in config.models.iter().flat_map(|model| &model.backends) {
        let by_host = match &backend.source {
            Source::Host { host, port } => listed(&format!("{host}:{port}")),
            Source::Kubernetes(_) => false,
        };
        let whole_ref = listed(&backend.name) || by_host;
        let all = found_for(backend, addresses).iter().map(|found| found.addr);
        cordoned.extend(all.filter(|addr| listed(&addr.to_string()) || whole_ref));
    }
    let unmatched = matched.into_iter().filter(|(_, hit)| !hit);
    let fault = |(entry, _)| {
        format!("cordon entry {entry:?} is no backend ref's name or replica's address")
    };
    (cordoned, unmatched.map(fault).collect())
}

/// A catch-all pool takes the name that most of its replicas serve; the others become aliases.
fn name_after_replicas(pool: &mut Pool, seats: &[Seat<'_>], taken: &mut HashSet<String>) {
    let mut votes: BTreeMap<&String, usize> = BTreeMap::new();
    for seat in seats {
        for (place, name) in seat.profile.served_models.iter().enumerate() {
            *votes.entry(name).or_default() += usize::from(place == 0);
        }
    }
    let mut served: Vec<_> = votes.into_iter().collect();
    served.sort_by_key(|(_, votes)| std::cmp::Reverse(*votes));
    let mut free =
        served.into_iter().map(|(name, _)| name.clone()).filter(|name| taken.insert(name.clone()));
    // A name that the user chose stays.
    if pool.model == "default"
        && let Some(commonest) = free.next()
    {
        pool.model = commonest;
    }
    let others = free.filter(|name| *name != pool.model && !pool.aliases.contains(name));
    pool.aliases.extend(others.take(MAX_LEARNED_NAMES).collect::<Vec<_>>());
}

/// Bodies are not rewritten, so a replica must accept a name that clients send.
fn name_mismatches<'a>(
    model: &'a Model,
    seats: &'a [Seat<'_>],
) -> impl Iterator<Item = String> + 'a {
    seats.iter().filter(|seat| !seat.serves(model)).map(|seat| {
        let (endpoint, served, name) = (&seat.endpoint, &seat.profile.served_models, &model.name);
        let flag = served_name_flag(seat.engine().unwrap_or(EngineKind::OpenAi));
        format!("replica {endpoint} serves {served:?}, but clients will ask for {name:?} and bodies are not \
             rewritten: set {flag} to that name, or list the served name under `aliases`")
    })
}
