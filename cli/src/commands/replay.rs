//! `warmroute replay`

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use warmroute_agent::decisions::{Replay, replay};

use crate::output::{self, Screen};

/// The most differences or skipped lines to print as text.
const SHOWN: usize = 50;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A log written with --decisions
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
    let found = File::open(&args.file)
        .and_then(|file| replay(BufReader::new(file), weights.as_ref()))
        .with_context(|| format!("cannot read {name}"))?;
    if args.json {
        output::print_json(&found)?
    } else {
        render(&found).print()?
    }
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
    screen
}
