//! Plain text for continued pretraining: documents end to end, cut into full rows.
//!
//! Until then a document, or a passage of a text file, is one example of any length.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::example::{Example, Examples, Source};

/// The tokens of `source` that lie in `range`, counted through all of its examples.
pub(crate) fn tokens_in(source: Source, range: Range<usize>) -> Source {
    Arc::new(move || {
        let (mut examples, mut start, Range { start: first, end }) = (source(), 0, range.clone());
        Box::new(std::iter::from_fn(move || {
            while start < end {
                let example = match examples.next()? {
                    Ok(example) => example,
                    failure => return Some(failure),
                };
                let own = first.saturating_sub(start)..(end - start).min(example.token_count());
                start += example.token_count();
                if !own.is_empty() {
                    return Some(Ok(Example::learned_whole(example.ids()[own].to_vec())));
                }
            }
            None
        }))
    })
}

/// Rows of `width` tokens, and then what is left. Each document's part of a row is a sequence of its own.
pub(crate) fn rows(source: Source, width: usize, eos: u32) -> Source {
    Arc::new(move || {
        Box::new(Cutter { documents: source(), ids: Default::default(), width, eos, starts_document: true })
    })
}

struct Cutter {
    documents: Examples,
    /// What is left of the example in hand.
    ids: std::vec::IntoIter<u32>,
    width: usize,
    eos: u32,
    starts_document: bool,
}

impl Cutter {
    /// Empty at the end of the text.
    fn next_row(&mut self) -> Result<Example> {
        let (mut sequences, mut sequence, mut length) = (Vec::new(), Vec::new(), 0);
        while length < self.width {
            let Some(id) = self.ids.next() else {
                let Some(document) = self.documents.next().transpose()? else { break };
                self.ids = document.into_ids().into_iter();
                continue;
            };
            sequence.push(id);
            length += 1;
            // Some tokenizers start a document with the same token that ends it.
            self.starts_document = id == self.eos && !self.starts_document;
            if self.starts_document {
                sequences.push(std::mem::take(&mut sequence));
            }
        }
        sequences.push(sequence);
        Ok(Example::packed(sequences.into_iter().filter(|ids| !ids.is_empty()).map(Example::learned_whole)))
    }
}

impl Iterator for Cutter {
    type Item = Result<Example>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.next_row() {
                Ok(row) if row.token_count() == 0 => return None,
                // A lone last token predicts nothing.
                Ok(row) if row.target_count() == 0 => {}
                row => return Some(row),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const EOS: u32 = 0;

    fn source(documents: Vec<Vec<u32>>) -> Source {
        Arc::new(move || Box::new(documents.clone().into_iter().map(Example::learned_whole).map(Ok)))
    }

    fn all(source: Source) -> Vec<Example> {
        source().map(Result::unwrap).collect()
    }

    #[test]
    fn passages_join_and_a_first_token_that_is_eos_ends_nothing() {
        let rows = all(rows(source(vec![vec![EOS, 1, 2], vec![3, EOS], vec![EOS, 4, EOS]]), 8, EOS));
        assert_eq!(rows.iter().map(Example::bounds).collect::<Vec<_>>(), [[0, 5, 8]]);
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn rows_are_full_lose_nothing_and_keep_documents_apart(
            lengths in prop::collection::vec(1usize..30, 1..12),
            width in 3usize..16,
        ) {
            let documents: Vec<_> = (1..).zip(lengths).map(|(id, length)| [vec![id; length], vec![EOS]].concat()).collect();
            let mut expected = documents.concat();
            if expected.len() % width == 1 {
                expected.pop();
            }
            let rows = all(rows(source(documents), width, EOS));
            prop_assert_eq!(rows.iter().map(Example::ids).collect::<Vec<_>>(), Vec::from_iter(expected.chunks(width)));
            for row in &rows {
                let pieces = row.ids().split_inclusive(|&id| id == EOS);
                prop_assert!(row.sequences().map(|sequence| sequence.ids).eq(pieces));
                prop_assert_eq!(row.target_count(), row.token_count() - row.sequences().count());
            }
        }

        #[test]
        fn a_range_of_tokens_ignores_where_examples_end(piece in 1usize..9, start in 0usize..50, length in 0usize..50) {
            let ids = Vec::from_iter(0..40);
            let pieces = source(ids.chunks(piece).map(Vec::from).collect());
            let taken = all(tokens_in(pieces, start..start + length)).into_iter().flat_map(Example::into_ids);
            prop_assert!(taken.eq(ids.into_iter().skip(start).take(length)));
        }
    }
}
