//! Context parallelism, as in DeepSpeed-Ulysses (Jacobs et al. 2023, arXiv 2309.14509).
//!
//! Each rank of a group has an equal part of a batch's tokens, which is all that most operations need. Around one that
//! looks along a sequence, the ranks exchange (all-to-all), so that each has all the tokens of some heads. The slots see
//! only that they have fewer heads, and each rank has as much work whatever the sequences' lengths.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};
use flashover_distributed::{Collective, Group};
use flashover_slots::{Sequences, Traced, Var};

use super::scope::Scope;

/// The ranks that share a batch.
pub(crate) struct Context {
    pub(crate) group: Group,
    /// Of the whole batch.
    pub(crate) sequences: Sequences,
}

/// Some columns, in runs. Those of two ranks are the same runs, or have no column in common.
pub(super) type Runs = Vec<Range<usize>>;

/// Each rank's share of heads of which a whole group use one key head. A rank gets a copy of each key head that it needs,
/// so there may be fewer of those than ranks.
#[derive(Clone, Copy)]
pub(super) struct HeadShare {
    /// How many heads each rank has.
    pub(super) heads: usize,
    /// And how many key heads, copies included.
    pub(super) keys: usize,
    group: usize,
}

impl HeadShare {
    /// `ranks` divides `heads`.
    pub(super) fn new(heads: usize, keys: usize, ranks: usize) -> Self {
        let (own, group) = (heads / ranks, heads / keys);
        let served = (1..=group).rev().find(|&count| own.is_multiple_of(count) && group.is_multiple_of(count));
        Self { heads: own, keys: own / served.expect("one divides both"), group }
    }

    /// The columns of a rank's heads, if each has `size` and they start at column `first`.
    pub(super) fn of_heads(self, rank: usize, size: usize, first: usize) -> Runs {
        one_run(first + rank * self.heads * size..first + (rank + 1) * self.heads * size)
    }

    /// The same of its key heads.
    pub(super) fn of_keys(self, rank: usize, size: usize, first: usize) -> Runs {
        let served = self.heads / self.keys;
        let start = |own: usize| first + (rank * self.heads + own * served) / self.group * size;
        match served == self.group {
            true => one_run(start(0)..start(self.keys)),
            false => (0..self.keys).map(|own| start(own)..start(own) + size).collect(),
        }
    }
}

impl Scope<'_> {
    /// How many ranks share the batch.
    pub(super) fn context_size(&self) -> usize {
        self.context.group.size()
    }

    /// From all columns of this rank's tokens, to its `columns` of all tokens.
    ///
    /// Each of the `parameters` has a row for each of some columns, and is replaced by this rank's `rows` of it. Those
    /// hand their gradients back when `x` gets its own.
    pub(super) fn by_heads(
        &mut self,
        x: Var,
        columns: impl Fn(usize) -> Runs,
        parameters: &mut [&mut Parameter],
        rows: impl Fn(usize) -> Runs,
    ) -> Result<Var> {
        let group = self.context.group.clone();
        if group.size() == 1 {
            return Ok(x);
        }
        let (rows, mut pairs) = (rows(group.rank()), Vec::new());
        for parameter in parameters {
            let own = rows_of(parameter, &rows)?;
            pairs.push([std::mem::replace(*parameter, own.clone()), own]);
        }
        let swap = Swap { columns: (0..group.size()).map(columns).collect(), group };
        self.apply([x], |_, _, [x]| {
            Ok(Traced::new([swap.to_heads(&x)?], move |[upstream]| {
                pairs.iter().try_for_each(|[whole, own]| hand_back(whole, own, &rows))?;
                Ok([swap.to_tokens(&upstream)?])
            }))
        })
    }

    /// The other way, for an output of which each rank has as many columns, in the order of the ranks.
    pub(super) fn by_tokens(&mut self, x: Var) -> Result<Var> {
        let (group, width) = (self.context.group.clone(), x.value().shape()[1]);
        if group.size() == 1 {
            return Ok(x);
        }
        let columns = (0..group.size()).map(|rank| one_run(rank * width..(rank + 1) * width)).collect();
        let swap = Swap { columns, group };
        self.apply([x], |_, _, [x]| {
            Ok(Traced::new([swap.to_tokens(&x)?], move |[upstream]| Ok([swap.to_heads(&upstream)?])))
        })
    }
}

/// The exchange of a matrix of which each rank takes as many `columns`, and all of them together every one.
struct Swap {
    group: Group,
    columns: Vec<Runs>,
}

impl Swap {
    /// `[T, all columns]` to `[ranks * T, own columns]`.
    fn to_heads(&self, x: &Tensor) -> Result<Tensor> {
        let (tokens, width) = (x.shape()[0], self.columns[0].iter().map(Range::len).sum());
        let packed = Tensor::empty(x.device(), &[self.group.size(), tokens, width], x.dtype())?;
        for (rank, runs) in self.columns.iter().enumerate() {
            placed(runs).try_for_each(|(run, own)| packed.entry(rank).copy_columns(own.start, x, run))?;
        }
        Ok(self.exchange(&packed)?.reshape(&[self.group.size() * tokens, width]))
    }

    /// Back again. A column that several ranks have is the sum of theirs.
    fn to_tokens(&self, x: &Tensor) -> Result<Tensor> {
        let (tokens, width) =
            (x.shape()[0] / self.group.size(), self.columns.iter().flatten().map(|run| run.end).max());
        let arrived = self.exchange(&x.reshape(&[self.group.size(), tokens, x.shape()[1]]))?;
        let (whole, mut filled) = (Tensor::empty(x.device(), &[tokens, width.unwrap_or(0)], x.dtype())?, Vec::new());
        for (rank, runs) in self.columns.iter().enumerate() {
            for (run, own) in placed(runs) {
                if filled.contains(&run) {
                    let sum = columns_of(&whole, &run)?.add_scaled(&columns_of(&arrived.entry(rank), &own)?, 1.0)?;
                    whole.copy_columns(run.start, &sum, 0..run.len())?;
                } else {
                    whole.copy_columns(run.start, &arrived.entry(rank), own)?;
                    filled.push(run);
                }
            }
        }
        Ok(whole)
    }

    /// Entry `r` goes to rank `r`, and what comes from there takes its place.
    fn exchange(&self, sent: &Tensor) -> Result<Tensor> {
        let arrived = sent.empty_like()?;
        let [sends, receives] =
            [sent, &arrived].map(|all| (0..self.group.size()).map(|rank| all.entry(rank)).collect());
        self.group.run(Collective::Exchange { sends, receives }).map(|()| arrived)
    }
}

fn one_run(run: Range<usize>) -> Runs {
    vec![run]
}

/// Each run, with its place when they are end to end.
fn placed(runs: &Runs) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    runs.iter().scan(0, |end, run| Some((run.clone(), std::mem::replace(end, *end + run.len())..*end)))
}

pub(super) fn columns_of(matrix: &Tensor, columns: &Range<usize>) -> Result<Tensor> {
    let part = Tensor::empty(matrix.device(), &[matrix.shape()[0], columns.len()], matrix.dtype())?;
    part.copy_columns(0, matrix, columns.clone()).map(|()| part)
}

/// A parameter of its own, which trains if `whole` does.
fn rows_of(whole: &Parameter, rows: &Runs) -> Result<Parameter> {
    let (values, count) = (whole.value()?, rows.iter().map(Range::len).sum());
    let copy = Tensor::empty(values.device(), &[&[count], &values.shape()[1..]].concat(), values.dtype())?;
    placed(rows).try_for_each(|(run, own)| copy.rows(own).copy_from(&values.rows(run)))?;
    let own = match copy.dtype() == copy.device().compute_dtype() {
        true => Parameter::new(whole.name(), copy, whole.role()),
        false => Parameter::in_float32(whole.name(), copy),
    };
    if whole.is_trainable() { own.trainable() } else { Ok(own) }
}

fn hand_back(whole: &Parameter, own: &Parameter, rows: &Runs) -> Result<()> {
    let Some(gradient) = own.take_gradient()? else { return Ok(()) };
    let sum = Tensor::zeros(gradient.device(), whole.shape(), gradient.dtype())?;
    placed(rows).try_for_each(|(run, own)| sum.rows(run).accumulate(&gradient.rows(own), None))?;
    whole.add_gradient(&sum)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_head_meets_its_own_key_head(keys in 1..9usize, group in 1..9usize, ranks in 1..13usize) {
            let ranks = (1..=ranks).rev().find(|&ranks| (keys * group).is_multiple_of(ranks)).unwrap();
            let share = HeadShare::new(keys * group, keys, ranks);
            for rank in 0..ranks {
                let listed = |runs: Runs| Vec::from_iter(runs.into_iter().flatten());
                let (heads, own_keys) = (listed(share.of_heads(rank, 1, 0)), listed(share.of_keys(rank, 1, 0)));
                prop_assert_eq!([heads.len(), own_keys.len()], [share.heads, share.keys]);
                for (at, head) in heads.into_iter().enumerate() {
                    prop_assert_eq!(own_keys[at / (share.heads / share.keys)], head / group);
                }
            }
        }
    }
}
