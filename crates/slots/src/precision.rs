//! The precision of a matrix product's operands.

use anyhow::Result;
use flashover_backend::Tensor;

/// What the operands of a layer's products are rounded to. A slot is given another than the default only if it supports
/// [`Feature::Fp8Products`](crate::Feature::Fp8Products).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// The device's compute format.
    #[default]
    Compute,
    /// [`Fp8`](flashover_backend::Fp8), for the output and for the input's gradient. Among the weights' gradients, only
    /// those of routed experts have rounded operands.
    Fp8,
}

impl Precision {
    /// The values of an operand with a row for each token.
    pub fn of_rows(self, rows: &Tensor) -> Result<Tensor> {
        self.rounded(rows, 1)
    }

    /// Those of a weight matrix, or of a stack of them.
    pub fn of_weights(self, weights: &Tensor) -> Result<Tensor> {
        self.rounded(weights, 2)
    }

    /// Those of the two operands of an expert's weight gradient: rows of tokens or of their gradients, and the expert's own.
    pub(crate) fn of_terms(self, of_tokens: &Tensor, own: &Tensor) -> Result<[Tensor; 2]> {
        let own = if self == Self::Fp8 { own.rounded_to_fp8_beside(of_tokens)? } else { own.clone() };
        Ok([self.of_rows(of_tokens)?, own])
    }

    /// The last `axes` share a scale.
    fn rounded(self, operand: &Tensor, axes: usize) -> Result<Tensor> {
        match self {
            Self::Compute => Ok(operand.clone()),
            Self::Fp8 => operand.rounded_to_fp8(operand.shape().iter().rev().take(axes).product()),
        }
    }
}
