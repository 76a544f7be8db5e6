//! A decision log on disk: the current file, and the older ones that rotation has left beside it.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;

/// Opens one file of a log. One named `*.gz` is decompressed.
pub fn open_log(path: &Path) -> io::Result<Box<dyn BufRead>> {
    let file = File::open(path)?;
    Ok(if path.extension().is_some_and(|extension| extension == "gz") {
        Box::new(BufReader::new(MultiGzDecoder::new(file)))
    } else {
        Box::new(BufReader::new(file))
    })
}

/// A log's older files, newest first: `FILE.1`, `FILE.2.gz`, `FILE-20261224.gz` and the like.
pub fn rotated_logs(path: &Path) -> io::Result<Vec<PathBuf>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut found = Vec::new();
    for sibling in fs::read_dir(std::path::absolute(path)?.with_file_name(""))? {
        let sibling = sibling?;
        let sibling_name = sibling.file_name();
        if sibling_name.to_string_lossy().strip_prefix(&*name).is_some_and(marks_a_rotation) {
            found.push((Reverse(sibling.metadata()?.modified()?), sibling_name));
        }
    }
    found.sort();
    Ok(found.into_iter().map(|(_, name)| path.with_file_name(name)).collect())
}

fn marks_a_rotation(suffix: &str) -> bool {
    let stamp = suffix.strip_suffix(".gz").unwrap_or(suffix);
    suffix.starts_with(['.', '-']) && stamp.chars().all(|c| c.is_ascii_digit() || ".-".contains(c))
}
