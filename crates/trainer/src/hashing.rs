//! Hashes whole files, without holding them in memory.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use flashover_files::printable_path;
use xxhash_rust::xxh3::Xxh3;

/// Adds the file's bytes to `hash`, and returns how many there are.
pub(crate) fn hash_file(path: &Path, hash: &mut Xxh3) -> Result<u64> {
    let read = File::open(path).and_then(|file| io::copy(&mut BufReader::with_capacity(1 << 20, file), hash));
    read.with_context(|| format!("cannot read {}", printable_path(path)))
}
