//! Tells when files have changed.
//!
//! The caller polls, and contents are compared. That works however a file is replaced: in place,
//! by a rename, or by the swap of a link as in a Kubernetes ConfigMap.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// What some files held at one moment. It may hold keys, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Contents(Vec<File>);

#[derive(Clone, PartialEq, Eq)]
struct File {
    path: PathBuf,
    /// `None` while it is missing or unreadable.
    bytes: Option<Vec<u8>>,
}

impl Contents {
    /// Reads each file once, however often it is named.
    pub fn read(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let paths: BTreeSet<PathBuf> = paths.into_iter().map(Into::into).collect();
        Self(paths.into_iter().map(|path| File { bytes: read_plain(&path), path }).collect())
    }
}

/// Reading a pipe would block, or take its bytes from the reader that they are meant for.
fn read_plain(path: &Path) -> Option<Vec<u8>> {
    if path.is_file() { fs::read(path).ok() } else { None }
}

/// Reports each change once, when it has held still for two polls, so that a copy can finish.
/// The default has reported nothing yet, so it takes the first contents for a change.
#[derive(Default)]
pub struct FileWatch {
    seen: Option<Contents>,
    reported: Option<Contents>,
}

impl FileWatch {
    /// Watches for changes from `in_use`.
    pub fn new(in_use: Contents) -> Self {
        Self { seen: Some(in_use.clone()), reported: Some(in_use) }
    }

    /// Takes what the files hold now, and says whether to load them.
    pub fn poll(&mut self, now: Contents) -> bool {
        if self.seen.as_ref() != Some(&now) {
            self.seen = Some(now);
            return false;
        }
        let changed = self.reported != self.seen;
        self.reported = Some(now);
        changed
    }

    /// Has the last change reported again, since it could not be loaded.
    pub fn retry(&mut self) {
        self.reported = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_reported_once_and_only_after_it_holds_still() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let holding = |text| {
            fs::write(&file, text).unwrap();
            Contents::read([file.path()])
        };
        let mut watch = FileWatch::new(holding("old"));
        let polls = ["old", "ne", "new", "new", "new"].map(|text| watch.poll(holding(text)));
        assert_eq!(polls, [false, false, false, true, false]);
        watch.retry();
        assert!(watch.poll(holding("new")));
    }

    #[test]
    fn a_missing_file_differs_from_an_empty_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_owned();
        let empty = Contents::read([&path]);
        drop(file);
        assert!(Contents::read([&path]) != empty);
    }
}
