//! A table's records, each as cells and as it was typed, since the parser forgives any misplaced quotation mark.

use std::io::{self, BufRead, Cursor, Read};

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use memchr::{memchr, memchr2_iter};

use crate::source::read::MAX_ROW_BYTES;

/// How a record uses quotation marks, from the weakest sign of CSV's quoting to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Quoting {
    None,
    /// Only inside cells that do not start with one, which no program that quotes cells writes.
    Stray,
    /// Around a cell.
    Wrapped,
    /// Around a cell, and doubled inside it.
    Doubled,
    /// A cell that opens on this line never closes.
    Unclosed(u64),
    /// A cell that opens on this line goes on after the next mark.
    Overrun(u64),
}

pub(super) struct Cells {
    input: Box<dyn BufRead + Send>,
    parser: Reader,
    pub separator: u8,
    /// The record as it is in the file, with its line end.
    typed: Vec<u8>,
    /// The cells end to end, and where each ends; both have room to spare.
    text: Vec<u8>,
    ends: Vec<usize>,
    count: usize,
    /// Where the record starts.
    pub line: u64,
    next_line: u64,
    /// The parser ends a record at the `\r` of a `\r\n`.
    is_after_return: bool,
    /// Whether an empty row came before the record.
    pub follows_gap: bool,
}

impl Cells {
    pub fn new(input: impl BufRead + Send + 'static, separator: u8) -> Self {
        Self {
            input: Box::new(input),
            parser: ReaderBuilder::new().delimiter(separator).build(),
            separator,
            typed: Vec::new(),
            text: vec![0; 1 << 10],
            ends: vec![0; 16],
            count: 0,
            line: 1,
            next_line: 1,
            is_after_return: false,
            follows_gap: false,
        }
    }

    /// Moves to the next record that has any text, and says whether there is one.
    pub fn advance(&mut self) -> io::Result<bool> {
        let expected_line = self.next_line;
        while self.read_record()? {
            let has_text = self.iter().any(|cell| !cell.trim_ascii().is_empty());
            if has_text || self.is_too_large() || matches!(self.quoting(), Quoting::Unclosed(_)) {
                self.follows_gap = self.line > expected_line;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Stops early in a record past the limit, so that a quote left open cannot pull the whole file into memory.
    fn read_record(&mut self) -> io::Result<bool> {
        self.typed.clear();
        (self.count, self.line) = (0, self.next_line);
        let mut length = 0;
        while !self.is_too_large() {
            let input = self.input.fill_buf()?;
            let (result, read, written, ended) =
                self.parser.read_record(input, &mut self.text[length..], &mut self.ends[self.count..]);
            self.typed.extend_from_slice(&input[..read]);
            self.input.consume(read);
            (length, self.count) = (length + written, self.count + ended);
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::OutputFull => self.text.resize(2 * self.text.len(), 0),
                ReadRecordResult::OutputEndsFull => self.ends.resize(2 * self.ends.len(), 0),
                ReadRecordResult::Record => break,
                ReadRecordResult::End => return Ok(false),
            }
        }
        let blank = self.typed.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        self.line +=
            count_lines(&self.typed[usize::from(self.is_after_return && self.typed.starts_with(b"\n"))..blank]);
        self.typed.drain(..blank);
        self.next_line = self.line + count_lines(&self.typed);
        self.is_after_return = self.typed.ends_with(b"\r");
        Ok(true)
    }

    /// From this record on, which is read again, quotation marks are text.
    pub fn reread_as_typed(&mut self) -> io::Result<bool> {
        let rest = std::mem::replace(&mut self.input, Box::new(io::empty()));
        self.input = Box::new(Cursor::new(std::mem::take(&mut self.typed)).chain(rest));
        self.parser = ReaderBuilder::new().delimiter(self.separator).quoting(false).build();
        (self.next_line, self.is_after_return) = (self.line, false);
        self.advance()
    }

    pub fn is_too_large(&self) -> bool {
        self.typed.len() > MAX_ROW_BYTES
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let ends = &self.ends[..self.count];
        std::iter::once(&0).chain(ends).zip(ends).map(|(&start, &end)| &self.text[start..end])
    }

    /// The lines of the record that have any text.
    pub fn typed_lines(&self) -> impl Iterator<Item = &[u8]> {
        self.typed.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.trim_ascii().is_empty())
    }

    pub fn quoting(&self) -> Quoting {
        if memchr(b'"', &self.typed).is_none() {
            return Quoting::None;
        }
        let (typed, mut start, mut strongest) = (&self.typed, 0, Quoting::Stray);
        while start < typed.len() {
            let line = || self.line + count_lines(&typed[..start]);
            let mut at = start;
            // A doubled mark closes the cell and opens it again.
            while typed.get(at) == Some(&b'"') {
                let Some(length) = memchr(b'"', &typed[at + 1..]) else { return Quoting::Unclosed(line()) };
                strongest = strongest.max(if at == start { Quoting::Wrapped } else { Quoting::Doubled });
                at += length + 2;
            }
            let end = memchr(self.separator, &typed[at..]).map_or(typed.len(), |length| at + length);
            if at > start && !typed[at..end].trim_ascii().is_empty() {
                return Quoting::Overrun(line());
            }
            start = end + 1;
        }
        strongest
    }
}

/// A line ends in `\n`, `\r\n` or `\r`.
fn count_lines(bytes: &[u8]) -> u64 {
    memchr2_iter(b'\n', b'\r', bytes).filter(|&at| !bytes[..=at].ends_with(b"\r\n")).count() as u64
}
