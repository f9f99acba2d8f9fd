//! A frozen embedding or head with its change added in place, so that the decoder and the slots see an ordinary matrix.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{DType, Parameter, Tensor, product};

use crate::config::{Form, TokenChange};

pub(crate) struct TokenMatrix {
    /// What passes compute with. If the change trains, it has a gradient from a contribution until
    /// [`TokenMatrix::pass_gradient_on`].
    pub(crate) changed: Parameter,
    /// The rows that change, as they were loaded.
    original: Tensor,
    /// Runs of those rows: where each is in `original`, and where in the matrix.
    runs: Vec<[Range<usize>; 2]>,
    a: Parameter,
    b: Option<Parameter>,
    scale: f32,
}

impl TokenMatrix {
    /// Overwrites the frozen `table`. `parts` are the change's parameters.
    pub(crate) fn new(table: &Parameter, change: &TokenChange, parts: &[Parameter]) -> Result<Self> {
        let (a, b) = (parts[0].clone(), parts.get(1).cloned());
        let in_table: Vec<_> = match &change.form {
            Form::Rows(ids) => {
                ids.chunk_by(|id, next| id + 1 == *next).map(|run| (run[0] as usize, run.len())).collect()
            }
            Form::Factors(_) => vec![(0, parts[1].shape()[1])],
        };
        let place = |end: &mut usize, (first, count): (usize, usize)| {
            Some([std::mem::replace(end, *end + count)..*end, first..first + count])
        };
        let runs: Vec<_> = in_table.into_iter().scan(0, place).collect();
        let changed = if a.is_trainable() { table.clone().trainable()? } else { table.clone() };
        changed.take_gradient()?;
        let original = gather(&table.value()?, &runs)?;
        let matrix = Self { changed, original, runs, a, b, scale: change.scale };
        matrix.refresh()?;
        Ok(matrix)
    }

    /// After the change has been updated.
    pub(crate) fn refresh(&self) -> Result<()> {
        let (table, a) = (self.changed.value()?, self.a.value()?);
        let Some(b) = &self.b else {
            let rows = self.original.add_scaled(&a, self.scale)?;
            let mut runs = self.runs.iter().cloned();
            return runs.try_for_each(|[own, in_table]| table.rows(in_table).copy_from(&rows.rows(own)));
        };
        let rows = table.rows(0..self.original.shape()[0]);
        rows.copy_from(&self.original)?;
        // With a seed, since to nearest a change below half a step of bf16 would vanish.
        rows.accumulate(&product(b.value()?.t(), &a).scaled(self.scale).compute_as(DType::F32)?, Some(0))
    }

    /// Turns the gradient that the matrix has received into the change's, and frees it.
    pub(crate) fn pass_gradient_on(&self) -> Result<()> {
        let Some(whole) = self.changed.take_gradient()? else { return Ok(()) };
        let Some(b) = &self.b else { return self.a.add_gradient(&gather(&whole, &self.runs)?.scaled(self.scale)?) };
        let whole = whole.rows(0..self.original.shape()[0]);
        self.a.add_gradient_product(product(&b.value()?, &whole).scaled(self.scale))?;
        b.add_gradient_product(product(&self.a.value()?, whole.t()).scaled(self.scale))
    }

    /// Puts the changed rows into a copy of the matrix, which may be more exact in the others.
    pub(crate) fn copy_rows_into(&self, copy: &Tensor) -> Result<()> {
        let table = self.changed.value()?;
        let mut runs = self.runs.iter().map(|[_, in_table]| in_table.clone());
        runs.try_for_each(|rows| copy.rows(rows.clone()).assign(&table.rows(rows).to_device(copy.device())?))
    }
}

fn gather(table: &Tensor, runs: &[[Range<usize>; 2]]) -> Result<Tensor> {
    let count = runs.last().map_or(0, |[own, _]| own.end);
    let rows = Tensor::empty(table.device(), &[count, table.shape()[1]], table.dtype())?;
    runs.iter().cloned().try_for_each(|[own, in_table]| rows.rows(own).copy_from(&table.rows(in_table)))?;
    Ok(rows)
}
