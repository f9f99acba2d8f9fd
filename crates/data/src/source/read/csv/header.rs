//! Finds a table's separator and its header, below any title or notes.
//!
//! A dialect sniffer such as csv-nose judges by the rows, and so splits a column of prose at its spaces or semicolons.

use std::cmp::Reverse;
use std::io::Cursor;

use super::cells::Cells;
use crate::source::row::TEXT_COLUMN;

/// The last wins a tie.
const SEPARATORS: [u8; 4] = *b"|\t;,";
/// How many records are looked at.
const SAMPLED: usize = 24;
const MAX_NAME_WORDS: usize = 4;
/// Further down in a text file, a table is part of the prose.
const MAX_LINES_ABOVE_TEXT_TABLE: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub separator: u8,
    /// How many records with text come before the header.
    pub above: usize,
}

impl Layout {
    /// From the file's first bytes. The separator is the one that a `sep=` line names, or else the one that splits
    /// the header. If none does, it is the one that the file's name says.
    pub fn of(head: &[u8], is_named_tsv: bool) -> Self {
        let first_line = head.trim_ascii_start().split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
        let separators = match first_line.strip_prefix(b"\"").unwrap_or(first_line) {
            [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator, ..] => std::slice::from_ref(separator),
            _ => &SEPARATORS,
        };
        let rank = |&separator: &u8| {
            let records = sample(head, separator);
            let above = header_index(&records);
            let (names, width) = records.get(above).map_or((0, 0), |header| (header.filled(), header.width()));
            let fits = names > 1 && fits_next(&records, above);
            let is_expected = is_named_tsv && separator == b'\t';
            ((fits, names > 1, is_expected, Reverse(above), names, width), Self { separator, above })
        };
        separators
            .iter()
            .map(rank)
            .max_by_key(|(rank, _)| *rank)
            .map_or(Self { separator: b',', above: 0 }, |best| best.1)
    }
}

/// Whether a file that starts with `head` is surely a table and not prose.
pub(in crate::source::read) fn is_table(head: &[u8]) -> bool {
    let Layout { separator, above } = Layout::of(head, false);
    let records = sample(head, separator);
    let [header, rows @ ..] = &records[above..] else { return false };
    // The last row may be cut short.
    let whole = if rows.len() > 1 { &rows[..rows.len() - 1] } else { rows };
    let is_regular = header.filled() > 1 && !rows.is_empty() && whole.iter().all(|row| row.width() == header.width());
    // Prose has a space after its commas, and no tabs but to indent.
    let has_names = header.has_only_names() && !header.cells.iter().any(|cell| cell.starts_with(' '));
    is_regular && above <= MAX_LINES_ABOVE_TEXT_TABLE && (has_names || (separator == b'\t' && rows.len() > 1))
}

struct Sampled {
    cells: Vec<String>,
    follows_gap: bool,
}

fn sample(head: &[u8], separator: u8) -> Vec<Sampled> {
    let mut cells = Cells::new(Cursor::new(head.to_vec()), separator);
    let next = || {
        cells.advance().ok()?.then(|| Sampled {
            cells: cells.iter().map(|cell| String::from_utf8_lossy(cell).into_owned()).collect(),
            follows_gap: cells.follows_gap,
        })
    };
    std::iter::from_fn(next).take(SAMPLED).collect()
}

/// The first record, unless a later one has only names and nothing above it could be a header.
fn header_index(records: &[Sampled]) -> usize {
    let first = records.iter().take_while(|record| record.is_directive()).count();
    let is_header = |&index: &usize| {
        let is_note = |above: usize| {
            let is_set_off = records[above + 1..=index].iter().any(|record| record.follows_gap);
            records[above].is_note_above(&records[index], is_set_off)
        };
        records[index].has_only_names() && fits_next(records, index) && (first..index).all(is_note)
    };
    (first + 1..records.len()).find(is_header).unwrap_or(first)
}

fn fits_next(records: &[Sampled], index: usize) -> bool {
    records.get(index + 1).is_none_or(|next| next.width() >= records[index].filled())
}

impl Sampled {
    fn width(&self) -> usize {
        self.cells.len()
    }

    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    /// Excel's `sep=;`, or PowerShell's `#TYPE`.
    fn is_directive(&self) -> bool {
        let first = self.cells[0].to_lowercase();
        first.starts_with("#type ") || (first.starts_with("sep=") && first.len() <= "sep=;".len())
    }

    fn has_only_names(&self) -> bool {
        self.cells.iter().map(|cell| cell.trim()).all(|cell| {
            let is_sentence = cell.split_whitespace().count() > MAX_NAME_WORDS || cell.ends_with(['.', '?', '!']);
            cell.is_empty() || (cell.contains(char::is_alphabetic) && !is_sentence && !cell.contains(['\n', '{', '}']))
        })
    }

    /// Whether it is the whole header of a table of one column, such as `text`.
    fn is_lone_name(&self) -> bool {
        let name = self.cells[0].trim();
        let is_identifier = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        self.filled() == 1 && (is_identifier || name.eq_ignore_ascii_case(TEXT_COLUMN))
    }

    /// `is_set_off` says that an empty row lies between the two.
    fn is_note_above(&self, header: &Self, is_set_off: bool) -> bool {
        // A lone `#` heads a column of numbers.
        let is_marked = is_set_off || self.cells[0].strip_prefix('#').is_some_and(|comment| !comment.is_empty());
        match header.filled() {
            1 => is_marked && header.is_lone_name() && !self.is_lone_name(),
            names if is_marked => self.filled() < names && !self.cells[0].is_empty() || !self.has_only_names(),
            _ => self.filled() == 1 && !self.is_lone_name(),
        }
    }
}
