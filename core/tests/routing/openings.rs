//! Which shared prefixes spread over an idle fleet, when requests come one at a time.

#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::bench::*;

/// Serves one turn of a chat whose messages all have `bytes` bytes.
fn serve_turn(bench: &mut Bench, system: &str, chat: u64, turn: u64, bytes: usize) -> usize {
    let said: Vec<_> = (0..=2 * turn).map(|at| text(1_000 * (chat + 1) + at, bytes)).collect();
    let messages: Vec<_> = [system].into_iter().chain(said.iter().map(String::as_str)).collect();
    bench.wait(10);
    bench.observe((0..4).map(idle));
    bench.serve(&chat_with("m", &messages))
}

#[test]
fn chats_under_one_system_prompt_spread_and_each_stays_put() {
    for (system_bytes, bytes) in [(1_000, 20), (8_000, 20), (2_000, 600), (8_000, 600)] {
        for interleaved in [false, true] {
            let (mut bench, system) = (Bench::new(4), text(0, system_bytes));
            let mut homes = vec![Vec::new(); 40];
            for at in 0..200 {
                let (chat, turn) = if interleaved { (at % 40, at / 40) } else { (at / 5, at % 5) };
                homes[chat as usize].push(serve_turn(&mut bench, &system, chat, turn, bytes));
            }
            let shares = [0, 1, 2, 3].map(|at| homes.iter().filter(|chat| chat[0] == at).count());
            let turns = homes.iter().flat_map(|chat| chat.windows(2));
            let moves = turns.filter(|pair| pair[0] != pair[1]).count();
            let case = format!("{system_bytes} {bytes} {interleaved}: {shares:?}, {moves} moves");
            assert!(shares.iter().all(|share| (4..=20).contains(share)) && moves <= 16, "{case}");
        }
    }
}

#[test]
fn one_chat_a_repeated_prompt_and_ten_questions_on_one_text_each_stay_on_one_replica() {
    // Each gives the chat and the turn of its nth request.
    type Order = fn(u64) -> (u64, u64);
    let cases: [(u64, Order); 3] = [(40, |n| (0, n)), (40, |_| (0, 0)), (10, |n| (n, 0))];
    for (case, (requests, order)) in cases.into_iter().enumerate() {
        for bytes in [20, 600] {
            let (mut bench, system) = (Bench::new(4), text(0, 8_000));
            let serve = |(chat, turn)| serve_turn(&mut bench, &system, chat, turn, bytes);
            let homes: Vec<_> = (0..requests).map(order).map(serve).collect();
            assert!(homes.iter().all(|home| *home == homes[0]), "{case} {bytes}: {homes:?}");
        }
    }
}
