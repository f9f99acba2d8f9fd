//! Memory-mapped safetensors files, matched against the parameters that they should hold.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashover_backend::{Device, Tensor};
use flashover_files::{Blame, refuse};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::{Precision, chunks};
use crate::layout::{ParameterSpec, Piece};

/// Room for about 200,000 tensors in one file.
const MAX_HEADER_BYTES: u64 = 32 << 20;
/// How many tensors an error names for each kind of fault.
const MAX_NAMED: usize = 5;
const PAGE_BYTES: usize = 4096;

pub(super) struct TensorFiles {
    maps: Vec<Mmap>,
    tensors: BTreeMap<String, Entry>,
}

struct Entry {
    file: usize,
    bytes: Range<usize>,
    shape: Vec<usize>,
    dtype: Dtype,
}

impl TensorFiles {
    /// Reads only the headers.
    pub(super) fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut files = Self { maps: Vec::new(), tensors: BTreeMap::new() };
        for path in paths {
            files.add(path, paths).with_context(|| format!("cannot read {}", path.display())).users_mistake()?;
        }
        Ok(files)
    }

    fn add(&mut self, path: &Path, paths: &[PathBuf]) -> Result<()> {
        // SAFETY: the map is only read. As with every reader of safetensors, the file must not be rewritten in place
        // meanwhile; we and the Hub's clients replace files by renaming.
        let map = unsafe { Mmap::map(&File::open(path)?) }?;
        ensure!(!map.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
        let header_bytes = map.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
        ensure!(
            header_bytes <= MAX_HEADER_BYTES,
            "it is not safetensors, or its header is past the limit of {} MiB",
            MAX_HEADER_BYTES >> 20
        );
        let (header_bytes, header) = match SafeTensors::read_metadata(&map) {
            Err(SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength) => {
                bail!("its length is not what its header says; it may have been cut short")
            }
            outcome => outcome.context("it is not safetensors")?,
        };
        let start = size_of::<u64>() + header_bytes;
        for (name, info) in header.tensors() {
            let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
            let entry = Entry { file: self.maps.len(), bytes, shape: info.shape.clone(), dtype: info.dtype };
            if let Some(earlier) = self.tensors.insert(name.clone(), entry) {
                bail!("its tensor {name} is in {} too", paths[earlier.file].display());
            }
        }
        self.maps.push(map);
        Ok(())
    }

    /// Finds the pieces of each parameter, in whichever spelling the files have. Any tensor that is missing,
    /// misshapen, or left over and not `ignored` is named in the error, after `heading`.
    pub(super) fn locate<'a>(
        &self,
        specs: impl IntoIterator<Item = &'a ParameterSpec>,
        ignored: impl Fn(&str) -> bool,
        heading: &str,
    ) -> Result<Vec<Vec<Piece>>> {
        let mut unclaimed: BTreeSet<&str> = self.tensors.keys().map(String::as_str).collect();
        let [mut missing, mut misshapen, mut unreadable, mut surplus] =
            ["missing", "of the wrong shape", "not float32, float16 or bfloat16", "not part of the model"]
                .map(Fault::new);
        let mut located = Vec::new();
        for spec in specs {
            let is_present = |piece: Piece| self.tensors.contains_key(&piece.name);
            let spelling = spec.spellings.iter().find(|spelling| spelling.pieces().any(is_present));
            let mut found = Vec::new();
            for piece in spelling.unwrap_or(&spec.spellings[0]).pieces() {
                unclaimed.remove(piece.name.as_str());
                match self.tensors.get(&piece.name) {
                    None => missing.add(piece.name),
                    Some(entry) if entry.shape != piece.shape => {
                        misshapen.add(format!("{} is {:?}, not {:?}", piece.name, entry.shape, piece.shape));
                    }
                    Some(entry) if entry.precision().is_none() => {
                        unreadable.add(format!("{} is {}", piece.name, entry.dtype))
                    }
                    Some(_) => found.push(piece),
                }
            }
            located.push(found);
        }
        unclaimed.into_iter().filter(|name| !ignored(name)).for_each(|name| surplus.add(name.to_owned()));
        let faults: Vec<_> = [missing, misshapen, unreadable, surplus].iter().filter_map(Fault::describe).collect();
        if !faults.is_empty() {
            refuse!("{heading}:\n{}", faults.join("\n"));
        }
        Ok(located)
    }

    /// The bytes and format of the tensor `name`, if there is one in a format that we read.
    pub(super) fn get(&self, name: &str) -> Option<(&[u8], Precision)> {
        let entry = self.tensors.get(name)?;
        Some((&self.maps[entry.file][entry.bytes.clone()], entry.precision()?))
    }

    /// Copies located `pieces` into `target`, which has their parameter's shape, and zeros what follows them.
    pub(super) fn read(&self, pieces: &[Piece], target: &Tensor) -> Result<()> {
        let target = target.reshape(&[target.len()]);
        for piece in pieces {
            let (entry, precision) = (&self.tensors[&piece.name], self.precision(piece));
            let map = &self.maps[entry.file];
            for chunk in chunks(piece.elements.clone()) {
                let start = entry.bytes.start + (chunk.start - piece.elements.start) * precision.bytes();
                let bytes = start..start + chunk.len() * precision.bytes();
                if target.device() != Device::Cpu {
                    fault_in(&map[bytes.clone()]);
                }
                precision.upload(&map[bytes.clone()], &target.rows(chunk))?;
                release(map, bytes);
            }
        }
        target.rows(pieces.last().map_or(0, |piece| piece.elements.end)..target.len()).clear()
    }

    pub(super) fn precision(&self, located: &Piece) -> Precision {
        self.tensors[&located.name].precision().expect("a located piece has a format that we read")
    }
}

impl Entry {
    fn precision(&self) -> Option<Precision> {
        Precision::ALL.into_iter().find(|precision| precision.file_type() == self.dtype)
    }
}

/// The driver copies on one thread, and page faults would take most of its time.
fn fault_in(bytes: &[u8]) {
    let first_of_each_page = |run: &[u8]| run.iter().step_by(PAGE_BYTES).fold(0, |all, byte| all | byte);
    std::hint::black_box(bytes.par_chunks(64 * PAGE_BYTES).map(first_of_each_page).max());
}

/// Takes pages that have been read off this process's account. They stay in the system's cache.
#[cfg_attr(not(unix), expect(unused_variables))]
fn release(map: &Mmap, bytes: Range<usize>) {
    #[cfg(unix)]
    // SAFETY: the map is a read-only view of a file, so its pages come back unchanged if they are read again.
    let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
}

/// The tensors that have one kind of fault.
struct Fault {
    kind: &'static str,
    named: Vec<String>,
    count: usize,
}

impl Fault {
    fn new(kind: &'static str) -> Self {
        Self { kind, named: Vec::new(), count: 0 }
    }

    fn add(&mut self, tensor: String) {
        self.count += 1;
        if self.count <= MAX_NAMED {
            self.named.push(tensor);
        }
    }

    fn describe(&self) -> Option<String> {
        let unnamed = self.count - self.named.len();
        let rest = if unnamed > 0 { format!("; and {unnamed} more") } else { String::new() };
        (self.count > 0).then(|| format!("  {}: {}{rest}", self.kind, self.named.join("; ")))
    }
}
