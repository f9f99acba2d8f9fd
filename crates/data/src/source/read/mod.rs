//! Files to rows, a few at a time, whatever their size.

mod columnar;
mod csv;
mod json;
mod passages;
mod text;

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_files::{Blame, mistake};
use indicatif::ProgressBar;

pub(crate) use self::passages::Passage;
use crate::source::row::Row;

pub(crate) const MAX_ROW_BYTES: usize = 16 << 20;
const BUFFER_BYTES: usize = 1 << 16;
const GZIP_MAGIC: [u8; 2] = [0x1F, 0x8B];
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Json,
    Csv,
    Parquet,
    Arrow,
    /// A row for each line.
    Text,
    /// A text file that is one document.
    Document,
}

impl Format {
    pub const EXTENSIONS: &str = ".json, .jsonl, .csv, .tsv, .parquet, .arrow, .txt or .md";

    /// By a file's extension, or by the name of a `datasets` builder.
    pub fn named(name: &str) -> Option<Self> {
        match name.to_lowercase().as_str() {
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Csv),
            "parquet" => Some(Self::Parquet),
            "arrow" | "arrows" | "feather" => Some(Self::Arrow),
            "text" | "txt" | "md" => Some(Self::Text),
            _ => None,
        }
    }

    /// By the extension that is not the compression's.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let (_, extensions) = name.split_once('.')?;
        Self::named(extensions.rsplit('.').find(|extension| !["gz", "gzip", "zst", "zstd"].contains(extension))?)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
    pub bytes: u64,
}

/// Where a row starts.
#[derive(Clone)]
pub(crate) struct Place {
    file: Arc<DataFile>,
    /// The line, or in a columnar file the row, from one.
    number: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if matches!(self.file.format, Format::Parquet | Format::Arrow) { "row" } else { "line" };
        write!(formatter, "{}, {unit} {}", self.file.path.display(), self.number)
    }
}

impl Place {
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn number(&self) -> u64 {
        self.number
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
    let place = Place { file: Arc::new(file), number: 1 };
    let DataFile { path, format, .. } = &*place.file.clone();
    let text = || -> io::Result<Input> {
        let (bytes, _) = decompress(progress.wrap_read(File::open(path)?))?;
        Ok(BufReader::with_capacity(BUFFER_BYTES, Box::new(flashover_files::decode(bytes))))
    };
    let reader = || -> Result<Box<dyn RecordReader>> {
        Ok(match format {
            Format::Json => Box::new(json::JsonReader::new(text()?, place)),
            Format::Csv => Box::new(csv::CsvReader::new(text()?, place)?),
            Format::Text => Box::new(text::TextReader { input: text()?, place }),
            Format::Document => Box::new(passages::PassageReader::new(text()?, place)),
            Format::Parquet | Format::Arrow => Box::new(columnar::ColumnarReader::new(place, progress)?),
        })
    };
    reader().with_context(|| format!("cannot read {}", path.display())).users_mistake()
}

type Input = BufReader<Box<dyn Read + Send>>;

/// The contents, and whether they were compressed, which their first bytes tell.
fn decompress(bytes: impl Read + Send + 'static) -> io::Result<(Box<dyn Read + Send>, bool)> {
    let mut bytes = BufReader::with_capacity(BUFFER_BYTES, bytes);
    let head = bytes.fill_buf()?;
    Ok(if head.starts_with(&GZIP_MAGIC) {
        (Box::new(flate2::bufread::MultiGzDecoder::new(bytes)), true)
    } else if head.starts_with(&ZSTD_MAGIC) {
        let mut decoder = zstd::Decoder::with_buffer(bytes)?;
        // The Pile and other corpora are compressed with `--long=31`.
        decoder.window_log_max(31)?;
        (Box::new(decoder), true)
    } else {
        (Box::new(bytes), false)
    })
}
