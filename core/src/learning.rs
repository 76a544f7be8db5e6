//! Learns the [`Estimates`] from decision records. One router does this for a whole fleet: the
//! agent's, or the only one where there is no agent.

mod horizon;
mod speed;
mod traffic;

use hashbrown::HashMap;

use self::horizon::Horizon;
use self::speed::{Pace, PrefillSpeed};
use self::traffic::Traffic;
use crate::Millis;
use crate::decision::DecisionRecord;
use crate::estimates::{EngineReport, Estimates, PoolEstimate, ReplicaEstimate};
use crate::fleet::ReplicaId;
use crate::outcome::Outcome;
use crate::router::Router;

#[derive(Debug, Default)]
struct Lessons {
    horizon: Horizon,
    speed: PrefillSpeed,
    pace: Pace,
}

#[derive(Debug, Default)]
pub(crate) struct Learner {
    replicas: HashMap<ReplicaId, Lessons>,
    /// By the hash of each pool's id.
    pools: HashMap<u64, Traffic>,
    /// Stands in for a replica that has yet to answer anything.
    fleet_pace: Pace,
}

impl Learner {
    pub(crate) fn keep_only(
        &mut self,
        replica: impl Fn(ReplicaId) -> bool,
        pool: impl Fn(u64) -> bool,
    ) {
        self.replicas.retain(|id, _| replica(*id));
        self.pools.retain(|seed, _| pool(*seed));
    }
}

impl Router {
    /// Learns from a request that has ended, on any gateway.
    pub fn learn(&mut self, record: &DecisionRecord, now: Millis) {
        if let Some((pool, _)) = self.pools.resolve(Some(&record.decision.model))
            && record.evidence.replica.is_some()
        {
            let traffic = self.learner.pools.entry(pool.seed).or_default();
            traffic.learn(record);
            self.pool_estimates.insert(pool.seed, traffic.estimate(pool.seed));
        }
        let replica = record.evidence.replica;
        let Some(state) = replica.and_then(|id| self.replicas.find(id)) else { return };
        if record.outcome != Some(Outcome::Served) {
            return;
        }
        let lessons = self.learner.replicas.entry(state.id).or_default();
        lessons.horizon.learn(record, lessons.speed.get());
        lessons.speed.learn(record);
        lessons.pace.learn(record);
        self.learner.fleet_pace.learn(record);
        self.estimate_again(state.estimate, state.id, now);
    }

    /// Takes in what the agent has read from an engine.
    pub fn note_engine(&mut self, replica: ReplicaId, report: &EngineReport, now: Millis) {
        let Some(state) = self.replicas.find(replica) else { return };
        if let Some((prompts, hits)) = report.prompt_tokens_total.zip(report.hit_tokens_total) {
            self.learner.replicas.entry(replica).or_default().horizon.count(prompts, hits);
        }
        let EngineReport { gpu_tokens, still_ms, tokens_per_waiting, .. } = *report;
        let estimate =
            ReplicaEstimate { gpu_tokens, still_ms, tokens_per_waiting, ..state.estimate };
        self.estimate_again(estimate, replica, now);
        if let Some(state) = self.replicas.admit_mut(replica, now) {
            state.note_stillness(now);
        }
    }

    fn estimate_again(&mut self, known: ReplicaEstimate, replica: ReplicaId, now: Millis) {
        let lessons = self.learner.replicas.entry(replica).or_default();
        let Some(state) = self.replicas.admit_mut(replica, now) else { return };
        state.set_estimate(ReplicaEstimate {
            horizon_tokens: lessons.horizon.estimate(state.cache.reported_or_assumed()),
            prefill_speed: lessons.speed.get(),
            ms_per_token: lessons.pace.get().or(self.learner.fleet_pace.get()),
            ..known
        });
    }

    /// What this router has learned, for all who place requests: `gateways` of them.
    pub fn estimates(&mut self, gateways: u32) -> Estimates {
        self.gateways = gateways;
        let members = self.replicas.iter().filter(|state| state.is_member());
        let replicas =
            members.map(|state| ReplicaEstimate { replica: Some(state.id), ..state.estimate });
        let pools = self.pool_estimates.values().copied().collect();
        Estimates { gateways, replicas: replicas.collect(), pools }
    }

    /// Takes in what another router has learned.
    pub fn set_estimates(&mut self, estimates: &Estimates, now: Millis) {
        self.gateways = estimates.gateways;
        for estimate in &estimates.replicas {
            if let Some(state) = estimate.replica.and_then(|id| self.replicas.admit_mut(id, now)) {
                state.set_estimate(*estimate);
                state.note_stillness(now);
            }
        }
        let is_sane = |pool: &&PoolEstimate| {
            (0.01..=1.0).contains(&pool.tokens_per_byte) && (0.0..=1.0).contains(&pool.return_share)
        };
        let pools = estimates.pools.iter().filter(is_sane);
        self.pool_estimates = pools.map(|estimate| (estimate.pool, *estimate)).collect();
    }

    /// How many tokens a replica's cache has been seen to keep, if not the size that it reports.
    pub fn learned_cache_tokens(&self, replica: ReplicaId) -> Option<u64> {
        self.replicas.find(replica)?.estimate.horizon_tokens
    }
}
