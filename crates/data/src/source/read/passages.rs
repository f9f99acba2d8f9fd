//! A text file as one document, a passage at a time, so that its size does not matter and all cores tokenize it.

use std::io::{BufRead, Read};
use std::ops::Range;

use anyhow::Result;

use super::{Body, Input, Place, Record, RecordReader};

/// Tests cut often.
const PASSAGE_BYTES: usize = if cfg!(test) { 300 } else { 64 << 10 };
/// A passage is tokenized with this much of its neighbours, so that a cut changes no token.
const CONTEXT_BYTES: usize = if cfg!(test) { 64 } else { 1 << 10 };

pub(crate) struct Passage {
    /// With the context on either side, of which there is none at the ends of the file.
    pub text: String,
    /// The passage itself, in bytes of `text`.
    pub own: Range<usize>,
}

pub(super) struct PassageReader {
    input: Input,
    /// Of the start of `buffer`.
    place: Place,
    buffer: Vec<u8>,
    /// Where the next passage starts in `buffer`.
    start: usize,
}

impl PassageReader {
    pub fn new(input: Input, place: Place) -> Self {
        Self { input, place, buffer: Vec::new(), start: 0 }
    }

    /// Reads until `buffer` is longer than `length`, and says whether the file had that much.
    fn fill(&mut self, length: usize) -> Result<bool> {
        while self.buffer.len() <= length {
            let read = (&mut self.input).take(PASSAGE_BYTES as u64).read_until(b'\n', &mut self.buffer);
            if read.map_err(|error| self.place_of(self.buffer.len()).unreadable(error))? == 0 {
                return Ok(false);
            }
            if self.buffer.ends_with(b"\r\n") {
                self.buffer.remove(self.buffer.len() - 2);
            }
        }
        Ok(true)
    }

    fn place_of(&self, at: usize) -> Place {
        let lines = self.buffer[..at].iter().filter(|&&byte| byte == b'\n').count();
        self.place.at(self.place.number + lines as u64)
    }

    /// The start of the character that byte `at` belongs to.
    fn boundary(&self, at: usize) -> usize {
        (at - 3..=at).rev().find(|&at| self.buffer[at] & 0xC0 != 0x80).unwrap_or(at)
    }
}

impl RecordReader for PassageReader {
    fn next_record(&mut self) -> Result<Option<Record>> {
        let cut = self.start + PASSAGE_BYTES;
        let [next_context, end, context_end] = match self.fill(cut + CONTEXT_BYTES)? {
            true => [cut - CONTEXT_BYTES, cut, cut + CONTEXT_BYTES].map(|at| self.boundary(at)),
            false if self.buffer.is_empty() => return Ok(None),
            false => [self.buffer.len(); 3],
        };
        self.place.check_nuls(&self.buffer[..context_end])?;
        let text = std::str::from_utf8(&self.buffer[..context_end]);
        let text = text.map_err(|error| self.place_of(error.valid_up_to()).not_utf8())?.to_owned();
        let body = Body::Passage(Passage { text, own: self.start..end });
        let record = Record { place: self.place_of(self.start), bytes: context_end, body };
        (self.place, self.start) = (self.place_of(next_context), end - next_context);
        self.buffer.drain(..next_context);
        Ok(Some(record))
    }
}
