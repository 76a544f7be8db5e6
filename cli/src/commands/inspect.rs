//! `warmroute inspect`

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) async fn run(_: Args) -> anyhow::Result<()> {
    anyhow::bail!("this command is not built yet")
}
