//! Marks around a chat's texts, which show where a template puts each and whether it prints it at all.
//!
//! Searching the rendering for the texts would not do: an answer of `yes` may stand in the question too.

use std::ops::Range;

use similar::{Algorithm, DiffOp, capture_diff_slices};

/// Plain letters, which no escaping changes, in an order that no text has.
const OPENING: &str = "Zq7Xv";
const CLOSING: &str = "vX7qZ";
/// Past this many bytes of difference, a template treats marked texts so unlike plain ones that nothing can be told.
const MAX_DIFFERENCE: usize = 1 << 12;

/// `text` as piece `number`. The marks go inside its outer whitespace, which templates trim.
pub(super) fn marked(text: &str, number: usize) -> String {
    let (start, end) = (text.len() - text.trim_start().len(), text.trim_end().len());
    let [open, close] = [2 * number, 2 * number + 1];
    format!("{}{OPENING}{open}{CLOSING}{}{OPENING}{close}{CLOSING}{}", &text[..start], &text[start..end], &text[end..])
}

/// `tag` split by a mark of no piece, so that a template does not recognise it.
pub(super) fn disguised(tag: &str) -> String {
    format!("{}{OPENING}{CLOSING}{}", &tag[..2], &tag[2..])
}

/// A rendering without its marks.
pub(super) struct Unmarked {
    pub text: String,
    /// Where each mark first stood: two for each piece.
    positions: Vec<Option<usize>>,
}

impl Unmarked {
    pub fn new(rendering: &str, pieces: usize) -> Self {
        let mut parts = rendering.split(OPENING);
        let (mut text, mut positions) = (String::with_capacity(rendering.len()), vec![None; 2 * pieces]);
        text.push_str(parts.next().unwrap_or_default());
        for part in parts {
            let digits = part.bytes().take_while(u8::is_ascii_digit).count();
            let Some(rest) = part[digits..].strip_prefix(CLOSING) else {
                text.extend([OPENING, part]);
                continue;
            };
            if let Some(position) = part[..digits].parse().ok().and_then(|number: usize| positions.get_mut(number)) {
                position.get_or_insert(text.len());
            }
            text.push_str(rest);
        }
        Self { text, positions }
    }

    /// With the marks moved onto `plain`, the rendering of the unmarked chat. The two differ only where a template
    /// tests how a text starts or ends, or takes a switch such as `/no_think` out of it.
    pub fn onto(mut self, plain: &str) -> Option<Self> {
        if self.text == plain {
            return Some(self);
        } else if self.text.len().abs_diff(plain.len()) > MAX_DIFFERENCE {
            return None;
        }
        let changes = capture_diff_slices(Algorithm::Myers, self.text.as_bytes(), plain.as_bytes());
        for position in self.positions.iter_mut().flatten() {
            let moved = match changes.get(changes.partition_point(|change| change.old_range().end <= *position)) {
                Some(DiffOp::Equal { old_index, new_index, .. }) => new_index + *position - old_index,
                Some(change) => change.new_range().start,
                None => plain.len(),
            };
            *position = plain.floor_char_boundary(moved);
        }
        Some(Self { text: plain.into(), ..self })
    }

    /// Where each piece lies, if all of it was printed.
    pub fn places(&self) -> Vec<Option<Range<usize>>> {
        self.positions.chunks(2).map(|marks| Some(marks[0]?..marks[1]?).filter(|at| at.start <= at.end)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn each_text_is_found_where_it_was_put(texts in prop::collection::vec("[ \n]?(a|é|Zq7Xv|7| ){0,4}b ?", 1..6)) {
            let pieces: Vec<_> = texts.iter().enumerate().map(|(number, text)| marked(text, number)).collect();
            let plain = format!("##{}", texts.join("|"));
            let unmarked = Unmarked::new(&pieces.join("|"), texts.len() + 1).onto(&plain).unwrap();
            let found: Vec<_> = unmarked.places().into_iter().map(|place| Some(&plain[place?])).collect();
            prop_assert_eq!(found, texts.iter().map(|text| Some(text.trim())).chain([None]).collect::<Vec<_>>());
        }
    }
}
