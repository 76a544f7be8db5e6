//! Signs of progress, and the cache's tiers and totals.

use std::time::Duration;

use warmroute_engines::{Report, Scraper};
use warmroute_sim::engine::Costs;
use warmroute_sim::replica::{Kind, Replica, Reported, Spec, Worker, spawn};

use crate::scripted::Scripted;
use crate::{generate, report_where, scraper, scraper_with};

const PAUSE: Duration = Duration::from_millis(200);

fn is_still(report: &Report) -> bool {
    report.detail(None).still >= Some(PAUSE)
}

/// Scrapes before and after more steps than any engine takes to publish its figures.
async fn assert_moves(scraper: &mut Scraper, replica: &Replica) {
    for _ in 0..2 {
        scraper.scrape().await.unwrap();
        let steps = replica.counters().steps;
        while replica.counters().steps < steps + 20 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(scraper.scrape().await.unwrap().detail(None).still, Some(Duration::ZERO));
    }
}

#[tokio::test]
async fn a_long_prefill_and_a_long_reply_show_progress_and_a_frozen_worker_none() {
    for kind in [Kind::Vllm, Kind::VllmV0, Kind::Sglang, Kind::Triton, Kind::LlamaCpp] {
        for (prompt, tokens) in [("word".repeat(200_000), 1), ("hi".to_owned(), 200_000)] {
            println!("{kind:?}, {tokens} tokens out");
            let costs = Costs { chunk_tokens: 8, ..Costs::default() };
            let replica = spawn(Spec { kind, costs, ..Spec::default() }).unwrap();
            let mut scraper = scraper(&replica);
            let request = tokio::spawn(generate(&replica, &prompt, tokens));
            assert_moves(&mut scraper, &replica).await;

            replica.inject(|faults| faults.worker = Worker::Frozen);
            report_where(&mut scraper, is_still).await;
            replica.report(Reported { waiting: Some(9), ..Reported::default() });
            assert!(is_still(&scraper.scrape().await.unwrap()), "an arrival is no progress");
            request.abort();
        }
    }
}

#[tokio::test]
async fn figures_that_can_stand_still_during_a_reply_tell_nothing() {
    use Kind::*;
    for kind in [SglangOld, Atom, TrtllmPrometheus, TritonLlmapi, Plain] {
        let replica = spawn(Spec::quick(kind)).unwrap();
        generate(&replica, "hi", 2).await;
        assert_eq!(scraper(&replica).scrape().await.unwrap().detail(None).still, None, "{kind:?}");
    }
}

#[tokio::test]
async fn one_rank_can_stand_still_while_another_works() {
    let server = Scripted::vllm().await;
    let mut scraper = scraper_with(server.address, |_| {});
    let mut scrape = async |tokens: u32| {
        let ranks = [(0, 5), (1, tokens)].map(|(rank, tokens)| {
            format!(
                "vllm:kv_cache_usage_perc{{engine=\"{rank}\"}} 0.5\n\
                 vllm:generation_tokens_total{{engine=\"{rank}\"}} {tokens}\n"
            )
        });
        server.answer("/metrics", ranks.concat());
        scraper.scrape().await.unwrap()
    };
    scrape(1).await;
    let report = scrape(2).await;
    let moved = [Some(0), Some(1), None].map(|rank| report.detail(rank).still.unwrap().is_zero());
    assert_eq!(moved, [false, true, true]);
}

#[tokio::test]
async fn hits_are_counted_in_tokens_over_all_tiers() {
    let costs = Costs {
        kv_tokens: 1_600,
        second_tier_tokens: 6_400,
        reports_second_tier: true,
        ..Costs::default()
    };
    for kind in [Kind::Vllm, Kind::Sglang, Kind::Atom, Kind::TrtllmPrometheus] {
        println!("{kind:?}");
        let replica = spawn(Spec { costs, ..Spec::quick(kind) }).unwrap();
        for word in ["aaaa", "bbbb", "aaaa"] {
            generate(&replica, &word.repeat(1_200), 1).await;
        }
        let truth = replica.counters();
        assert!(truth.second_tier_tokens > 0);
        let found =
            |report: &Report| report.detail(None).hit_tokens_total == Some(truth.cached_tokens);
        let detail = report_where(&mut scraper(&replica), found).await.detail(None);
        let looked_up = detail.prompt_tokens_total.unwrap();
        assert!(looked_up.abs_diff(truth.prompt_tokens) < costs.block_tokens.into());
        let reports_it = matches!(kind, Kind::Vllm | Kind::Sglang);
        assert_eq!(detail.host_cache_tokens, reports_it.then_some(6_400));
    }
}
