//! The engine model, against times and counts worked out by hand.

use warmroute_sim::engine::{BlockEvent, Costs, Engine, Job, Tier, Token, chain_blocks};

fn job(id: u64, text: u64, prompt_tokens: u32, output_tokens: u32) -> Job {
    let blocks = chain_blocks(text, &vec![0; prompt_tokens as usize], 16);
    Job { id, blocks, prompt_tokens, output_tokens }
}

/// Runs until idle, giving each token with its time in seconds.
fn drain(engine: &mut Engine) -> Vec<(f64, Token)> {
    let (mut now, mut tokens) = (0.0, Vec::new());
    while let Some(step) = engine.begin_step() {
        now += step.as_secs_f64();
        engine.end_step(|token| tokens.push((now, token)));
    }
    tokens
}

fn cached_tokens(engine: &mut Engine, job: Job) -> u32 {
    engine.submit(job).unwrap();
    drain(engine)[0].1.cached_tokens
}

fn small(kv_tokens: u64) -> Engine {
    Engine::new(Costs { kv_tokens, ..Costs::default() })
}

#[test]
fn a_long_prompt_is_prefilled_in_chunks() {
    let mut engine = Engine::new(Costs::default());
    engine.submit(job(1, 1, 6_000, 2)).unwrap();
    let tokens = drain(&mut engine);
    let first = 0.5 + 2.0 * 0.012 + (4_096.0 + 6_000.0) * 40e-9;
    assert!((tokens[0].0 - first).abs() < 1e-6);
    assert!((tokens[1].0 - first - 0.012 - 6_001.0 * 40e-9).abs() < 1e-6);
    assert_eq!((tokens[0].1.last, tokens[1].1.last, engine.counters().steps), (false, true, 3));
}

#[test]
fn a_repeated_prompt_recomputes_only_its_last_block() {
    let mut engine = Engine::new(Costs::default());
    assert_eq!(cached_tokens(&mut engine, job(1, 1, 160, 1)), 0);
    assert_eq!(cached_tokens(&mut engine, job(2, 1, 160, 1)), 144);
    assert_eq!(cached_tokens(&mut engine, job(3, 1, 500, 1)), 160);
    assert_eq!(cached_tokens(&mut engine, job(4, 2, 160, 1)), 0);
    engine.clear_cache();
    assert_eq!(cached_tokens(&mut engine, job(5, 1, 160, 1)), 0);
}

#[test]
fn eviction_takes_the_tail_of_the_oldest_prompt() {
    let mut engine = small(320);
    cached_tokens(&mut engine, job(1, 1, 160, 1));
    cached_tokens(&mut engine, job(2, 2, 224, 1));
    assert_eq!(cached_tokens(&mut engine, job(3, 1, 160, 1)), 80);
}

#[test]
fn a_request_waits_for_kv_space_and_an_abort_frees_it() {
    let mut engine = small(320);
    assert!(engine.submit(job(0, 1, 320, 1)).is_err());
    engine.submit(job(1, 1, 160, 80)).unwrap();
    engine.submit(job(2, 2, 160, 1)).unwrap();
    engine.begin_step();
    assert_eq!((engine.running(), engine.waiting(), engine.kv_usage()), (1, 1, 0.75));
    assert!(engine.abort(1) && !engine.abort(1));
    engine.end_step(|token| panic!("{token:?} came after the abort"));
    assert_eq!(drain(&mut engine)[0].1.job, 2);
    assert_eq!(engine.kv_usage(), 0.0);
}

#[test]
fn evicted_blocks_return_from_the_second_tier() {
    let mut engine =
        Engine::new(Costs { kv_tokens: 48, second_tier_tokens: 160, ..Costs::default() });
    engine.record_events();
    let hashes = job(1, 1, 32, 1).blocks;
    cached_tokens(&mut engine, job(1, 1, 32, 1));
    let stored =
        BlockEvent::Stored { job: 1, first_block: 0, parent: None, hashes: hashes.clone() };
    assert_eq!(engine.take_events(), [stored]);
    cached_tokens(&mut engine, job(2, 2, 32, 1));
    let moved = [BlockEvent::Offloaded(hashes[1]), BlockEvent::Removed(Tier::Gpu, hashes[1])];
    assert_eq!(engine.take_events()[..2], moved);
    assert_eq!(cached_tokens(&mut engine, job(3, 1, 40, 1)), 32);
    assert_eq!(engine.counters().second_tier_tokens, 32);
}
