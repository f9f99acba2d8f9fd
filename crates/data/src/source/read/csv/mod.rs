//! Tables with a header line, separated by commas, semicolons, tabs or bars. Every cell is text.

mod cells;
mod header;
mod tabs;

use std::collections::HashSet;
use std::io::{Cursor, Read};

use anyhow::Result;
use flashover_files::{printable, refuse};
use indicatif::ProgressBar;
use serde_json::Map;

use self::cells::{Cells, Quoting};
use self::header::Layout;
pub(super) use self::header::is_table;
use self::tabs::Marks;
use super::file::{BUFFER_BYTES, extension};
use super::{Body, Input, Place, Record, RecordReader};

const QUOTING_RULE: &str = "put the whole cell in quotation marks, and double each mark that is part of its text";

pub(super) struct CsvReader {
    cells: Cells,
    layout: Layout,
    is_named_tsv: bool,
    /// Whether a mark at the start of a cell quotes it. With tabs, that is unknown until the first such cell.
    marks_quote: Option<bool>,
    header: Vec<String>,
    /// Whether the header has a space after each separator, which in the rows is then no part of a cell.
    is_spaced: bool,
    place: Place,
}

impl CsvReader {
    pub fn new(mut input: Input, place: Place) -> Result<Self> {
        let mut head = Vec::new();
        input.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut head)?;
        let is_named_tsv = extension(&place.file.path).as_deref() == Some("tsv");
        let layout = Layout::of(&head, is_named_tsv);
        let cells = Cells::new(Cursor::new(head).chain(input), layout.separator);
        let marks_quote = (layout.separator != b'\t').then_some(true);
        Ok(Self { cells, layout, is_named_tsv, marks_quote, header: Vec::new(), is_spaced: false, place })
    }

    fn read_header(&mut self) -> Result<()> {
        for _ in 0..self.layout.above {
            self.next_cells()?;
        }
        let cells = self.next_cells()?.unwrap_or_default();
        self.is_spaced = cells.len() > 1 && cells[1..].iter().all(|name| name.starts_with(' '));
        self.header = cells.iter().map(|name| name.trim().to_owned()).collect();
        let mut seen = HashSet::new();
        if let Some(name) = self.header.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            refuse!("{}: the header names `{:.60}` twice; rename one of the columns", self.place, printable(name));
        }
        Ok(())
    }

    /// The cells of the next record that has any text.
    fn next_cells(&mut self) -> Result<Option<Vec<String>>> {
        let has_record = self.cells.advance();
        self.place.number = self.cells.line;
        if !has_record.map_err(|error| self.place.unreadable(error))? {
            return Ok(None);
        }
        if self.marks_quote != Some(false) {
            self.check_marks()?;
        }
        if self.cells.is_too_large() {
            return Err(self.place.too_large());
        }
        let cell = |bytes| Ok(std::str::from_utf8(bytes).map_err(|_| self.place.not_utf8())?.replace("\r\n", "\n"));
        self.cells.iter().map(cell).collect::<Result<_>>().map(Some)
    }

    fn check_marks(&mut self) -> Result<()> {
        let quoting = self.cells.quoting();
        if self.marks_quote.is_none() && quoting > Quoting::Stray {
            let marks_quote = self.marks_quote_cells_between_tabs()?;
            self.marks_quote = Some(marks_quote);
            if !marks_quote {
                return self.cells.reread_as_typed().map(drop).map_err(|error| self.place.unreadable(error));
            }
        }
        let (line, fault) = match quoting {
            Quoting::Unclosed(line) if self.cells.is_too_large() => {
                (line, "the row is larger than the limit of 16 MiB, or a quotation mark opens a cell and never closes")
            }
            Quoting::Unclosed(line) => (line, "a quotation mark opens a cell and never closes"),
            Quoting::Overrun(line) => {
                (line, "a quotation mark opens a cell, and the next one is not at the cell's end")
            }
            _ => return Ok(()),
        };
        refuse!("{}: {fault}; {QUOTING_RULE}", self.place.at(line))
    }

    fn marks_quote_cells_between_tabs(&self) -> Result<bool> {
        let from_start = self.place.file.text(&ProgressBar::hidden());
        let marks = from_start.and_then(|input| tabs::meaning_of_marks(Cells::new(input, b'\t'), self.layout.above));
        match marks.map_err(|error| self.place.unreadable(error))? {
            Marks::Unclear(line) if self.is_named_tsv => refuse!(
                "{}: the quotation marks around a cell may be part of its text, or may quote it as in CSV; if they \
                 quote it, rename the file to end in .csv, and if they are text, {QUOTING_RULE}",
                self.place.at(line)
            ),
            marks => Ok(!matches!(marks, Marks::AreText)),
        }
    }

    fn row_of(&self, mut cells: Vec<String>) -> Result<Record> {
        // Where semicolons separate cells, a lone column is saved with no quotes around its prose's commas.
        let is_prose = || self.cells.quoting() <= Quoting::Stray && cells[1..].iter().all(|cell| cell.starts_with(' '));
        if self.header.len() == 1 && cells.len() > 1 && self.layout.separator == b',' && is_prose() {
            cells = vec![cells.join(",")];
        }
        let (place, found, expected) = (self.place.clone(), cells.len(), self.header.len());
        let named = self.header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if found < named || cells.iter().skip(expected).any(|cell| !cell.trim().is_empty()) {
            refuse!(
                "{place}: the row has {found} cells and the header {expected}; the header must name every column, and \
                 a cell that holds the separator or a line break must be in quotes. The row starts `{:.40}`",
                printable(&cells[0])
            );
        }
        for cell in cells.iter_mut().skip(1).filter(|cell| self.is_spaced && cell.starts_with(' ')) {
            cell.remove(0);
            if cell.starts_with('"') && self.marks_quote == Some(true) {
                refuse!("{place}: a space comes between the separator and a cell's quotation mark; remove the space");
            }
        }
        let bytes = cells.iter().map(String::len).sum();
        let columns: Map<_, _> = self.header.iter().cloned().zip(cells.into_iter().map(Into::into)).collect();
        Ok(Record { place, bytes, body: Body::Parsed(columns.into()) })
    }
}

impl RecordReader for CsvReader {
    fn next_record(&mut self) -> Result<Option<Record>> {
        if self.header.is_empty() {
            self.read_header()?;
        }
        while let Some(cells) = self.next_cells()? {
            // Files joined by `cat` repeat their header, each with its byte-order mark.
            let is_header = cells.iter().map(|cell| cell.trim_start_matches('\u{feff}').trim()).eq(&self.header);
            if !is_header || cells.len() == 1 {
                return self.row_of(cells).map(Some);
            }
        }
        Ok(None)
    }
}
