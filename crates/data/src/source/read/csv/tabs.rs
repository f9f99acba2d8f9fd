//! What a quotation mark at the start of a cell means in a table with tabs.
//!
//! TSV proper has no quoting, but pandas and spreadsheets quote its cells as CSV's. One file does one or the other.

use std::io;

use super::cells::{Cells, Quoting};

pub(super) enum Marks {
    QuoteCells,
    AreText,
    /// Both readings give a whole table, and they differ from this line on.
    Unclear(u64),
}

/// Reads `cells` from the start, up to the first record that only one reading explains. `above` is as in the layout.
pub(super) fn meaning_of_marks(mut cells: Cells, above: usize) -> io::Result<Marks> {
    let (mut index, mut width, mut first_doubt, mut has_stray_marks) = (0, 0, None, false);
    while cells.advance()? {
        if index == above {
            width = cells.count();
        }
        let fits_as_typed = || cells.typed_lines().all(|line| line.split(|&byte| byte == b'\t').count() == width);
        match cells.quoting() {
            Quoting::None => {}
            Quoting::Stray => has_stray_marks = true,
            Quoting::Unclosed(_) | Quoting::Overrun(_) => return Ok(Marks::AreText),
            _ if index <= above || !fits_as_typed() => return Ok(Marks::QuoteCells),
            _ if cells.count() != width => return Ok(Marks::AreText),
            Quoting::Doubled if cells.typed_lines().count() == 1 => return Ok(Marks::QuoteCells),
            Quoting::Wrapped | Quoting::Doubled => _ = first_doubt.get_or_insert(cells.line),
        }
        index += 1;
    }
    Ok(first_doubt.filter(|_| !has_stray_marks).map_or(Marks::AreText, Marks::Unclear))
}
