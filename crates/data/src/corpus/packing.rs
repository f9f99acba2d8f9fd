//! Bins whole examples into rows of a fixed capacity.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use crate::example::{Example, Examples, Source};

/// Examples are packed among their neighbours, this many tokens at a time, so that memory stays bounded.
const WINDOW_TOKENS: usize = 4 << 20;
const WINDOW_EXAMPLES: usize = 1 << 15;

/// An example that is longer than `capacity` gets a row of its own.
pub(crate) fn packed(source: Source, capacity: usize) -> Source {
    Arc::new(move || {
        let mut examples = source().fuse();
        let windows = std::iter::from_fn(move || next_window(&mut examples, WINDOW_EXAMPLES).transpose());
        Box::new(windows.flat_map(move |window| -> Examples {
            match window {
                Ok(window) => Box::new(pack(window, capacity).into_iter().map(Ok)),
                Err(error) => Box::new(std::iter::once(Err(error))),
            }
        }))
    })
}

/// The next `most` examples, or fewer if they are long.
pub(crate) fn next_window(
    examples: &mut impl Iterator<Item = Result<Example>>,
    most: usize,
) -> Result<Option<Vec<Example>>> {
    let (mut window, mut tokens) = (Vec::new(), 0);
    while window.len() < most && tokens < WINDOW_TOKENS {
        let Some(example) = examples.next().transpose()? else { break };
        tokens += example.token_count();
        window.push(example);
    }
    Ok(Some(window).filter(|window| !window.is_empty()))
}

/// Best fit decreasing: longest first, each into the row that it leaves fullest.
fn pack(mut examples: Vec<Example>, capacity: usize) -> Vec<Example> {
    examples.sort_by_key(|example| Reverse(example.token_count()));
    let mut rows: Vec<Vec<Example>> = Vec::new();
    let mut rows_by_room = BTreeSet::new();
    for example in examples {
        let length = example.token_count();
        let (room, row) = rows_by_room.range((length, 0)..).next().copied().unwrap_or((capacity, rows.len()));
        if !rows_by_room.remove(&(room, row)) {
            rows.push(Vec::new());
        }
        rows_by_room.insert((room.saturating_sub(length), row));
        rows[row].push(example);
    }
    rows.into_iter().map(Example::packed).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::IGNORED;

    fn examples(lengths: &[usize]) -> Vec<Example> {
        let labels = |id, length| (0..length).map(|at| if at < length / 2 { IGNORED } else { id as i32 }).collect();
        (0..).zip(lengths).map(|(id, &length)| Example::new(vec![id; length], labels(id, length))).collect()
    }

    #[test]
    fn each_example_goes_where_it_fits_tightest() {
        let rows = pack(examples(&[1, 5, 7, 4, 2]), 10);
        assert_eq!(rows.iter().map(Example::bounds).collect::<Vec<_>>(), [&[0, 7, 9, 10][..], &[0, 5, 9]]);
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn every_example_survives_whole_with_its_labels(lengths in prop::collection::vec(1usize..=16, 1..40)) {
            let examples = examples(&lengths);
            let rows = pack(examples.clone(), 16);
            prop_assert!(rows.iter().all(|row| row.token_count() <= 16));
            prop_assert!(rows.iter().filter(|row| row.token_count() <= 8).count() <= 1);
            let mut sequences: Vec<_> = rows.iter().flat_map(Example::sequences).collect();
            sequences.sort_by_key(|sequence| sequence.ids[0]);
            prop_assert_eq!(sequences, examples.iter().flat_map(Example::sequences).collect::<Vec<_>>());
        }
    }
}
