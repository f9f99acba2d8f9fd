//! Sorts a layer's tokens by the ranks that hold their experts, on the device.
//!
//! A token becomes one row for each such rank. The rows come in blocks: those of the first half of the tokens for each
//! rank, and then those of the second half, so that one half can travel while the other is computed.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::Admitted;

use super::integers;
use super::rows::{NO_ROW, RowTable};

kernel_module!(static DISPATCH = Module::new("dispatch", include_str!("../../kernels/dispatch.cu")));

pub(crate) const HALVES: usize = 2;
/// As in `dispatch.cu`.
const THREADS: usize = 1024;

/// Each token's experts among all of a layer's `experts`.
pub(crate) struct Choices {
    /// I32 `[T, top_k]`, best first and distinct within a token; [`Admitted::NONE`] where a choice is dropped.
    pub(crate) chosen: Tensor,
    /// I32 `[T]`, nonzero for a token that goes nowhere.
    pub(crate) padding: Option<Tensor>,
    pub(crate) experts: usize,
}

/// Choices whose rows have been counted.
pub(crate) struct Counted<'a> {
    choices: &'a Choices,
    /// I32 `[ranks, T]`: a token's place within its block, or [`NO_ROW`].
    places: Tensor,
}

/// The rows that a rank sends.
pub(crate) struct Rows {
    pub(crate) from_tokens: RowTable,
    pub(crate) to_tokens: RowTable,
    /// I32 `[rows, top_k]`: each one's choices among the experts of its rank.
    pub(crate) choices: Tensor,
}

impl Choices {
    /// Fills I32 `sizes`, `[HALVES, ranks, 2]`, with each block's rows and their choices in all.
    pub(crate) fn count(&self, sizes: &Tensor) -> Result<Counted<'_>> {
        let (Self { chosen, padding, experts }, [_, ranks, _]) = (self, sizes.dims());
        let ([tokens, top_k], device, each) = (chosen.dims(), chosen.device(), experts / ranks);
        sizes.assert_is(device, &[HALVES, ranks, 2], DType::I32);
        padding.iter().for_each(|padding| padding.assert_is(device, &[tokens], DType::I32));
        let places = Tensor::empty(device, &[ranks, tokens], DType::I32)?;
        if let Device::Cuda(gpu) = device {
            let [tokens, top_k, each] = &[tokens, top_k, each].map(|size| size as i32);
            let launch = Launch::new([ranks, HALVES], THREADS);
            // SAFETY: the shapes were asserted.
            unsafe {
                gpu.launch(&DISPATCH, "count_rows", launch, &[&places, sizes, chosen, padding, tokens, top_k, each])
            }?;
            return Ok(Counted { choices: self, places });
        }
        let (chosen, padding) = (chosen.read::<i32>(), padding.as_ref().map(Tensor::read::<i32>));
        let (mut numbered, mut counts) = (vec![NO_ROW; ranks * tokens], vec![[0; 2]; HALVES * ranks]);
        for token in (0..tokens).filter(|&token| padding.as_ref().is_none_or(|padding| padding[token] == 0)) {
            for rank in chosen[token * top_k..][..top_k].iter().filter_map(|&it| Some(usize::try_from(it).ok()? / each))
            {
                let ([rows, choices], place) =
                    (&mut counts[token / tokens.div_ceil(HALVES) * ranks + rank], &mut numbered[rank * tokens + token]);
                if *place == NO_ROW {
                    (*place, *rows) = (*rows, *rows + 1);
                }
                *choices += 1;
            }
        }
        places.write().copy_from_slice(&numbered);
        sizes.write().copy_from_slice(counts.as_flattened());
        Ok(Counted { choices: self, places })
    }
}

impl Counted<'_> {
    /// # Safety
    /// `block_rows` are the blocks' rows as [`Choices::count`] gave them.
    pub(crate) unsafe fn list(self, block_rows: &[usize]) -> Result<Rows> {
        let (Self { choices: Choices { chosen, experts, .. }, places }, rows) = (self, block_rows.iter().sum());
        let ([ranks, tokens], [_, top_k], device) = (places.dims(), chosen.dims(), chosen.device());
        let (each, terms, empty) =
            (experts / ranks, top_k.min(ranks), |shape: &[usize]| Tensor::empty(device, shape, DType::I32));
        let starts =
            Vec::from_iter(block_rows.iter().scan(0, |end, &rows| Some(std::mem::replace(end, *end + rows as i32))));
        let (row_tokens, row_choices, token_rows) =
            (empty(&[rows, 1])?, empty(&[rows, top_k])?, empty(&[tokens, terms])?);
        if let Device::Cuda(gpu) = device {
            let (launch, starts) = (Launch::over(tokens), integers(device, starts)?);
            let [tokens, top_k, each, ranks, terms] = &[tokens, top_k, each, ranks, terms].map(|size| size as i32);
            // SAFETY: a place is below its block's rows, and a token has at most `terms` ranks.
            unsafe {
                gpu.launch(
                    &DISPATCH,
                    "list_rows",
                    launch,
                    &[
                        &row_tokens,
                        &row_choices,
                        &token_rows,
                        &places,
                        &starts,
                        chosen,
                        tokens,
                        top_k,
                        each,
                        ranks,
                        terms,
                    ],
                )
            }?;
        } else {
            let (places, chosen) = (places.read::<i32>(), chosen.read::<i32>());
            let (mut row_tokens, mut row_choices, mut token_rows) =
                (row_tokens.write(), row_choices.write(), token_rows.write());
            token_rows.fill(NO_ROW);
            for token in 0..tokens {
                let visited = (0..ranks).filter(|rank| places[rank * tokens + token] != NO_ROW);
                for (term, rank) in visited.enumerate() {
                    let row = starts[token / tokens.div_ceil(HALVES) * ranks + rank] + places[rank * tokens + token];
                    (row_tokens[row as usize], token_rows[token * terms + term]) = (token as i32, row);
                    for at in 0..top_k {
                        let expert = chosen[token * top_k + at] - (rank * each) as i32;
                        let is_held = (0..each as i32).contains(&expert);
                        row_choices[row as usize * top_k + at] = if is_held { expert } else { Admitted::NONE };
                    }
                }
            }
        }
        // SAFETY: both were filled above, with tokens and with rows.
        let [from_tokens, to_tokens] =
            unsafe { [RowTable::trusting(row_tokens, tokens), RowTable::trusting(token_rows, rows)] };
        Ok(Rows { from_tokens, to_tokens, choices: row_choices })
    }
}
