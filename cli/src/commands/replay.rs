//! `warmroute replay`

use std::path::PathBuf;

use anyhow::{Context, ensure};
use warmroute_agent::decisions::{Replay, ShadowTrial, open_log, replay};

use crate::output::{self, Screen, percent};

/// The most differences or skipped lines to print as text.
const SHOWN: usize = 50;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A log written with --decisions; it may be gzipped, as FILE.gz
    file: PathBuf,
    /// Pick with this config's weights instead of the recorded ones
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let config = args.config.as_deref().map(warmroute_config::load_partial).transpose()?;
    let weights = config.map(|config| config.routing.weights);
    let name = args.file.display();
    let found = open_log(&args.file)
        .and_then(|log| replay(log, weights.as_ref()))
        .with_context(|| format!("cannot read {name}"))?;
    if args.json {
        output::print_json(&found)?
    } else {
        render(&found).print()?
    }
    ensure!(
        found.newer == 0,
        "a later release made {} of these records, with policy version {}. This one knows \
         versions up to {}, so it did not replay them: use the later release",
        found.newer,
        found.newest_policy_version,
        found.known_policy_version,
    );
    let records = found.replayed + found.without_pick;
    ensure!(records > 0 || found.skipped == 0, "{name} is not a decision log");
    // Other weights are meant to pick otherwise.
    ensure!(weights.is_some() || found.different == 0, "the replay differs from the record");
    Ok(())
}

fn render(found: &Replay) -> Screen {
    let mut screen = Screen::default();
    for skipped in found.skipped_lines.iter().take(SHOWN) {
        screen.line(format!("Skipped line {}: {}", skipped.line, skipped.why));
    }
    if found.different > 0 {
        let rows = found.differences.iter().take(SHOWN).map(|d| {
            vec![d.line.to_string(), d.request_id.clone(), d.recorded.clone(), d.replayed.clone()]
        });
        screen.table(&["LINE", "REQUEST", "RECORDED", "REPLAYED"], rows);
    }
    if found.different.max(found.skipped) > SHOWN as u64 {
        screen.line(format!("Only the first {SHOWN} are shown; --json lists more."));
    }
    let Replay { replayed, different, without_pick, skipped, .. } = found;
    screen.line(format!(
        "Picks replayed: {replayed}. Different: {different}. Decisions without a pick: \
         {without_pick}. Lines skipped: {skipped}."
    ));
    if let Some(trial) = &found.shadow {
        render_trial(&mut screen, trial);
    }
    screen
}

fn render_trial(screen: &mut Screen, trial: &ShadowTrial) {
    screen.line("");
    screen.line(format!(
        "Shadow mode: Envoy chose as warmroute would have for {} of {} requests.",
        trial.same_pick, trial.predicted.requests
    ));
    let rows = [
        ("warmroute's picks, predicted", trial.predicted),
        ("Envoy's picks, predicted", trial.envoy_predicted),
        ("Envoy's picks, actual", trial.envoy_actual),
    ];
    let rows = rows.map(|(name, reuse)| {
        vec![name.to_owned(), percent(reuse.share()), reuse.requests.to_string()]
    });
    screen.table(&["", "PROMPT REUSE", "REQUESTS"], rows);
    // Two predictions share their errors, so they compare best. Old records may lack the second.
    let is_whole = trial.envoy_predicted.requests == trial.predicted.requests;
    let envoy = if is_whole { trial.envoy_predicted } else { trial.envoy_actual };
    let Some((ours, theirs)) = trial.predicted.share().zip(envoy.share()) else { return };
    screen.line(if ours > theirs {
        let saved = percent(Some((ours - theirs) / (1.0 - theirs)));
        format!("With warmroute's picks, about {saved} fewer prompt tokens would be computed.")
    } else {
        "warmroute's picks would not have reused more.".to_owned()
    });
    screen
        .line("This is an estimate: each pick is judged on the caches that Envoy's picks filled.");
}
