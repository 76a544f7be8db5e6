//! A child process whose output goes to a file, and which ends when dropped.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

const START_LIMIT: Duration = Duration::from_secs(120);
const STOP_LIMIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

pub(crate) struct Process {
    child: Child,
    log: NamedTempFile,
    stop_signal: Signal,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command, stop_signal: Signal) -> anyhow::Result<Self> {
        let log = NamedTempFile::new()?;
        let output = || log.as_file().try_clone();
        let child = command.stdin(Stdio::null()).stdout(output()?).stderr(output()?).spawn();
        let program = command.get_program().display();
        Ok(Self {
            child: child.with_context(|| format!("cannot run {program}"))?,
            log,
            stop_signal,
        })
    }

    /// All that it has printed.
    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap_or_default()
    }

    /// Waits until `ready` says so, and fails with the process's output if it never does.
    pub(crate) async fn until(
        &mut self,
        mut ready: impl AsyncFnMut(&Self) -> bool,
    ) -> anyhow::Result<()> {
        let start = Instant::now();
        while !ready(self).await {
            if let Some(status) = self.child.try_wait()? {
                anyhow::bail!("it ended with {status} after printing:\n{}", self.log());
            }
            anyhow::ensure!(start.elapsed() < START_LIMIT, "it is not ready:\n{}", self.log());
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let running = |child: &mut Child| matches!(child.try_wait(), Ok(None));
        if running(&mut self.child) {
            let _ = kill(Pid::from_raw(self.child.id().cast_signed()), self.stop_signal);
        }
        let start = Instant::now();
        while running(&mut self.child) && start.elapsed() < STOP_LIMIT {
            std::thread::sleep(POLL / 5);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
