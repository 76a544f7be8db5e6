//! Logs go to standard error, so that standard output holds only a command's result.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
#[group(id = "logging")]
pub(crate) struct Args {
    /// How to write logs; WARMROUTE_LOG sets their level
    #[arg(long, global = true, value_enum, default_value = "text", env = "WARMROUTE_LOG_FORMAT")]
    log_format: Format,
}

impl Args {
    pub(crate) fn init(&self) {
        let filter = EnvFilter::builder()
            .with_default_directive(LevelFilter::INFO.into())
            .with_env_var("WARMROUTE_LOG")
            .from_env_lossy();
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
        match self.log_format {
            Format::Text => {
                logs.with_target(false).with_ansi(std::io::stderr().is_terminal()).init()
            }
            Format::Json => logs.json().flatten_event(true).init(),
        }
    }
}
