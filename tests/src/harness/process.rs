//! Child processes and their files.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::wait::{until, until_some};

/// How many lines of a log a failed test prints.
const LOG_TAIL: usize = 60;

/// The path of a binary of this workspace, in the profile of the running test.
pub fn built(name: &str) -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target");
    let target = std::env::var_os("CARGO_TARGET_DIR").map_or(workspace, PathBuf::from);
    let path = target.join(if cfg!(debug_assertions) { "debug" } else { "release" }).join(name);
    assert!(path.exists(), "{} is missing: `make debug` builds it", path.display());
    path
}

/// A command that runs the `warmroute` binary.
pub fn warmroute_command() -> Command {
    Command::new(
        std::env::var_os("WARMROUTE_BIN").map_or_else(|| built("warmroute"), PathBuf::from),
    )
}

/// The resident memory of a process, in MiB, where Linux accounts it.
pub fn resident_mib(pid: Pid) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(kib.trim_end_matches("kB").trim().parse::<f64>().ok()? / 1024.0)
}

/// Says why a test checks nothing here. The test runner would hide what `eprintln!` writes.
pub fn say_skipped(why: &str) {
    let _ = writeln!(std::io::stderr(), "skipped: {why}");
}

/// A command that runs Envoy.
pub fn envoy_command() -> Command {
    Command::new(std::env::var_os("ENVOY_BIN").unwrap_or_else(|| "envoy".into()))
}

/// A temporary folder.
pub struct Folder(TempDir);

impl Default for Folder {
    fn default() -> Self {
        Self(TempDir::with_prefix("warmroute-test-").expect("a temporary folder"))
    }
}

impl Folder {
    /// The path of `name` in it.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Replaces a file in one step, as a careful editor does, and gives its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let (draft, path) = (self.path(".draft"), self.path(name));
        fs::write(&draft, content).and_then(|()| fs::rename(&draft, &path)).expect("a write");
        path
    }

    pub(super) fn write_config(&self, config: impl Display) -> String {
        self.write("warmroute.yaml", config.to_string())
    }
}

/// A running program. Dropping it kills it and its children.
pub struct Process {
    name: String,
    child: Child,
    folder: Folder,
}

impl Process {
    /// Starts `command` with its output and temporary files in a folder of its own.
    pub fn spawn(command: &mut Command) -> Self {
        let folder = Folder::default();
        let file = |name| File::create(folder.path(name)).expect("a log file");
        let name = format!("{:?} {:?}", command.get_program(), Vec::from_iter(command.get_args()));
        command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
        let child = command.env("TMPDIR", folder.path("")).env("NO_COLOR", "1").spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        Self { name, child, folder }
    }

    /// Starts `command` and waits for it to print `ready`.
    pub async fn start(command: &mut Command) -> Self {
        let mut process = Self::spawn(command);
        until("it prints `ready`", async || {
            process.assert_running();
            process.stdout().lines().any(|line| line == "ready")
        })
        .await;
        process
    }

    /// Polls until `check` holds, and fails at once if it exits first.
    pub async fn until(&mut self, what: &str, mut check: impl AsyncFnMut() -> bool) {
        until(what, async || {
            self.assert_running();
            check().await
        })
        .await;
    }

    /// The URL that it printed as `name: URL`.
    pub fn url(&self, name: &str) -> Option<String> {
        let stdout = self.stdout();
        stdout
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(": ")?.to_owned()))
    }

    /// The address in that URL.
    pub fn addr(&self, name: &str) -> SocketAddr {
        let addr = self.url(name).and_then(|url| url.split_once("://")?.1.parse().ok());
        addr.unwrap_or_else(|| panic!("no `{name}` address in {:?}", self.stdout()))
    }

    /// What it has printed.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// What it has logged.
    pub fn log(&self) -> String {
        self.read("stderr")
    }

    /// Waits for `text` to appear in its log.
    pub async fn until_logged(&self, text: &str) {
        until(&format!("the log says {text:?}"), async || self.log().contains(text)).await;
    }

    /// Its id.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// The ids of its living children.
    pub fn children(&self) -> Vec<Pid> {
        let child = |entry: fs::DirEntry| {
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            let mut fields = stat.rsplit_once(") ")?.1.split(' ');
            let (state, parent) = (fields.next()?, fields.next()?.parse());
            let pid = entry.file_name().to_str()?.parse().ok()?;
            (state != "Z" && parent == Ok(self.child.id())).then(|| Pid::from_raw(pid))
        };
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).expect("the process is there");
    }

    /// Sends a signal to it and to its children.
    pub fn signal_family(&self, signal: Signal) {
        let children = self.children();
        for pid in [self.pid()].into_iter().chain(children) {
            let _ = kill(pid, signal);
        }
    }

    /// Waits for it to exit.
    pub async fn exit(&mut self) -> ExitStatus {
        until_some("it exits", async || self.child.try_wait().expect("a wait")).await
    }

    /// Kills it and its children, if it is still running.
    pub fn kill(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            // Stopped first, so that it starts no child after they have been listed.
            let _ = kill(self.pid(), Signal::SIGSTOP);
            self.signal_family(Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }

    /// Fails the test if it has exited.
    pub fn assert_running(&mut self) {
        let status = self.child.try_wait().expect("a wait");
        assert!(status.is_none(), "{} ended with {status:?}", self.name);
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path(name)).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines = Vec::from_iter(log.lines());
            let tail = lines[lines.len().saturating_sub(LOG_TAIL)..].join("\n");
            eprintln!("--- log of {} ---\n{tail}", self.name);
        }
    }
}
