//! Rows that are tokenized already, with the masks and boundaries that other trainers store beside the ids.

use anyhow::Result;
use flashover_files::refuse;

use crate::example::IGNORED;
use crate::source::row::Row;

pub(super) const IDS: &str = "input_ids";
/// A token is a target only where each of these is 1.
const MASKS: [&str; 7] = [
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "loss_mask",
    "loss_weights",
    "loss_scale",
];

/// One sequence's tokens and labels, before they are checked and cut to length.
#[derive(Clone, Debug, Default)]
pub(crate) struct Labelled {
    pub ids: Vec<i64>,
    pub labels: Vec<i64>,
}

/// The row's sequences, without padding.
pub(super) fn read_tokens(row: &Row) -> Result<Vec<Labelled>> {
    let ids = row.integers(IDS)?;
    let beside_ids = |column: &str| {
        let values = row.has(column).then(|| row.integers(column)).transpose()?;
        match values.as_ref().map(Vec::len).filter(|&length| length != ids.len()) {
            Some(length) => refuse!("`{column}` has {length} values and `{IDS}` {}; they must match", ids.len()),
            None => Ok(values),
        }
    };
    let mut labels = beside_ids("labels")?.unwrap_or_else(|| ids.clone());
    for column in MASKS {
        for (label, bit) in labels.iter_mut().zip(beside_ids(column)?.unwrap_or_default()) {
            match bit {
                0 => *label = IGNORED.into(),
                1 => {}
                _ => refuse!("column `{column}` holds {bit}; it must be 1 to learn a token, or 0 not to"),
            }
        }
    }

    let attention = beside_ids("attention_mask")?;
    let real: Vec<usize> = (0..ids.len()).filter(|&at| attention.as_ref().is_none_or(|mask| mask[at] != 0)).collect();
    let mut is_start = starts_by_lengths(row, real.len())?;
    let positions = beside_ids("position_ids")?;
    for (is_start, pair) in is_start.iter_mut().skip(1).zip(real.windows(2)) {
        // Some trainers number a packed row's documents in its attention mask.
        *is_start |= attention.as_ref().is_some_and(|mask| mask[pair[0]] != mask[pair[1]]);
        match positions.as_ref().map(|positions| (positions[pair[0]], positions[pair[1]])) {
            Some((_, 0)) => *is_start = true,
            Some((before, position)) if before.checked_add(1) != Some(position) => {
                refuse!("`position_ids` goes from {before} to {position}; positions must count up, or restart at 0")
            }
            _ => {}
        }
    }

    let mut sequences: Vec<Labelled> = Vec::new();
    for (at, is_start) in real.into_iter().zip(is_start) {
        if is_start || sequences.is_empty() {
            sequences.push(Labelled::default());
        }
        let last = sequences.len() - 1;
        sequences[last].ids.push(ids[at]);
        sequences[last].labels.push(labels[at]);
    }
    Ok(sequences)
}

/// For each of the row's `tokens`, whether `seq_lengths` starts a sequence there.
fn starts_by_lengths(row: &Row, tokens: usize) -> Result<Vec<bool>> {
    let lengths = if row.has("seq_lengths") { row.integers("seq_lengths")? } else { Vec::new() };
    let lengths: Vec<usize> = lengths.into_iter().map(|length| length.try_into().unwrap_or(0)).collect();
    let total = lengths.iter().fold(0, |total: usize, &length| total.saturating_add(length));
    if lengths.contains(&0) || (!lengths.is_empty() && total != tokens) {
        refuse!("`seq_lengths` must be positive and add up to the row's {tokens} tokens");
    }
    let (mut is_start, mut start) = (vec![false; tokens], 0);
    for length in lengths {
        is_start[start] = true;
        start += length;
    }
    Ok(is_start)
}
