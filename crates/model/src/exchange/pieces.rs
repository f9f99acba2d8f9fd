//! Divides the rows that arrive at a rank into the pieces that its experts take at once.

use std::ops::Range;

use flashover_slots::notice_once;

use super::surplus::{Allowance, Surplus};
use crate::ops::HALVES;

/// With this many rows for each expert, the products of half the tokens are as fast as those of all.
const AMPLE_ROWS: usize = 2048;

/// Of some rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Size {
    pub(super) rows: usize,
    /// In all, among the experts of the rank that they go to.
    pub(super) choices: usize,
}

pub(super) struct Piece {
    pub(super) blocks: Range<usize>,
    pub(super) size: Size,
}

/// What one rank receives: a block from each rank for each half.
pub(super) struct Arrivals {
    /// In order. There is at least one.
    pub(super) pieces: Vec<Piece>,
    /// Whether the rank has no room for its experts' activations. It then keeps their inputs, and computes them again.
    pub(super) is_crowded: bool,
    _allowance: Allowance,
    /// Each block's piece, and its rows in that.
    places: Vec<(usize, Range<usize>)>,
    /// Its choices over those of an even routing.
    load: f64,
}

impl Arrivals {
    /// `sizes` has each rank's blocks as it sends them. This one holds `experts`.
    pub(super) fn new(sizes: &[Vec<Size>], rank: usize, experts: usize, surplus: &Surplus) -> Self {
        let ranks = sizes.len();
        let blocks_of =
            |rank| (0..HALVES).flat_map(move |half| sizes.iter().map(move |sent| sent[half * ranks + rank]));
        let choices = Vec::from_iter((0..ranks).map(|rank| blocks_of(rank).map(|block| block.choices).sum::<usize>()));
        let share = choices.iter().sum::<usize>().div_ceil(ranks).max(1);
        let loads = Vec::from_iter(choices.iter().map(|&choices| choices as f64 / share as f64));
        let allowance = surplus.allow(&loads, experts);
        if share >= AMPLE_ROWS && allowance.excess.contains(&None) {
            notice_once(
                "the routing is uneven: some rank gets more tokens than it has room for. It drops none, and computes \
                 them twice to stay within its memory, which is slower",
            );
        }
        let (is_crowded, has_ample_halves) =
            (allowance.excess[rank].is_none(), choices[rank] >= HALVES * experts * AMPLE_ROWS);
        let (mut pieces, mut places) = (Vec::<Piece>::new(), Vec::new());
        for (at, block) in blocks_of(rank).enumerate() {
            let is_full = |piece: &Piece| match is_crowded {
                true => piece.size.choices > 0 && block.choices > 0 && piece.size.choices + block.choices > share,
                false => has_ample_halves && at == ranks,
            };
            if pieces.last().is_none_or(is_full) {
                pieces.push(Piece { blocks: at..at, size: Size::default() });
            }
            let (number, Piece { blocks, size }) = (pieces.len() - 1, pieces.last_mut().expect("one was just made"));
            places.push((number, size.rows..size.rows + block.rows));
            (blocks.end, size.rows, size.choices) = (at + 1, size.rows + block.rows, size.choices + block.choices);
        }
        Self { pieces, is_crowded, _allowance: allowance, places, load: loads[rank] }
    }

    pub(super) fn place_of(&self, block: usize) -> (usize, Range<usize>) {
        self.places[block].clone()
    }

    /// For a rank that has run out of memory.
    pub(super) fn describe_load(&self) -> String {
        format!(
            "this rank's experts got {:.1} times their share of a layer's tokens; to leave room for such routing, lower \
             memory_limit_gib or token_budget",
            self.load
        )
    }
}

pub(super) fn end_to_end(lengths: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    lengths.into_iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of four ranks sends so many choices, in each half, to each rank.
    fn pieces_of_first(choices: [usize; 4]) -> (Vec<Range<usize>>, bool) {
        let sent = choices.map(|choices| Size { rows: choices / 2, choices }).repeat(HALVES);
        let arrivals = Arrivals::new(&vec![sent; 4], 0, 2, &Surplus::default());
        (arrivals.pieces.iter().map(|piece| piece.blocks.clone()).collect(), arrivals.is_crowded)
    }

    #[test]
    fn halves_are_computed_apart_only_if_they_are_large_and_a_crowded_rank_takes_its_share_at_a_time() {
        assert_eq!(pieces_of_first([0; 4]), (Vec::from_iter(std::iter::once(0..8)), false));
        assert_eq!(pieces_of_first([1000; 4]), (Vec::from_iter(std::iter::once(0..8)), false));
        assert_eq!(pieces_of_first([1024; 4]), (vec![0..4, 4..8], false));
        assert_eq!(pieces_of_first([400, 0, 0, 0]), (vec![0..2, 2..4, 4..6, 6..8], true));
    }
}
