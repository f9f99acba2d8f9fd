//! Deals a projection's columns out to the operations that take them, and joins columns again.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Sequences, Traced, notice_once};

use super::{ROW_THREADS, integers};

kernel_module!(static SPLIT = Module::new("split", include_str!("../../kernels/split.cu")));

const MAX_PARTS: usize = 3;
const VECTOR_BYTES: usize = 16;

/// Each output has its runs of the columns of `whole`, end to end. Together they have every column once.
pub(crate) fn split_columns<const N: usize>(
    whole: Tensor,
    runs: [Vec<Range<usize>>; N],
    sequences: &Sequences,
) -> Result<Traced<1, N>> {
    let deal = Deal::new(runs, sequences);
    Ok(Traced::new(deal.split(&whole)?, move |gradients| Ok([deal.join(&gradients)?])))
}

/// The columns of the `parts`, side by side.
pub(crate) fn join_columns<const N: usize>(parts: [Tensor; N], sequences: &Sequences) -> Result<Traced<N, 1>> {
    let start = |at: usize| parts[..at].iter().map(|part| part.shape()[1]).sum();
    let run = |at: usize| start(at)..start(at + 1);
    let deal = Deal::new(std::array::from_fn(|at| Vec::from([run(at)])), sequences);
    Ok(Traced::new([deal.join(&parts)?], move |[gradient]| deal.split(&gradient)))
}

struct Deal<const N: usize> {
    runs: [Vec<Range<usize>>; N],
    width: usize,
    sequences: Sequences,
}

impl<const N: usize> Deal<N> {
    fn new(runs: [Vec<Range<usize>>; N], sequences: &Sequences) -> Self {
        let mut sorted = runs.concat();
        sorted.sort_by_key(|run| run.start);
        let end = sorted.iter().try_fold(0, |end, run| (run.start == end).then_some(run.end));
        let width = end.filter(|_| N <= MAX_PARTS).unwrap_or_else(|| panic!("{runs:?} do not tile a row"));
        Self { runs, width, sequences: sequences.clone() }
    }

    fn split(&self, whole: &Tensor) -> Result<[Tensor; N]> {
        let empty = |runs: &Vec<Range<usize>>| {
            Tensor::empty(whole.device(), &[whole.shape()[0], runs.iter().map(Range::len).sum()], whole.dtype())
        };
        let parts: [Tensor; N] =
            self.runs.iter().map(empty).collect::<Result<Vec<_>>>()?.try_into().expect("there are N");
        copy(self, whole, &parts, false).map(|()| parts)
    }

    fn join(&self, parts: &[Tensor; N]) -> Result<Tensor> {
        let whole = Tensor::empty(parts[0].device(), &[parts[0].shape()[0], self.width], parts[0].dtype())?;
        copy(self, &whole, parts, true).map(|()| whole)
    }
}

/// From the whole to the parts, or back if it `joins`.
fn copy<const N: usize>(
    Deal { runs, width, sequences }: &Deal<N>,
    whole: &Tensor,
    parts: &[Tensor; N],
    joins: bool,
) -> Result<()> {
    assert_eq!(whole.shape()[1], *width);
    for (part, runs) in parts.iter().zip(runs) {
        part.assert_is(whole.device(), &[whole.shape()[0], runs.iter().map(Range::len).sum()], whole.dtype());
    }
    let per_vector = VECTOR_BYTES / whole.dtype().bytes();
    let is_aligned = runs.iter().flatten().all(|run| run.len().is_multiple_of(per_vector));
    let (Device::Cuda(gpu), true) = (whole.device(), is_aligned) else {
        if whole.device() != Device::Cpu && runs.iter().any(|runs| runs.len() > 1) {
            notice_once(format!(
                "columns are copied run by run, which is slower: the kernel needs multiples of {per_vector}"
            ));
        }
        for (part, runs) in parts.iter().zip(runs) {
            let mut start = 0;
            for run in runs {
                match joins {
                    true => whole.copy_columns(run.start, part, start..start + run.len())?,
                    false => part.copy_columns(start, whole, run.clone())?,
                }
                start += run.len();
            }
        }
        return Ok(());
    };
    let vectors = runs.iter().flatten().flat_map(|run| run.start / per_vector..run.end / per_vector);
    let places =
        sequences.cached((runs, per_vector), || integers(Device::Cuda(gpu), vectors.map(|vector| vector as i32)))?;
    let [first, second, third] = [0, 1, 2].map(|at| parts.get(at).unwrap_or(whole));
    let [a, b, c] = [0, 1, 2].map(|at| parts.get(at).map_or(0, |part| (part.shape()[1] / per_vector) as i32));
    let launch = Launch::new(whole.shape()[0], ROW_THREADS).bytes(2 * whole.byte_len());
    // SAFETY: the runs tile a row of the whole in aligned vectors, and each part is as wide as its runs.
    unsafe {
        gpu.launch(
            &SPLIT,
            "split_columns",
            launch,
            &[whole, first, second, third, &*places, &a, &b, &c, &i32::from(joins)],
        )
    }
}
