//! Examples that can be read in any order: in memory while they are few, and then in a nameless temporary file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use xxhash_rust::xxh3::Xxh3;

use crate::example::{Example, Examples, Source, Verdict};

/// What a store's tokens may take of memory. Tests spill at once.
const MEMORY_BYTES: usize = if cfg!(test) { 256 } else { 16 << 20 };
const NO_SOURCE: u32 = u32::MAX;
/// The verdict has the top bits of an example's first word.
const VERDICT_SHIFT: u32 = 30;

/// How much data there is, after everything that is done to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// What a batch size counts; a packed row is one.
    pub examples: usize,
    /// Their tokens.
    pub tokens: usize,
    /// The tokens that are learned or scored.
    pub targets: usize,
    /// The tokens of the longest example.
    pub longest: usize,
    /// Rows of the files that gave no example: they were unusable or blank, or a handler skipped them.
    pub dropped: usize,
    /// Rows of the files that were cut to `max_seq_length`.
    pub truncated: usize,
}

impl Counts {
    pub(crate) fn add(&mut self, example: &Example) {
        self.examples += 1;
        self.tokens += example.token_count();
        self.targets += example.target_count();
        self.longest = self.longest.max(example.token_count());
    }
}

pub(crate) struct Store {
    /// For each example, 32-bit words: its verdict and the number of its sequences, their lengths, its ids, its labels, its topic, and
    /// its source. Any prompt follows as JSON.
    words: Spill,
    /// For each example, 64-bit: where its words start, how many bytes they are, and those of its prompt.
    index: Spill,
    pub counts: Counts,
    /// Of the examples and their order.
    pub hash: u128,
}

impl Store {
    pub fn collect(examples: impl Iterator<Item = Result<Example>>, scratch: Option<&Path>) -> Result<Self> {
        let (mut words, mut index) = (Spill::new(scratch), Spill::new(scratch));
        let (mut counts, mut hash, mut record) = (Counts::default(), Xxh3::new(), Vec::new());
        for example in examples {
            let example = example?;
            record.clear();
            record.push((example.verdict as u32) << VERDICT_SHIFT | (example.bounds().len() as u32 - 1));
            record.extend(example.sequences().map(|sequence| sequence.ids.len() as u32));
            record.extend_from_slice(example.ids());
            record.extend_from_slice(bytemuck::cast_slice(example.labels()));
            record.extend_from_slice(&example.topic);
            hash.update(bytemuck::cast_slice(&record));
            record.push(example.source.unwrap_or(NO_SOURCE));
            let bytes: &[u8] = bytemuck::cast_slice(&record);
            let prompt = example.prompt.as_deref().map(serde_json::to_vec).transpose()?.unwrap_or_default();
            hash.update(&prompt);
            index.append(bytemuck::bytes_of(&[words.length(), bytes.len() as u64, prompt.len() as u64]))?;
            words.append(bytes)?;
            words.append(&prompt)?;
            counts.add(&example);
        }
        Ok(Self { words, index, counts, hash: hash.digest128() })
    }

    pub fn get(&self, number: usize) -> Result<Example> {
        let mut entry = [0u64; 3];
        self.index.read((number * size_of_val(&entry)) as u64, bytemuck::bytes_of_mut(&mut entry))?;
        let mut record = vec![0u32; entry[1] as usize / size_of::<u32>()];
        self.words.read(entry[0], bytemuck::cast_slice_mut(&mut record))?;
        let source = record.pop().filter(|&source| source != NO_SOURCE);
        let (lengths, rest) = record[1..].split_at((record[0] % (1 << VERDICT_SHIFT)) as usize);
        let (tokens, topic) = rest.split_at(2 * lengths.iter().sum::<u32>() as usize);
        let (ids, labels) = tokens.split_at(tokens.len() / 2);
        let mut start = 0;
        let mut example = Example::packed(lengths.iter().map(|&length| {
            let range = start..start + length as usize;
            start = range.end;
            Example::new(ids[range.clone()].to_vec(), bytemuck::cast_slice(&labels[range]).to_vec())
        }));
        (example.source, example.topic) = (source, topic.to_vec());
        example.verdict = Verdict::ALL[(record[0] >> VERDICT_SHIFT) as usize];
        if entry[2] > 0 {
            let mut prompt = vec![0; entry[2] as usize];
            self.words.read(entry[0] + entry[1], &mut prompt)?;
            example.prompt = Some(Arc::new(serde_json::from_slice(&prompt)?));
        }
        Ok(example)
    }
}

pub(crate) fn stored(store: &Arc<Store>, numbers: impl Iterator<Item = usize> + Send + 'static) -> Examples {
    let store = store.clone();
    Box::new(numbers.map(move |number| store.get(number)))
}

pub(crate) fn all_of(store: Arc<Store>) -> Source {
    Arc::new(move || stored(&store, 0..store.counts.examples))
}

/// Bytes that are appended and then read. The file is read and not mapped, so its pages never count as ours.
struct Spill {
    folder: PathBuf,
    file: Option<Mutex<File>>,
    on_disk: u64,
    /// What follows the bytes on disk. No piece is divided between the two.
    tail: Vec<u8>,
}

impl Spill {
    fn new(folder: Option<&Path>) -> Self {
        Self { folder: folder.map_or_else(std::env::temp_dir, Into::into), file: None, on_disk: 0, tail: Vec::new() }
    }

    fn length(&self) -> u64 {
        self.on_disk + self.tail.len() as u64
    }

    fn append(&mut self, piece: &[u8]) -> Result<()> {
        if self.tail.len() + piece.len() > MEMORY_BYTES {
            self.flush().with_context(|| format!("cannot write the tokenized data under {}", self.folder.display()))?;
        }
        self.tail.extend_from_slice(piece);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                std::fs::create_dir_all(&self.folder)?;
                self.file.insert(Mutex::new(tempfile::tempfile_in(&self.folder)?))
            }
        };
        file.get_mut().unwrap_or_else(PoisonError::into_inner).write_all(&self.tail)?;
        self.on_disk = self.length();
        self.tail.clear();
        Ok(())
    }

    fn read(&self, offset: u64, piece: &mut [u8]) -> Result<()> {
        match &self.file {
            Some(file) if offset < self.on_disk => {
                let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
                let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(piece));
                read.context("cannot read the tokenized data back")
            }
            _ => {
                piece.copy_from_slice(&self.tail[(offset - self.on_disk) as usize..][..piece.len()]);
                Ok(())
            }
        }
    }
}
