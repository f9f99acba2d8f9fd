//! Launches the kernels of `adapters.cu`.

use anyhow::Result;
use flashover_backend::{DType, GradientWrite, LowRank, Parameter, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};

use super::HEADERS;
use super::sorting::{Sorting, most_blocks};

kernel_module!(static ADAPTERS = Module::new("expert adapters", include_str!("../../kernels/adapters.cu")).with_headers(HEADERS));

const RANKS_AT_ONCE: usize = 16;
const GRADIENT_COLUMNS: usize = 64;

/// What goes into the experts' matrices, or the gradient of what comes out.
#[derive(Clone, Copy)]
pub(super) enum States<'a> {
    ByToken(&'a Tensor),
    ByRow(&'a Tensor),
}

impl<'a> States<'a> {
    /// The tensor, which must have that `width`, and each row's place in it unless that is its own.
    pub(super) fn checked(self, sorting: &'a Sorting, width: usize) -> (&'a Tensor, Option<&'a Tensor>) {
        let (states, tokens, rows) = match self {
            Self::ByToken(states) => (states, Some(&sorting.row_tokens), sorting.sizes.tokens),
            Self::ByRow(states) => (states, None, sorting.sizes.rows),
        };
        assert_eq!(states.shape(), [rows, width]);
        (states, tokens)
    }
}

/// With `y = x (W + scale * bᵀa)ᵀ`, the gradient of `a` is `scale * (dy bᵀ)ᵀ x`, and that of `b` is `scale * (x aᵀ)ᵀ dy`.
pub(super) fn add_gradients(sorting: &Sorting, factors: &LowRank, inputs: States, upstream: States) -> Result<()> {
    add_gradient(sorting, factors, (&factors.a, inputs), (&factors.b, upstream))?;
    add_gradient(sorting, factors, (&factors.b, upstream), (&factors.a, inputs))
}

/// Each factor comes with the states that are as wide as it is.
fn add_gradient(
    sorting: &Sorting,
    factors: &LowRank,
    own: (&Parameter, States),
    other: (&Parameter, States),
) -> Result<()> {
    let Some(GradientWrite { tensor: gradient, accumulate, seed, .. }) = own.0.gradient()? else { return Ok(()) };
    let (Sorting { gpu, sizes, plan, .. }, factor) = (sorting, other.0.value()?);
    let (states, tokens, width) = arguments(sorting, own);
    let (other_states, other_tokens, other_width) = arguments(sorting, other);
    let thin = Tensor::empty(gradient.device(), &[sizes.rows, RANKS_AT_ONCE], DType::BF16)?;
    let (rank, experts, accumulate) = (factors.rank() as i32, sizes.experts as i32, i32::from(accumulate));
    let over_rows = Launch::new(most_blocks(*sizes), 128).bytes(2 * sizes.rows * other_width as usize);
    let over_columns = Launch::new([(width as usize).div_ceil(GRADIENT_COLUMNS), sizes.experts], 256);
    for first in (0..rank).step_by(RANKS_AT_ONCE) {
        // SAFETY: `arguments` asserted the shapes, widths are multiples of 8, and the plan's rows lie within `thin`.
        unsafe {
            gpu.launch(
                &ADAPTERS,
                "moe_adapter_projection",
                over_rows,
                &[&thin, other_states, &other_tokens, &factor, plan, &experts, &other_width, &rank, &first],
            )?;
            gpu.launch(
                &ADAPTERS,
                "moe_adapter_gradient",
                over_columns.bytes(2 * sizes.rows * width as usize),
                &[&gradient, &thin, states, &tokens, plan, &width, &rank, &first, &factors.scale, &accumulate, &seed],
            )?;
        }
    }
    Ok(())
}

/// The states, each row's place in them unless that is its own, and their width.
fn arguments<'a>(
    sorting: &'a Sorting,
    (factor, states): (&Parameter, States<'a>),
) -> (&'a Tensor, Option<&'a Tensor>, i32) {
    let (states, tokens) = states.checked(sorting, factor.shape()[2]);
    assert_eq!(factor.shape()[0], sorting.sizes.experts, "{factor:?}");
    (states, tokens, factor.shape()[2] as i32)
}
