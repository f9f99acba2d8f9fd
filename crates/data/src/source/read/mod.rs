//! Files to rows, a few at a time, whatever their size.

mod columnar;
mod contents;
mod csv;
mod file;
mod json;
mod passages;
mod text;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_files::{Blame, mistake, printable_path, refuse};
use indicatif::ProgressBar;

use self::file::Input;
pub(crate) use self::file::{DataFile, Format, extension};
pub(crate) use self::passages::Passage;
use crate::source::row::Row;

pub(crate) const MAX_ROW_BYTES: usize = 16 << 20;
/// Prose may have a stray one.
const MAX_NULS: usize = 3;

/// Where a row starts.
#[derive(Clone)]
pub(crate) struct Place {
    file: Arc<DataFile>,
    /// The line or the row, from one.
    number: u64,
    /// Whether the file's rows have no lines of their own, as in a columnar one.
    counts_rows: bool,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if self.counts_rows { "row" } else { "line" };
        write!(formatter, "{}, {unit} {}", printable_path(&self.file.path), self.number)
    }
}

impl Place {
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    fn at(&self, number: u64) -> Self {
        Self { number, ..self.clone() }
    }

    /// Refuses the `text` that starts here if it has more NULs than prose does.
    fn check_nuls(&self, text: &[u8]) -> Result<()> {
        if let Some(at) = memchr::memchr_iter(0, text).nth(MAX_NULS) {
            let line = self.number + memchr::memchr_iter(b'\n', &text[..at]).count() as u64;
            refuse!("{}: it holds NUL bytes, {}", self.at(line), contents::NUL_CAUSES);
        }
        Ok(())
    }

    fn too_large(&self) -> anyhow::Error {
        mistake!("{self}: the row is larger than the limit of {} MiB; split it", MAX_ROW_BYTES >> 20)
    }

    fn unreadable(&self, cause: impl fmt::Display) -> anyhow::Error {
        mistake!("{self}: cannot read the file: {cause}")
    }

    fn not_utf8(&self) -> anyhow::Error {
        mistake!("{self}: the text is not UTF-8; save the file as UTF-8")
    }
}

/// A row cut from its file. JSON is parsed later, on all cores.
pub(crate) struct Record {
    pub place: Place,
    pub bytes: usize,
    body: Body,
}

enum Body {
    /// With the columns that are null if the text lacks them.
    Json(Vec<u8>, Option<Arc<[String]>>),
    Parsed(Row),
    Passage(Passage),
}

impl Record {
    pub fn passage(&self) -> Option<&Passage> {
        if let Body::Passage(passage) = &self.body { Some(passage) } else { None }
    }

    pub fn parse(self) -> Result<(Row, Place)> {
        let row = match self.body {
            Body::Parsed(row) => row,
            Body::Passage(Passage { text, own }) => Row::of_text(&text[own]),
            Body::Json(text, columns) => {
                let mut row = json::parse(&text, &self.place)?;
                for column in columns.iter().flat_map(|columns| columns.iter()) {
                    row.0.entry(column).or_insert(serde_json::Value::Null);
                }
                row
            }
        };
        Ok((row, self.place))
    }
}

/// Reads one format. Nothing is asked of it after an error.
trait RecordReader: Send {
    fn next_record(&mut self) -> Result<Option<Record>>;
}

pub(crate) type Records = Box<dyn Iterator<Item = Result<Record>> + Send>;

/// The rows of all `files`, in order. `progress` advances by the bytes on disk.
pub(crate) fn records(files: &[DataFile], progress: &ProgressBar) -> Records {
    let (files, progress) = (files.to_vec(), progress.clone());
    Box::new(files.into_iter().flat_map(move |file| -> Records {
        match open(file, &progress) {
            Ok(mut reader) => Box::new(std::iter::from_fn(move || reader.next_record().transpose())),
            Err(error) => Box::new(std::iter::once(Err(error))),
        }
    }))
}

fn open(file: DataFile, progress: &ProgressBar) -> Result<Box<dyn RecordReader>> {
    let (counts_rows, file) = (matches!(file.format, Format::Parquet | Format::Arrow), Arc::new(file));
    let place = Place { file: file.clone(), number: 1, counts_rows };
    let lines = || text::with_line_feeds(file.text(progress)?);
    let reader = || -> Result<Box<dyn RecordReader>> {
        Ok(match file.format {
            Format::Json => Box::new(json::JsonReader::new(file.text(progress)?, place)),
            Format::Csv => Box::new(csv::CsvReader::new(file.text(progress)?, place)?),
            Format::Text => Box::new(text::TextReader { input: lines()?, place }),
            Format::Document => Box::new(passages::PassageReader::new(lines()?, place)),
            Format::Parquet | Format::Arrow => Box::new(columnar::ColumnarReader::new(place, progress)?),
        })
    };
    reader().with_context(|| format!("cannot read {}", printable_path(&file.path))).users_mistake()
}
