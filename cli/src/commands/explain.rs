//! `warmroute explain`

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use warmroute_agent::decisions::{Entry, Explanation, read_log};
use warmroute_core::decision::Decision;

use crate::client::AdminFlags;
use crate::output::{self, Screen, duration, inert, known, percent, target, word};

/// Gateways send records in batches, so one can arrive just after its reply has ended.
const ATTEMPTS: u32 = 10;
const ATTEMPT_PERIOD: Duration = Duration::from_millis(200);
/// The end of the year 9999, past which a time cannot be printed.
const LAST_UNIX_MS: u64 = 253_402_300_799_000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The request's x-request-id; if several requests had it, the latest is shown
    request_id: String,
    #[command(flatten)]
    admin: AdminFlags,
    /// Look in this decision log instead of asking the agent
    #[arg(long, value_name = "FILE", conflicts_with_all = ["admin", "config"])]
    decisions: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let entry = match &args.decisions {
        Some(file) => from_file(file, &args.request_id)?,
        None => from_agent(&args.admin, &args.request_id).await?,
    };
    let explanation = Explanation::from(entry);
    if args.json {
        output::print_json(&explanation)?
    } else {
        render(&explanation).print()?
    }
    Ok(())
}

async fn from_agent(flags: &AdminFlags, id: &str) -> anyhow::Result<Entry> {
    let admin = flags.connect().await?;
    for _ in 0..ATTEMPTS {
        let query = [("request_id", id), ("limit", "1")];
        if let Some(entry) = admin.get::<Vec<Entry>>("/api/decisions", &query).await?.pop() {
            return Ok(entry);
        }
        tokio::time::sleep(ATTEMPT_PERIOD).await;
    }
    anyhow::bail!(
        "the agent has no record of request {}: it is still running, or too old (try --decisions FILE)",
        inert(id)
    )
}

fn from_file(path: &Path, id: &str) -> anyhow::Result<Entry> {
    let mut latest = None;
    let read = File::open(path).and_then(|file| {
        read_log(BufReader::new(file), |line| match line {
            Ok((_, entry)) if entry.record.request_id == id => latest = Some(entry),
            _ => {}
        })
    });
    read.with_context(|| format!("cannot read {}", path.display()))?;
    latest.with_context(|| format!("{} has no record of request {}", path.display(), inert(id)))
}

fn render(explanation: &Explanation) -> Screen {
    let record = &explanation.entry.record;
    let (decision, usage) = (&record.decision, record.usage);
    let at = UNIX_EPOCH + Duration::from_millis(record.at_unix_ms.min(LAST_UNIX_MS));
    let served = record.served.as_ref();
    let status = record.status.map_or("none: the client left".to_owned(), |code| code.to_string());
    let facts = [
        ("Request", record.request_id.clone()),
        ("Session", known(record.session_id.as_ref())),
        (
            "Decided",
            format!("{} by {}", humantime::format_rfc3339_millis(at), explanation.entry.gateway),
        ),
        ("Reason", word(decision.reason)),
        (
            "Telemetry",
            format!("{}, age {}", word(decision.freshness), duration(decision.telemetry_age_ms)),
        ),
        (
            "Served by",
            known(served.map(|s| format!("{} ({}, ref {})", s.endpoint, s.engine, s.backend_ref))),
        ),
        (
            "Prompt tokens",
            format!("{} estimated, {} actual", decision.prompt_tokens, known(usage.prompt_tokens)),
        ),
        (
            "Cached tokens",
            format!(
                "{} predicted, {} actual",
                known(explanation.predicted_cached_tokens),
                known(usage.cached_tokens)
            ),
        ),
        ("Status", status),
        (
            "Time",
            format!(
                "first token {}, end {}",
                duration(record.ttft_ms),
                duration(Some(record.duration_ms))
            ),
        ),
    ];
    let mut screen = Screen::default();
    screen.line(&explanation.summary);
    screen.line("");
    screen.table(&[], facts.map(|(name, value)| vec![name.to_owned(), value]));
    if !decision.candidates.is_empty() {
        screen.line("");
        render_candidates(&mut screen, decision, explanation);
    }
    for excluded in &decision.excluded {
        let unnamed = (excluded.count as usize).saturating_sub(excluded.endpoints.len());
        let more = if unnamed > 0 { format!(" and {unnamed} more") } else { String::new() };
        screen.line(format!(
            "Excluded ({}): {}{more}",
            word(excluded.why),
            excluded.endpoints.join(", ")
        ));
    }
    screen
}

fn render_candidates(screen: &mut Screen, decision: &Decision, explanation: &Explanation) {
    let (shown, all) = (decision.candidates.len(), decision.candidate_count);
    screen.line(format!("The cheapest {shown} of {all} candidates, costed in tokens of prefill:"));
    let header = [
        "REPLICA",
        "ENGINE",
        "TELEMETRY",
        "CONFIDENCE",
        "CACHED",
        "REQUESTS",
        "KV",
        "COST",
        "MADE OF",
    ];
    let rows = decision.candidates.iter().zip(&explanation.terms).map(|(candidate, terms)| {
        let terms = serde_json::to_value(terms).unwrap_or_default();
        let parts = terms.as_object().into_iter().flatten().filter_map(|(name, cost)| {
            cost.as_f64().filter(|cost| *cost >= 0.5).map(|cost| format!("{name} {cost:.0}"))
        });
        vec![
            target(&candidate.endpoint, candidate.rank),
            candidate.engine.clone(),
            format!("{} {}", word(candidate.freshness), duration(candidate.telemetry_age_ms)),
            format!("{:.2}", candidate.confidence),
            candidate.cached_tokens.to_string(),
            format!("{:.1}", candidate.inputs.requests),
            percent(candidate.inputs.kv_usage),
            format!("{:.0}", candidate.cost),
            parts.collect::<Vec<_>>().join(" + "),
        ]
    });
    screen.table(&header, rows);
}
