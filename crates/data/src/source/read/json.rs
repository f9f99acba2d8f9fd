//! JSON rows: one to a line, one after another over many lines, or in one list. The name of the file does not matter.
//!
//! This only finds where each row ends, so that a list of any size takes no more memory than its largest row.

use std::io::BufRead;

use anyhow::Result;
use flashover_files::{mistake, refuse};

use super::{Body, Input, MAX_ROW_BYTES, Place, Record, RecordReader};
use crate::source::row::Row;

const MAX_DEPTH: usize = 64;

pub(super) struct JsonReader {
    input: Input,
    /// The line of the next byte.
    place: Place,
    in_list: bool,
}

impl JsonReader {
    pub fn new(input: Input, place: Place) -> Self {
        Self { input, place, in_list: false }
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
                Some(_) => {
                    let found = String::from_utf8_lossy(&buffer[..buffer.len().min(40)]);
                    let found = found.lines().next().unwrap_or_default();
                    refuse!("{}: a row should be a JSON object, {{...}}, but this one starts {found:?}", self.place);
                }
            }
            self.input.consume(1);
        }
    }
}

impl RecordReader for JsonReader {
    fn next_record(&mut self) -> Result<Option<Record>> {
        if !self.find_row()? {
            return Ok(None);
        }
        let place = self.place.clone();
        let (mut text, mut scanner) = (Vec::new(), Scanner::default());
        loop {
            let buffer = self.input.fill_buf().map_err(|error| place.unreadable(error))?;
            let end = scanner.find_end(buffer);
            let taken = end.unwrap_or(buffer.len());
            text.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
            if scanner.depth > MAX_DEPTH || text.len() > MAX_ROW_BYTES {
                // Rows that lack their last bracket look like one deep or huge row, and deserve the better message.
                return Err(match serde_json::from_slice::<serde::de::IgnoredAny>(&text) {
                    Err(error) if !error.is_eof() => malformed(&error, &place),
                    _ if text.len() > MAX_ROW_BYTES => place.too_large(),
                    _ => mistake!("{place}: the row is nested past the limit of {MAX_DEPTH} levels"),
                });
            }
            if end.is_some() || taken == 0 {
                self.place.number += scanner.lines;
                return Ok(Some(Record { place, bytes: text.len(), body: Body::Json(text, None) }));
            }
        }
    }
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
        let last = bytes.iter().position(|&byte| {
            match (self.in_string, byte) {
                (true, b'\n') => return true,
                (true, _) if self.escaped => self.escaped = false,
                (true, b'\\') => self.escaped = true,
                (_, b'"') => self.in_string = !self.in_string,
                (false, b'{' | b'[') => self.depth += 1,
                (false, b'}' | b']') => self.depth -= 1,
                (false, b'\n') => self.lines += 1,
                _ => {}
            }
            self.depth == 0 || self.depth > MAX_DEPTH
        });
        last.map(|last| last + 1)
    }
}

pub(super) fn parse(text: &[u8], place: &Place) -> Result<Row> {
    let text = std::str::from_utf8(text).map_err(|_| place.not_utf8())?;
    Ok(Row::of_json(serde_json::from_str(text).map_err(|error| malformed(&error, place))?, text))
}

fn malformed(error: &serde_json::Error, place: &Place) -> anyhow::Error {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    match (error.line(), error.column()) {
        (0 | 1, column) => mistake!("{place}: the row is not valid JSON: {cause}, at its character {column}"),
        (2, 0) => mistake!("{place}: the row is not valid JSON: it is not closed where its line ends"),
        (line, _) => {
            mistake!("{place}: the row is not valid JSON: {cause}, on line {}", place.number + line as u64 - 1)
        }
    }
}
