//! Picks rows out of a matrix.

use anyhow::Result;
use flashover_backend::Tensor;

use crate::formula::{Backend, Formula, Matrix, evaluate, share_indices};

struct Rows<'a>(&'a Tensor);

impl Formula for Rows<'_> {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        inputs[0].clone().select(0, share_indices(self.0))
    }
}

/// The rows of `matrix` that the I32 vector `rows` names. Neither is empty.
pub(super) fn select_rows(matrix: &Tensor, rows: &Tensor) -> Result<Tensor> {
    evaluate(&Rows(rows), std::slice::from_ref(matrix))
}
