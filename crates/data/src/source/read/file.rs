//! A data file on disk: its format, and its bytes for as long as it stays what it was when the job found it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use flashover_files::{Blame, printable_path, refuse};
use indicatif::ProgressBar;

use super::contents;

pub(super) const BUFFER_BYTES: usize = 1 << 16;
/// How much of a file is looked at to tell what it holds.
const HEAD_BYTES: u64 = 1 << 14;
const GZIP_MAGIC: [u8; 2] = [0x1F, 0x8B];
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];

/// Decompressed, and in UTF-8.
pub(super) type Input = BufReader<Box<dyn Read + Send>>;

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

    pub fn of(path: &Path) -> Option<Self> {
        Self::named(&extension(path)?)
    }
}

/// In lower case, and not that of a compression that is read.
pub(crate) fn extension(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let (_, extensions) = name.split_once('.')?;
    extensions.rsplit('.').find(|extension| !["gz", "gzip", "zst", "zstd"].contains(extension)).map(Into::into)
}

#[derive(Clone, Debug)]
pub(crate) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
    pub bytes: u64,
    modified: Option<SystemTime>,
}

impl DataFile {
    /// Refuses a file that does not hold what its name, or the `builder` that overrides the name, says.
    pub fn new(path: PathBuf, builder: Option<Format>) -> Result<Self> {
        let name = printable_path(&path);
        let Some(format) = builder.or_else(|| Format::of(&path)) else {
            refuse!(
                "cannot tell the format of {name}: its name should end in {}; export a spreadsheet as CSV, and unpack \
                 an archive",
                Format::EXTENSIONS
            );
        };
        let unreadable = || format!("cannot read {name}");
        let about = path.metadata().with_context(unreadable).users_mistake()?;
        if !about.is_file() {
            refuse!("{name} is not a regular file; data is read more than once, so save it to one");
        }
        let file = Self { path, format, bytes: about.len(), modified: about.modified().ok() };
        let (input, mut head) = (file.text(&ProgressBar::hidden()), Vec::new());
        // Damage is left for the reader, which knows the line.
        _ = input.with_context(unreadable).users_mistake()?.take(HEAD_BYTES).read_to_end(&mut head);
        match contents::objection(&head, &file, builder.is_some()) {
            Some(objection) => refuse!("{name} {objection}"),
            None => Ok(file),
        }
    }

    /// `progress` advances by the bytes on disk.
    pub(super) fn text(&self, progress: &ProgressBar) -> io::Result<Input> {
        let watched = Watched { contents: self.open()?, file: self.clone() };
        let (bytes, _) = decompress(progress.wrap_read(watched))?;
        Ok(BufReader::with_capacity(BUFFER_BYTES, Box::new(flashover_files::decode(bytes))))
    }

    pub(super) fn open(&self) -> io::Result<File> {
        self.check_unchanged()?;
        File::open(&self.path)
    }

    /// A stream is read for as long as the run lasts, and the run's steps and epochs count its rows.
    pub(super) fn check_unchanged(&self) -> io::Result<()> {
        let change = match self.path.metadata() {
            Ok(now) if (now.len(), now.modified().ok()) == (self.bytes, self.modified) => return Ok(()),
            Ok(now) if now.len() == self.bytes => "been rewritten".to_owned(),
            Ok(now) => format!("changed from {} bytes to {}", self.bytes, now.len()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => "been removed".to_owned(),
            Err(error) => return Err(error),
        };
        let remedy = "leave data as it is while a job reads it, and run the job again";
        Err(io::Error::other(format!("it has {change} since the job started; {remedy}")))
    }
}

/// Gives no byte, and no end, of a file that has changed.
struct Watched {
    contents: File,
    file: DataFile,
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.contents.read(buffer)?;
        self.file.check_unchanged().map(|()| count)
    }
}

/// The contents, and whether they were compressed, which their first bytes tell.
pub(super) fn decompress(bytes: impl Read + Send + 'static) -> io::Result<(Box<dyn Read + Send>, bool)> {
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
