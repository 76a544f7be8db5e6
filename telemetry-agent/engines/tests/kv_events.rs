//! The event subscriber against a real libzmq publisher. `make test-probe` runs these.

use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::{Instant, sleep, timeout};
use warmroute_config::{Backend, KvEvents, Source};
use warmroute_engines::Scraper;
use warmroute_engines::kv_events::{Budget, KvIndex, Origin};

const DEADLINE: Duration = Duration::from_secs(60);
const BLOCK: u32 = 4;

struct Publisher {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
    options: Value,
}

impl Publisher {
    async fn start(options: Value) -> Self {
        Self::try_start(options).await.expect("the publisher starts")
    }

    /// `None` if its port is taken.
    async fn try_start(mut options: Value) -> Option<Self> {
        let python =
            std::env::var("PROBE_PYTHON").expect("PROBE_PYTHON is set by `make test-probe`");
        let mut process = Command::new(python)
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kv_publisher.py"))
            .arg(options.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut answers = BufReader::new(process.stdout.take().unwrap()).lines();
        let ports: [u16; 2] = serde_json::from_str(&answers.next_line().await.unwrap()?).unwrap();
        options["port"] = ports[0].into();
        options["replay_port"] = ports[1].into();
        Some(Self { process, answers, options })
    }

    async fn send(&mut self, command: Value) {
        let input = self.process.stdin.as_mut().unwrap();
        input.write_all(format!("{command}\n").as_bytes()).await.unwrap();
        timeout(DEADLINE, self.answers.next_line()).await.unwrap().unwrap().unwrap();
    }

    async fn publish(&mut self, event: Value) {
        self.send(json!({"events": [event]})).await;
    }

    async fn await_subscriber(&mut self) {
        self.send(json!({"await_subscriber": true})).await;
    }

    /// Kills it, and gives the options that start another on the same ports.
    async fn kill(mut self) -> Value {
        self.process.kill().await.unwrap();
        self.options
    }

    fn port(&self, name: &str) -> u16 {
        self.options[name].as_u64().unwrap() as u16
    }
}

struct Subscriber {
    index: Arc<KvIndex>,
    cleared: Arc<Mutex<Vec<u32>>>,
}

impl Subscriber {
    async fn join(publisher: &mut Publisher, replay: bool, ranks: &'static [u32]) -> Self {
        let cleared = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&cleared);
        let index = Arc::new(KvIndex::new(Budget::new(1 << 16), move |rank| {
            log.lock().unwrap().push(rank)
        }));
        let numbered = publisher.options["numbered"] != false;
        // The publisher is the first rank's, and the config names rank 0's ports.
        let offset = ranks.first().map_or(0, |&rank| rank as u16);
        let source = KvEvents::Zmq {
            host: None,
            port: publisher.port("port") - offset,
            replay_port: replay.then(|| publisher.port("replay_port") - offset),
            topic: if numbered { "kv" } else { "" }.to_owned(),
        };
        // The client is only for events over HTTP, so nothing is sent to this address.
        let (ip, port) = (Ipv4Addr::LOCALHOST.into(), publisher.port("port"));
        let backend = Backend::new("replica", Source::Host { host: "127.0.0.1".into(), port });
        let scraper = Scraper::new(&backend, (ip, port).into(), DEADLINE);
        let follower = Arc::clone(&index);
        tokio::spawn(async move {
            let (client, base_url) = (scraper.client().unwrap(), scraper.base_url());
            follower.follow(&source, Origin { ip, ranks, client, base_url }).await;
        });
        publisher.await_subscriber().await;
        Self { index, cleared }
    }

    /// Blocks of prompt `name` on the GPU and in any tier, and whether the index is exact.
    fn blocks(&self, rank: Option<u32>, name: u32) -> Option<(u32, u32, bool)> {
        let prompt: Vec<_> = (0..=8 * BLOCK).map(|position| name * 100 + position).collect();
        let reuse = self.index.reuse(rank, &prompt)?;
        Some((reuse.gpu_tokens / BLOCK, reuse.disk_tokens / BLOCK, reuse.exact))
    }

    async fn reaches(&self, rank: Option<u32>, name: u32, expected: Option<(u32, u32, bool)>) {
        let deadline = Instant::now() + DEADLINE;
        while self.blocks(rank, name) != expected {
            assert!(Instant::now() < deadline, "{:?} is not {expected:?}", self.blocks(rank, name));
            sleep(Duration::from_millis(10)).await;
        }
    }

    fn clearings(&self) -> Vec<u32> {
        self.cleared.lock().unwrap().clone()
    }
}

/// Negative, as half of SGLang's are.
fn block_id(name: u32, block: u32) -> i64 {
    i64::MIN + i64::from(name * 100 + block)
}

fn stored(name: u32, blocks: std::ops::Range<u32>, medium: &str) -> Value {
    let tokens = blocks.start * BLOCK..blocks.end * BLOCK;
    json!({
        "type": "BlockStored",
        "block_hashes": blocks.clone().map(|block| block_id(name, block)).collect::<Vec<_>>(),
        "parent_block_hash": blocks.start.checked_sub(1).map(|parent| block_id(name, parent)),
        "token_ids": tokens.map(|position| name * 100 + position).collect::<Vec<_>>(),
        "block_size": BLOCK,
        "lora_id": null,
        "medium": medium,
    })
}

fn removed(name: u32, block: u32) -> Value {
    json!({"type": "BlockRemoved", "block_hashes": [block_id(name, block)], "medium": "GPU"})
}

fn cleared() -> Value {
    json!({"type": "AllBlocksCleared"})
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn stores_evictions_tiers_and_clearings_arrive_in_every_format() {
    for options in [json!({}), json!({"maps": true}), json!({"numbered": false})] {
        let mut publisher = Publisher::start(options).await;
        let subscriber = Subscriber::join(&mut publisher, false, &[]).await;
        assert_eq!(subscriber.blocks(None, 1), None, "nothing is known before the first batch");

        publisher.publish(stored(1, 0..3, "GPU")).await;
        publisher.publish(stored(1, 3..5, "GPU")).await;
        subscriber.reaches(None, 1, Some((5, 5, true))).await;
        publisher
            .send(json!({"events": [stored(1, 2..3, "CPU"), removed(1, 2), removed(1, 4)]}))
            .await;
        subscriber.reaches(None, 1, Some((2, 4, true))).await;
        assert!(subscriber.clearings().is_empty());

        publisher.publish(cleared()).await;
        subscriber.reaches(None, 1, Some((0, 0, true))).await;
        assert_eq!(subscriber.clearings(), [0]);
    }
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_late_start_and_a_gap_are_mended_by_replay() {
    for maps in [false, true] {
        let mut publisher = Publisher::start(json!({"maps": maps})).await;
        publisher.publish(cleared()).await;
        // More than libzmq queues for one peer.
        for _ in 0..1_500 {
            publisher.publish(stored(3, 0..1, "GPU")).await;
        }
        publisher.publish(stored(1, 0..4, "GPU")).await;
        let subscriber = Subscriber::join(&mut publisher, true, &[]).await;
        subscriber.reaches(None, 1, Some((4, 4, true))).await;

        publisher.send(json!({"events": [removed(1, 2)], "drop": true})).await;
        publisher.publish(stored(2, 0..1, "GPU")).await;
        subscriber.reaches(None, 2, Some((1, 1, true))).await;
        assert_eq!(subscriber.blocks(None, 1), Some((2, 2, true)));
        assert!(subscriber.clearings().is_empty(), "a clearing from before it joined is no news");
    }
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_replay_that_breaks_off_is_asked_for_the_rest() {
    let mut publisher = Publisher::start(json!({"replay_limit": 3})).await;
    for block in 0..4 {
        publisher.publish(stored(1, block..block + 1, "GPU")).await;
    }
    let subscriber = Subscriber::join(&mut publisher, true, &[]).await;
    subscriber.reaches(None, 1, Some((4, 4, true))).await;
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_replay_that_never_ends_lowers_trust() {
    let mut publisher = Publisher::start(json!({"replay_limit": 1})).await;
    publisher.publish(stored(1, 0..4, "GPU")).await;
    let subscriber = Subscriber::join(&mut publisher, true, &[]).await;
    publisher.publish(stored(2, 0..2, "GPU")).await;
    subscriber.reaches(None, 2, Some((2, 2, false))).await;
    assert_eq!(subscriber.blocks(None, 1), Some((0, 0, false)));
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_lost_last_batch_is_found_on_a_quiet_stream() {
    let mut publisher = Publisher::start(json!({})).await;
    let subscriber = Subscriber::join(&mut publisher, true, &[]).await;
    subscriber.reaches(None, 1, Some((0, 0, true))).await;
    publisher.send(json!({"events": [stored(1, 0..4, "GPU")], "drop": true})).await;
    subscriber.reaches(None, 1, Some((4, 4, true))).await;
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_loss_that_cannot_be_mended_lowers_trust_and_invents_no_hit() {
    let lost_eviction = json!({"events": [removed(1, 0)], "drop": true, "forget": true});
    let malformed = json!({"events": [{"type": "BlockRemoved", "block_hashes": 7}]});
    for (replay, loss) in [(false, &lost_eviction), (true, &lost_eviction), (true, &malformed)] {
        let mut publisher = Publisher::start(json!({})).await;
        let subscriber = Subscriber::join(&mut publisher, replay, &[]).await;
        publisher.publish(stored(1, 0..4, "GPU")).await;
        subscriber.reaches(None, 1, Some((4, 4, true))).await;

        publisher.send(loss.clone()).await;
        publisher.publish(stored(2, 0..2, "GPU")).await;
        subscriber.reaches(None, 2, Some((2, 2, false))).await;
        assert_eq!(subscriber.blocks(None, 1), Some((0, 0, false)));
        assert!(subscriber.clearings().is_empty());

        publisher.publish(cleared()).await;
        subscriber.reaches(None, 2, Some((0, 0, true))).await;
    }
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_restart_empties_the_index_and_is_announced() {
    for replay in [false, true] {
        let mut publisher = Publisher::start(json!({})).await;
        let subscriber = Subscriber::join(&mut publisher, replay, &[]).await;
        publisher.publish(stored(1, 0..4, "GPU")).await;
        subscriber.reaches(None, 1, Some((4, 4, true))).await;

        let options = publisher.kill().await;
        subscriber.reaches(None, 1, None).await;
        let mut publisher = Publisher::start(options).await;
        publisher.await_subscriber().await;
        publisher.publish(stored(2, 0..2, "GPU")).await;
        subscriber.reaches(None, 2, Some((2, 2, true))).await;
        assert_eq!(subscriber.blocks(None, 1), Some((0, 0, true)));
        assert_eq!(subscriber.clearings(), [0]);
    }
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_restart_that_closed_no_connection_is_found_on_a_quiet_stream() {
    let mut publisher = Publisher::start(json!({})).await;
    let subscriber = Subscriber::join(&mut publisher, true, &[]).await;
    publisher.publish(stored(1, 0..4, "GPU")).await;
    subscriber.reaches(None, 1, Some((4, 4, true))).await;

    publisher.send(json!({"restart": true})).await;
    publisher.await_subscriber().await;
    subscriber.reaches(None, 1, Some((0, 0, true))).await;
    assert_eq!(subscriber.clearings(), [0]);
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_restart_seen_by_a_scrape_ends_only_the_connections_from_before_it() {
    let mut publisher = Publisher::start(json!({})).await;
    let before_joining = Instant::now();
    let subscriber = Subscriber::join(&mut publisher, false, &[]).await;
    publisher.publish(stored(1, 0..2, "GPU")).await;
    subscriber.reaches(None, 1, Some((2, 2, true))).await;

    subscriber.index.note_restart(before_joining);
    publisher.publish(stored(1, 2..4, "GPU")).await;
    subscriber.reaches(None, 1, Some((4, 4, true))).await;

    subscriber.index.note_restart(Instant::now());
    publisher.send(json!({"restart": true})).await;
    publisher.await_subscriber().await;
    assert_eq!(subscriber.blocks(None, 1), None);
    publisher.publish(stored(2, 0..2, "GPU")).await;
    subscriber.reaches(None, 2, Some((2, 2, true))).await;
    assert_eq!(subscriber.blocks(None, 1), Some((0, 0, true)));
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_restart_whose_numbers_happen_to_follow_on_keeps_no_old_block() {
    for replay in [false, true] {
        let mut publisher = Publisher::start(json!({})).await;
        let subscriber = Subscriber::join(&mut publisher, replay, &[]).await;
        publisher.publish(stored(1, 0..4, "GPU")).await;
        subscriber.reaches(None, 1, Some((4, 4, true))).await;

        let mut publisher = Publisher::start(publisher.kill().await).await;
        publisher.send(json!({"events": [stored(3, 0..1, "GPU")], "drop": true})).await;
        publisher.await_subscriber().await;
        publisher.publish(stored(2, 0..2, "GPU")).await;
        subscriber.reaches(None, 2, Some((2, 2, replay))).await;
        assert_eq!(subscriber.blocks(None, 1), Some((0, 0, replay)));
    }
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn each_rank_has_the_next_port_and_a_cache_of_its_own() {
    let (mut first, mut second) = loop {
        let first = Publisher::start(json!({})).await;
        let Some(port) = first.port("port").checked_add(1) else { continue };
        if TcpListener::bind(("127.0.0.1", port)).is_ok()
            && let Some(second) = Publisher::try_start(json!({"port": port})).await
        {
            break (first, second);
        }
    };
    let subscriber = Subscriber::join(&mut first, false, &[0, 1]).await;
    second.await_subscriber().await;
    first.publish(stored(1, 0..4, "GPU")).await;
    second.publish(stored(1, 0..1, "GPU")).await;
    subscriber.reaches(Some(0), 1, Some((4, 4, true))).await;
    subscriber.reaches(Some(1), 1, Some((1, 1, true))).await;
    assert_eq!(subscriber.blocks(None, 1), Some((1, 1, true)));

    second.publish(cleared()).await;
    subscriber.reaches(Some(1), 1, Some((0, 0, true))).await;
    assert_eq!(subscriber.blocks(Some(0), 1), Some((4, 4, true)));
    assert_eq!(subscriber.clearings(), [1]);
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn a_rank_adds_its_own_number_to_the_ports_where_lower_ranks_are_elsewhere() {
    let mut publisher = Publisher::start(json!({})).await;
    publisher.publish(stored(1, 0..4, "GPU")).await;
    let subscriber = Subscriber::join(&mut publisher, true, &[2]).await;
    subscriber.reaches(Some(2), 1, Some((4, 4, true))).await;
}

#[tokio::test]
#[ignore = "needs pyzmq: make test-probe"]
async fn ranks_that_share_an_unnumbered_stream_are_told_apart_by_the_payload() {
    let mut publisher = Publisher::start(json!({"numbered": false})).await;
    let subscriber = Subscriber::join(&mut publisher, false, &[]).await;
    publisher.send(json!({"events": [stored(1, 0..4, "GPU")], "rank": 0})).await;
    publisher.send(json!({"events": [stored(1, 0..2, "GPU"), removed(1, 1)], "rank": 1})).await;
    subscriber.reaches(Some(1), 1, Some((1, 1, true))).await;
    assert_eq!(subscriber.blocks(Some(0), 1), Some((4, 4, true)));
}
