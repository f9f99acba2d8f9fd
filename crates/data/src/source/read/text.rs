//! Plain text: each line that is not blank is a row, with one column, `text`.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use anyhow::Result;

use super::file::BUFFER_BYTES;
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
            place.check_nuls(&line)?;
            let line = std::str::from_utf8(&line).map_err(|_| place.not_utf8())?.trim_end_matches(['\r', '\n']);
            if !line.trim().is_empty() {
                return Ok(Some(Record { place, bytes, body: Body::Parsed(Row::of_text(line)) }));
            }
        }
    }
}

/// Gives `\n` for `\r` if that alone ends the file's lines, as on old Macs.
pub(super) fn with_line_feeds(mut input: Input) -> io::Result<Input> {
    let mut head = Vec::new();
    input.by_ref().take(BUFFER_BYTES as u64).read_until(b'\n', &mut head)?;
    let has_only_returns = !head.ends_with(b"\n") && head.contains(&b'\r');
    let whole = Cursor::new(head).chain(input);
    let lines: Box<dyn Read + Send> = if has_only_returns { Box::new(ReturnsAsFeeds(whole)) } else { Box::new(whole) };
    Ok(BufReader::with_capacity(BUFFER_BYTES, lines))
}

struct ReturnsAsFeeds<R>(R);

impl<R: Read> Read for ReturnsAsFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        buffer[..count].iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        Ok(count)
    }
}
