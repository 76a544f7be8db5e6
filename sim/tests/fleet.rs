//! The virtual fleet, and the policy on it. Virtual time makes every figure here repeatable.

use clap::ValueEnum;
use warmroute_core::settings::Weights;
use warmroute_sim::engine::Costs;
use warmroute_sim::fleet::{Rule, VirtualFleet};
use warmroute_sim::plot::plot;
use warmroute_sim::summary::Summary;
use warmroute_sim::sweep::Sweep;
use warmroute_sim::workload::Pattern;

fn fleet(pattern: Pattern, requests: usize, replicas: usize) -> VirtualFleet {
    VirtualFleet::new(pattern.generate(requests, replicas, 1), Costs::default())
}

fn run(fleet: &VirtualFleet, rule: Rule, load: f64) -> Summary {
    fleet.run(rule, load * fleet.workload().capacity(fleet.costs()), Weights::default(), 1)
}

#[test]
fn every_rule_serves_every_request_and_repeats_exactly() {
    let fleet = fleet(Pattern::OutsideTraffic, 100, 3);
    let routed = fleet.workload().requests.iter().filter(|r| r.bypass.is_none()).count();
    assert!(routed < 100);
    for &rule in Rule::value_variants() {
        let summary = run(&fleet, rule, 0.5);
        assert_eq!((summary.served, summary.failed), (routed, 0), "{rule:?}");
        assert_eq!(summary, run(&fleet, rule, 0.5), "{rule:?}");
    }
}

#[test]
fn an_idle_fleet_gives_the_no_queue_time() {
    let fleet = fleet(Pattern::NoReuse, 50, 8);
    let expected = fleet.workload().no_queue_ttft(fleet.costs());
    let measured = run(&fleet, Rule::RoundRobin, 0.001).ttft_mean_seconds;
    assert!((measured / expected - 1.0).abs() < 1e-3, "{measured} against {expected}");
}

#[test]
fn a_request_too_long_for_the_cache_fails_and_its_chat_goes_on() {
    let workload = Pattern::Chat.generate(60, 2, 1);
    let fit = workload.requests.iter().filter(|r| r.prompt_tokens() + r.output_tokens <= 4_096);
    let fit = fit.count();
    assert!((1..60).contains(&fit));
    let fleet = VirtualFleet::new(workload, Costs { kv_tokens: 4_096, ..Costs::default() });
    for &rule in Rule::value_variants() {
        let summary = run(&fleet, rule, 0.1);
        assert_eq!((summary.served, summary.failed), (fit, 60 - fit), "{rule:?}");
    }
}

#[test]
fn every_cache_aware_rule_gets_affinity() {
    let fleet = fleet(Pattern::Chat, 300, 4);
    let blind = run(&fleet, Rule::RoundRobin, 0.3).cache_hit_rate;
    for &rule in Rule::value_variants() {
        let aware = !matches!(rule, Rule::RoundRobin | Rule::LeastRequest);
        assert_eq!(run(&fleet, rule, 0.3).cache_hit_rate > blind + 0.1, aware, "{rule:?}");
    }
}

#[test]
fn a_hot_prompt_spreads_before_queues_build() {
    let fleet = fleet(Pattern::HotPrompt, 600, 4);
    let (ours, even) = (run(&fleet, Rule::Warmroute, 0.6), run(&fleet, Rule::RoundRobin, 0.6));
    assert!(ours.ttft_mean_seconds < 1.1 * even.ttft_mean_seconds, "{ours:?} {even:?}");
    assert!(ours.e2e_mean_seconds < 1.05 * even.e2e_mean_seconds, "{ours:?} {even:?}");
}

/// Copying each document that has a question in flight fills the caches, and then nothing hits.
#[test]
fn a_document_with_few_readers_is_not_copied() {
    let fleet = fleet(Pattern::Documents, 1_500, 8);
    let (ours, sticky) = (run(&fleet, Rule::Warmroute, 0.7), run(&fleet, Rule::LlmdSticky, 0.7));
    assert!(ours.cache_hit_rate > sticky.cache_hit_rate - 0.03, "{ours:?} {sticky:?}");
    assert!(ours.ttft_mean_seconds < 1.03 * sticky.ttft_mean_seconds, "{ours:?} {sticky:?}");
}

#[test]
fn a_sweep_has_a_row_and_a_plotted_point_for_each_rule_and_rate() {
    let fleet = fleet(Pattern::Chat, 40, 2);
    let rules = vec![Rule::Warmroute, Rule::RoundRobin];
    for rates in [vec![2.0], vec![1.0, 5.0, 9.0]] {
        let sweep = Sweep { rules: rules.clone(), rates, weights: Weights::default(), seed: 1 };
        let mut curves = sweep.run(&fleet, || {});
        let points = 2 * sweep.rates.len();
        assert_eq!(curves.table().lines().count(), 2 + points);
        assert_eq!(curves.points[1].summary, fleet.run(rules[1], sweep.rates[0], sweep.weights, 1));
        curves.workload = "<b>".to_owned();
        let svg = plot(&curves);
        assert_eq!(svg.matches("<circle").count(), points);
        assert!(!["NaN", "inf", "<b>"].iter().any(|bad| svg.contains(bad)), "{svg}");
    }
}
