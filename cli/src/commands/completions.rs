//! `warmroute completions`

use std::io::Write;

use clap::CommandFactory;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The shell to write for
    shell: clap_complete::Shell,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "warmroute", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
