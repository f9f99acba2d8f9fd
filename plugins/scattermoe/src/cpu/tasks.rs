//! Sharing the experts out among threads.

use std::cmp::Reverse;

use anyhow::Result;
use flashover_backend::host::{Matrix, MatrixMut};
use flashover_backend::{GradientWrite, LowRank, Parameter};
use rayon::prelude::*;

use super::sorting::Sorting;

/// One expert with at least one row. Its methods take its own rows of an array, and infer their width.
pub(super) struct Task<'a> {
    pub(super) expert: usize,
    row_tokens: &'a [usize],
    pub(super) row_weights: &'a [f32],
    parallel_products: bool,
}

/// One expert's part of a parameter's gradient.
pub(super) struct Part<'a> {
    values: &'a mut [f32],
    accumulate: bool,
}

/// Where the gradient of one expert's matrix goes.
pub(super) enum Target<'a> {
    Weight(Part<'a>),
    /// LoRA's `a` and `b`, each with all experts' values of it.
    Factors {
        parts: [Part<'a>; 2],
        values: [&'a [f32]; 2],
        rank: usize,
        scale: f32,
    },
}

impl Task<'_> {
    pub(super) fn rows(&self) -> usize {
        self.row_tokens.len()
    }

    /// Lends its matrix of `stacked`. A packed or adapted one is built here, so an idle expert costs nothing.
    pub(super) fn with_weight(&self, stacked: &Parameter, work: impl FnOnce(Matrix)) -> Result<()> {
        let weight = stacked.entry(self.expert)?;
        let [rows, columns] = weight.dims();
        work(Matrix::new(&weight.read(), rows, columns));
        Ok(())
    }

    /// Its matrix in `stacked`.
    fn factor<'a>(&self, stacked: &'a [f32], rows: usize, columns: usize) -> Matrix<'a> {
        Matrix::new(&stacked[self.expert * rows * columns..], rows, columns)
    }

    /// Copies its tokens from `states`, which has a row for every token.
    pub(super) fn gather(&self, states: &[f32], rows: &mut [f32]) {
        let width = self.width(rows);
        for (row, token) in rows.chunks_mut(width).zip(self.row_tokens) {
            row.copy_from_slice(&states[token * width..][..width]);
        }
    }

    /// `output = input * weight`.
    pub(super) fn multiply(&self, output: &mut [f32], input: &[f32], weight: Matrix) {
        self.receiver(output, self.rows()).product(self.matrix(input), weight, 1.0, false);
    }

    /// Adds the gradient of a linear map's weight, unless that is frozen.
    pub(super) fn add_gradient(&self, target: Option<Target>, output_gradients: &[f32], inputs: &[f32]) {
        let add = |Part { values, accumulate }, left: &[f32], right: &[f32], scale: f32| {
            self.receiver(values, self.width(left)).product(
                self.matrix(left).t(),
                self.matrix(right),
                scale,
                accumulate,
            );
        };
        match target {
            None => {}
            Some(Target::Weight(part)) => add(part, output_gradients, inputs, 1.0),
            Some(Target::Factors { parts: [to_a, to_b], values: [a, b], rank, scale }) => {
                let mut thin = vec![0.0; self.rows() * rank];
                for (part, own, other, other_states) in
                    [(to_a, inputs, b, output_gradients), (to_b, output_gradients, a, inputs)]
                {
                    self.multiply(&mut thin, other_states, self.factor(other, rank, self.width(other_states)).t());
                    add(part, &thin, own, scale);
                }
            }
        }
    }

    fn width(&self, values: &[f32]) -> usize {
        values.len() / self.rows()
    }

    fn matrix<'a>(&self, values: &'a [f32]) -> Matrix<'a> {
        Matrix::new(values, self.rows(), self.width(values))
    }

    fn receiver<'a>(&self, values: &'a mut [f32], rows: usize) -> MatrixMut<'a> {
        let columns = values.len() / rows;
        let matrix = MatrixMut::new(values, rows, columns);
        if self.parallel_products { matrix.parallel() } else { matrix }
    }
}

/// All the experts of a sorting.
pub(super) struct Tasks<'a>(&'a Sorting);

impl<'a> Tasks<'a> {
    pub(super) fn new(sorting: &'a Sorting) -> Self {
        Self(sorting)
    }

    /// Each expert's part of an array that has the sorted rows.
    pub(super) fn split<'b>(&self, mut values: &'b mut [f32]) -> impl Iterator<Item = &'b mut [f32]> {
        let width = values.len() / self.0.row_tokens.len();
        self.0.spans.iter().map(move |span| values.split_off_mut(..span.len() * width).expect("the spans cover it"))
    }

    /// Calls `body` for each expert that has rows, with that expert's item of `shares`.
    pub(super) fn run<Share: Send>(
        &self,
        shares: impl Iterator<Item = Share>,
        body: impl Fn(&Task, Share) -> Result<()> + Sync,
    ) -> Result<()> {
        let Sorting { spans, row_tokens, row_weights, .. } = self.0;
        let mut busy: Vec<_> = shares.enumerate().filter(|(expert, _)| !spans[*expert].is_empty()).collect();
        busy.sort_by_key(|(expert, _)| Reverse(spans[*expert].len()));
        // If the busiest expert alone would outlast a fair share by much, all threads work on each product instead.
        let parallel_products = 2 * spans[busy[0].0].len() * rayon::current_num_threads() > 3 * row_tokens.len();
        let run = |(expert, share): (usize, Share)| {
            let (row_tokens, row_weights) = (&row_tokens[spans[expert].clone()], &row_weights[spans[expert].clone()]);
            body(&Task { expert, row_tokens, row_weights, parallel_products }, share)
        };
        if parallel_products {
            busy.into_iter().try_for_each(run)
        } else {
            busy.into_iter().par_bridge().try_for_each(run)
        }
    }

    /// The same, and `body` must pass its target to [`Task::add_gradient`].
    pub(super) fn run_with_gradient<Share: Send>(
        &self,
        weight: &Parameter,
        shares: impl Iterator<Item = Share>,
        body: impl Fn(&Task, Share, Option<Target>) -> Result<()> + Sync,
    ) -> Result<()> {
        let claim = |parameter: &Parameter| parameter.gradient().map(|write| write.expect("it is trainable"));
        match weight.low_rank() {
            _ if !weight.is_trainable() => self.run(shares, |task, share| body(task, share, None)),
            None => {
                let write = claim(weight)?;
                let mut values = write.tensor.write();
                let parts = self.parts(&mut values, &write);
                self.run(shares.zip(parts), |task, (share, part)| body(task, share, Some(Target::Weight(part))))
            }
            Some(factors @ LowRank { a, b, scale, .. }) => {
                let (writes, values) = ([claim(a)?, claim(b)?], [a.value()?, b.value()?]);
                let ([mut to_a, mut to_b], [a, b]) =
                    (writes.each_ref().map(|it| it.tensor.write()), values.each_ref().map(|it| it.read()));
                let (parts, values) =
                    (self.parts(&mut to_a, &writes[0]).zip(self.parts(&mut to_b, &writes[1])), [&*a, &*b]);
                self.run(shares.zip(parts), |task, (share, parts)| {
                    body(
                        task,
                        share,
                        Some(Target::Factors { parts: parts.into(), values, rank: factors.rank(), scale: *scale }),
                    )
                })
            }
        }
    }

    /// Each expert's part of the `values` of `write`. Those of experts without rows are complete.
    fn parts<'b>(&self, values: &'b mut [f32], write: &GradientWrite) -> impl Iterator<Item = Part<'b>> {
        let (size, accumulate) = (values.len() / self.0.spans.len(), write.accumulate);
        values.chunks_mut(size).zip(&self.0.spans).map(move |(values, span)| {
            if span.is_empty() && !accumulate {
                values.fill(0.0);
            }
            Part { values, accumulate }
        })
    }
}
