//! Parquet, and Arrow's file and stream formats. Rows pass through JSON, so every format reaches the same code.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_json::WriterBuilder;
use arrow_json::writer::{Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder};
use arrow_schema::{ArrowError, DataType, FieldRef};
use indicatif::ProgressBar;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::file::decompress;
use super::{Body, Format, MAX_ROW_BYTES, Place, Record, RecordReader};
use crate::source::row::BYTES_KEY;

/// Few, because rows may be large.
const ROWS_AT_ONCE: usize = 32;

type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + Send>;

pub(super) struct ColumnarReader {
    batches: Batches,
    /// What is left of the current batch, which in an Arrow file may be all of the rows.
    rest: Option<RecordBatch>,
    lines: std::vec::IntoIter<Vec<u8>>,
    columns: Arc<[String]>,
    place: Place,
}

impl ColumnarReader {
    pub fn new(place: Place, progress: &ProgressBar) -> Result<Self> {
        let (mut contents, was_compressed) = decompress(place.file.open()?)?;
        // These formats are read from the end, which a compressed stream does not allow.
        let mut file = if was_compressed { tempfile::tempfile()? } else { place.file.open()? };
        if was_compressed {
            io::copy(&mut contents, &mut file)?;
            file.rewind()?;
        }
        let batches = without_panics(|| match place.file.format {
            Format::Parquet => parquet_batches(file, place.file.bytes, progress.clone()),
            _ => arrow_batches(file, progress),
        })?;
        Ok(Self { batches, rest: None, lines: Vec::new().into_iter(), columns: Arc::new([]), place })
    }

    /// Turns the next few rows into JSON, and says whether there were any.
    fn refill(&mut self) -> Result<bool> {
        let batch = match self.rest.take() {
            Some(rest) => rest,
            None => {
                let Some(batch) = self.batches.next().transpose()? else { return Ok(false) };
                // A column with no JSON form, such as times in a named zone, should not stop the others being used.
                let has_json = |&column: &usize| {
                    batch.project(&[column]).is_ok_and(|one| json_lines(&one.slice(0, one.num_rows().min(1))).is_ok())
                };
                let batch = batch.project(&(0..batch.num_columns()).filter(has_json).collect::<Vec<_>>())?;
                self.columns = batch.schema().fields().iter().map(|field| field.name().clone()).collect();
                batch
            }
        };
        let taken = batch.num_rows().min(ROWS_AT_ONCE);
        self.lines = json_lines(&batch.slice(0, taken))?.into_iter();
        self.rest = (taken < batch.num_rows()).then(|| batch.slice(taken, batch.num_rows() - taken));
        Ok(true)
    }
}

impl RecordReader for ColumnarReader {
    fn next_record(&mut self) -> Result<Option<Record>> {
        let place = self.place.clone();
        let line = loop {
            if let Some(line) = self.lines.next() {
                break line;
            }
            let has_rows = without_panics(|| self.refill());
            // First, since a file that changed under the reader also looks damaged.
            place.file.check_unchanged().map_err(|error| place.unreadable(error))?;
            if !has_rows.map_err(|error| place.unreadable(error))? {
                return Ok(None);
            }
        };
        if line.len() > MAX_ROW_BYTES {
            return Err(place.too_large());
        }
        self.place.number += 1;
        Ok(Some(Record { place, bytes: line.len(), body: Body::Json(line, Some(self.columns.clone())) }))
    }
}

fn parquet_batches(file: File, bytes: u64, progress: ProgressBar) -> Result<Batches> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let bytes_per_row = bytes / builder.metadata().file_metadata().num_rows().max(1) as u64;
    let batches = builder.with_batch_size(ROWS_AT_ONCE).build()?;
    Ok(Box::new(batches.inspect(move |_| progress.inc(bytes_per_row * ROWS_AT_ONCE as u64))))
}

fn arrow_batches(mut file: File, progress: &ProgressBar) -> Result<Batches> {
    let mut magic = [0; 6];
    file.read_exact(&mut magic)?;
    file.rewind()?;
    Ok(if &magic == b"ARROW1" {
        let bytes = file.metadata()?.len();
        let (batches, progress) = (FileReader::try_new_buffered(file, None)?, progress.clone());
        let bytes_per_batch = bytes / batches.num_batches().max(1) as u64;
        Box::new(batches.inspect(move |_| progress.inc(bytes_per_batch)))
    } else {
        Box::new(StreamReader::try_new(BufReader::new(progress.wrap_read(file)), None)?)
    })
}

/// Nulls are left out, so a message lacks the keys that only other messages have, as it does in a JSON file.
fn json_lines(batch: &RecordBatch) -> Result<Vec<Vec<u8>>, ArrowError> {
    let mut writer =
        WriterBuilder::new().with_encoder_factory(Arc::new(OwnCells)).build::<_, LineDelimited>(Vec::new());
    writer.write(batch)?;
    Ok(writer.into_inner().split_inclusive(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect())
}

/// Hive, Impala and older Spark write text without marking it as such, and Arrow would spell it in hexadecimal. And
/// `datasets` writes values of unlike shapes as JSON, which Arrow would leave in a string.
#[derive(Debug)]
struct OwnCells;

impl EncoderFactory for OwnCells {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        _options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let holds_json = field.extension_type_name() == Some("arrow.json");
        let cell: fn(&dyn Array, usize) -> &[u8] = match array.data_type() {
            DataType::Utf8 if holds_json => |array, index| array.as_string::<i32>().value(index).as_bytes(),
            DataType::LargeUtf8 if holds_json => |array, index| array.as_string::<i64>().value(index).as_bytes(),
            DataType::Binary => |array, index| array.as_binary::<i32>().value(index),
            DataType::LargeBinary => |array, index| array.as_binary::<i64>().value(index),
            DataType::BinaryView => |array, index| array.as_binary_view().value(index),
            DataType::FixedSizeBinary(_) => |array, index| array.as_fixed_size_binary().value(index),
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(Box::new(Cells { array, cell, holds_json }), array.nulls().cloned())))
    }
}

struct Cells<'a> {
    array: &'a dyn Array,
    cell: fn(&dyn Array, usize) -> &[u8],
    holds_json: bool,
}

impl Encoder for Cells<'_> {
    fn encode(&mut self, index: usize, json: &mut Vec<u8>) {
        let bytes = (self.cell)(self.array, index);
        // Writing to memory cannot fail.
        _ = match std::str::from_utf8(bytes) {
            Ok(text) if self.holds_json => serde_json::to_writer(
                json,
                &serde_json::from_str(text).unwrap_or_else(|_| serde_json::Value::from(text)),
            ),
            Ok(text) => serde_json::to_writer(json, text),
            Err(_) => serde_json::to_writer(json, &serde_json::json!({BYTES_KEY: bytes.len()})),
        };
    }
}

/// The Arrow crates panic on some damaged files.
fn without_panics<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(anyhow!("it is damaged")))
}
