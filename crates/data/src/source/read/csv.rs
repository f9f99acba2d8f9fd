//! Tables with a header line, separated by commas, semicolons or tabs. Every cell is text.

use std::io::{Chain, Cursor, Read, Take};

use anyhow::Result;
use csv::ByteRecord;
use flashover_files::refuse;

use super::{BUFFER_BYTES, Body, Input, MAX_ROW_BYTES, Place, Record, RecordReader};
use crate::source::row::Row;

pub(super) struct CsvReader {
    /// The limit is renewed for each row, so that a quote left open cannot pull the whole file into memory.
    table: csv::Reader<Take<Chain<Cursor<Vec<u8>>, Input>>>,
    /// The parser stops at the `\r` of a `\r\n`, and so has not counted that line yet.
    ends_lines_in_crlf: bool,
    header: Option<Vec<String>>,
    place: Place,
}

impl CsvReader {
    pub fn new(mut input: Input, place: Place) -> Result<Self> {
        let mut start = Vec::new();
        input.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut start)?;
        let header = start.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
        let ends_lines_in_crlf = header.ends_with(b"\r");
        let outside_quotes = header.split(|&byte| byte == b'"').step_by(2).flatten();
        let count = |delimiter: &u8| outside_quotes.clone().filter(|&byte| byte == delimiter).count();
        let delimiter = b"\t;,".iter().copied().max_by_key(count).unwrap_or(b',');
        let input = Cursor::new(start).chain(input);
        let table =
            csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(input.take(0));
        Ok(Self { table, ends_lines_in_crlf, header: None, place })
    }

    /// The cells of the next line that has any text.
    fn next_cells(&mut self) -> Result<Option<Vec<String>>> {
        let mut record = ByteRecord::new();
        loop {
            self.table.get_mut().set_limit((MAX_ROW_BYTES + BUFFER_BYTES) as u64);
            self.place.number = self.table.position().line();
            if !self.table.read_byte_record(&mut record).map_err(|error| self.place.unreadable(error))? {
                return Ok(None);
            }
            if self.table.get_ref().limit() == 0 {
                return Err(self.place.too_large());
            }
            // The parser skips empty lines, so the row's first line is counted back from its end.
            let breaks = record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
            let first_line = self.table.position().line().saturating_sub(breaks + u64::from(!self.ends_lines_in_crlf));
            self.place.number = self.place.number.max(first_line);
            if record.as_slice().trim_ascii().is_empty() {
                continue;
            }
            let cell = |bytes| Ok(std::str::from_utf8(bytes).map_err(|_| self.place.not_utf8())?.replace("\r\n", "\n"));
            return record.iter().map(cell).collect::<Result<_>>().map(Some);
        }
    }
}

impl RecordReader for CsvReader {
    fn next_record(&mut self) -> Result<Option<Record>> {
        let Some(cells) = self.next_cells()? else { return Ok(None) };
        let place = self.place.clone();
        let Some(header) = &self.header else {
            let names: Vec<String> = cells.iter().map(|name| name.trim().to_string()).collect();
            let mut seen = std::collections::HashSet::new();
            if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
                refuse!("{place}: the header names `{name:.60}` twice; rename one of the columns");
            }
            self.header = Some(names);
            return self.next_record();
        };
        if cells.len() < header.len() || cells[header.len()..].iter().any(|cell| !cell.is_empty()) {
            let (found, expected) = (cells.len(), header.len());
            refuse!(
                "{place}: the row has {found} cells and the header {expected}; the first line must name the columns, \
                 and a cell that holds the separator or a line break must be in quotes"
            );
        }
        let bytes = cells.iter().map(String::len).sum();
        let row =
            Row::from(header.iter().cloned().zip(cells.into_iter().map(Into::into)).collect::<serde_json::Map<_, _>>());
        Ok(Some(Record { place, bytes, body: Body::Parsed(row) }))
    }
}
