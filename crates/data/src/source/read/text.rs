//! Plain text: each line that is not blank is a row, with one column, `text`.

use std::io::{BufRead, Read};

use anyhow::Result;

use super::{Body, Input, MAX_ROW_BYTES, Place, Record, RecordReader};
use crate::source::row::Row;

pub(super) struct TextReader {
    pub input: Input,
    pub place: Place,
}

impl RecordReader for TextReader {
    fn next_record(&mut self) -> Result<Option<Record>> {
        loop {
            let place = self.place.clone();
            self.place.number += 1;
            let mut line = Vec::new();
            let mut limited = (&mut self.input).take(MAX_ROW_BYTES as u64 + 1);
            let bytes = limited.read_until(b'\n', &mut line).map_err(|error| place.unreadable(error))?;
            if bytes == 0 {
                return Ok(None);
            } else if bytes > MAX_ROW_BYTES {
                return Err(place.too_large());
            }
            let line = std::str::from_utf8(&line).map_err(|_| place.not_utf8())?.trim_end_matches(['\r', '\n']);
            if !line.trim().is_empty() {
                return Ok(Some(Record { place, bytes, body: Body::Parsed(Row::of_text(line)) }));
            }
        }
    }
}
