//! JSON rows: one to a line, one after another over many lines, or in one list. The name of the file does not matter.
//!
//! This only finds where each row ends, so that a list of any size takes no more memory than its largest row.

mod parse;
mod table;

use std::io::BufRead;

use anyhow::Result;
use flashover_files::{mistake, refuse};

pub(super) use self::parse::parse;
use self::table::Table;
use super::{Body, Input, MAX_ROW_BYTES, Place, Record, RecordReader};

const MAX_DEPTH: usize = 64;
/// A table that is one object is read whole.
const MAX_TABLE_BYTES: usize = 1 << 30;

pub(super) struct JsonReader {
    input: Input,
    /// The line of the next byte, or the next row of `table`.
    place: Place,
    in_list: bool,
    is_at_start: bool,
    /// The rows that are left, if the file turned out to be one object that holds them all.
    table: Option<std::vec::IntoIter<String>>,
}

impl JsonReader {
    pub fn new(input: Input, place: Place) -> Self {
        Self { input, place, in_list: false, is_at_start: true, table: None }
    }

    /// Skips what lies between rows, and says whether another follows.
    fn find_row(&mut self) -> Result<bool> {
        loop {
            let buffer = self.input.fill_buf().map_err(|error| self.place.unreadable(error))?;
            match buffer.first() {
                None if self.in_list => refuse!("{}: the file ends before its list does; is it cut short?", self.place),
                None => return Ok(false),
                Some(b'{') => return Ok(true),
                Some(b'\n') => self.place.number += 1,
                Some(b' ' | b'\t' | b'\r' | b',') => {}
                Some(b'[') if !self.in_list => self.in_list = true,
                Some(b']') if self.in_list => self.in_list = false,
                // Files joined by `cat` keep their byte-order marks.
                Some(0xEF | 0xBB | 0xBF) => {}
                Some(b'[') => refuse!(
                    "{}: a row should be a JSON object, {{...}}, but this one is a list, which names no columns; write \
                     a chat as {{\"messages\": [...]}}, and a data frame with orient=\"records\"",
                    self.place
                ),
                Some(_) => {
                    let found = String::from_utf8_lossy(&buffer[..buffer.len().min(40)]);
                    let found = found.lines().next().unwrap_or_default();
                    refuse!("{}: a row should be a JSON object, {{...}}, but this one starts {found:?}", self.place);
                }
            }
            self.input.consume(1);
        }
    }

    /// The text of the object that starts here, or of as much as shows that it is malformed.
    fn cut_object(&mut self, may_be_whole_file: bool) -> Result<Vec<u8>> {
        let place = self.place.clone();
        let (mut text, mut scanner, mut limit) = (Vec::new(), Scanner::default(), MAX_ROW_BYTES);
        loop {
            let buffer = self.input.fill_buf().map_err(|error| place.unreadable(error))?;
            let end = scanner.find_end(buffer);
            let taken = end.unwrap_or(buffer.len());
            text.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
            if text.len() > limit && may_be_whole_file && table::may_be_table(&text) {
                limit = MAX_TABLE_BYTES;
            }
            if scanner.depth > MAX_DEPTH {
                let too_deep = || mistake!("{place}: the row is nested past the limit of {MAX_DEPTH} levels");
                return Err(fault_in(&text, &place).unwrap_or_else(too_deep));
            } else if text.len() > MAX_TABLE_BYTES {
                let remedy = "save it as JSON Lines, which pandas calls orient=\"records\", lines=True";
                let too_large = || mistake!("{place}: the object is larger than the limit of 1 GiB; {remedy}");
                return Err(fault_in(&text, &place).unwrap_or_else(too_large));
            } else if end.is_some() || taken == 0 || text.len() > limit {
                self.place.number += scanner.lines;
                return Ok(text);
            }
        }
    }
}

impl RecordReader for JsonReader {
    fn next_record(&mut self) -> Result<Option<Record>> {
        if let Some(rows) = &mut self.table {
            let place = self.place.clone();
            self.place.number += 1;
            return rows.next().map(|row| record(row.into_bytes(), place)).transpose();
        }
        if !self.find_row()? {
            return Ok(None);
        }
        let (place, may_be_whole_file) = (self.place.clone(), std::mem::take(&mut self.is_at_start) && !self.in_list);
        let text = self.cut_object(may_be_whole_file)?;
        if may_be_whole_file
            && let Some(table) = Table::of(&text)
            && !self.find_row()?
        {
            let Table::Rows(rows) = table else {
                refuse!("{place}: the file holds several splits; save each as a file of its own");
            };
            self.table = Some(rows.into_iter());
            self.place = Place { number: 1, counts_rows: true, ..place };
            return self.next_record();
        }
        record(text, place).map(Some)
    }
}

fn record(text: Vec<u8>, place: Place) -> Result<Record> {
    if text.len() > MAX_ROW_BYTES {
        return Err(fault_in(&text, &place).unwrap_or_else(|| place.too_large()));
    }
    Ok(Record { place, bytes: text.len(), body: Body::Json(text, None) })
}

/// Rows that lack their last bracket look like one deep or huge row, and deserve the better message.
fn fault_in(text: &[u8], place: &Place) -> Option<anyhow::Error> {
    let error = serde_json::from_slice::<serde::de::IgnoredAny>(text).err().filter(|error| !error.is_eof())?;
    Some(parse::malformed(&error, place))
}

#[derive(Default)]
struct Scanner {
    depth: usize,
    lines: u64,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    /// How many of `bytes` belong to the row, if it ends among them or turns out to be beyond saving.
    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let last = bytes.iter().position(|&byte| self.step(byte));
        last.map(|last| last + 1)
    }

    /// Whether the row ends with `byte`.
    #[inline]
    fn step(&mut self, byte: u8) -> bool {
        match (self.in_string, byte) {
            (true, b'\n') => return true,
            (true, _) if self.escaped => self.escaped = false,
            (true, b'\\') => self.escaped = true,
            (_, b'"') => self.in_string = !self.in_string,
            (false, b'{' | b'[') => self.depth += 1,
            (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
            (false, b'\n') => self.lines += 1,
            _ => {}
        }
        self.depth == 0 || self.depth > MAX_DEPTH
    }
}
