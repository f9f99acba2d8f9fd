//! Launches the kernels of `routing.cu`.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Gpu, Launch, Module, kernel_module};
use flashover_slots::{Admitted, ExpertWeights};

use super::HEADERS;
use super::products::TILE_ROWS;
use crate::slot::Sizes;

kernel_module!(static ROUTING = Module::new("expert routing", include_str!("../../kernels/routing.cu")).with_headers(HEADERS));

pub(super) const MAX_EXPERTS: usize = 1024;
const GROUP_TOKENS: usize = 64;
const ROUTING_THREADS: usize = 1024;
const WARP_SIZE: usize = 32;
/// In a `Span`, and in the head of a `Plan`.
const SPAN_WORDS: usize = 4;

/// Every choice of a token is a row. Rows are sorted by expert, and then by token.
pub(super) struct Routing {
    pub(super) gpu: &'static Gpu,
    pub(super) sizes: Sizes,
    logits: Tensor,
    renormalize: i32,
    /// These three are `[tokens, top_k]`, each token's best choice first. A choice that is left out has no row: -1.
    experts: Tensor,
    weights: Tensor,
    rows: Tensor,
    pub(super) row_tokens: Tensor,
    pub(super) row_weights: Tensor,
    /// The `Plan` of `layer.cuh`.
    pub(super) plan: Tensor,
}

/// An upper bound on the blocks of rows, whose number only the device knows.
pub(super) fn most_blocks(sizes: Sizes) -> usize {
    sizes.rows / TILE_ROWS + sizes.experts.min(sizes.rows)
}

impl Routing {
    pub(super) fn new(gpu: &'static Gpu, sizes: Sizes, logits: Tensor, of: &ExpertWeights) -> Result<Self> {
        let empty = |count, dtype| Tensor::empty(Device::Cuda(gpu), &[count], dtype);
        let routing = Self {
            gpu,
            sizes,
            logits,
            renormalize: of.renormalize.into(),
            experts: empty(sizes.choices(), DType::I32)?,
            weights: empty(sizes.choices(), DType::F32)?,
            rows: empty(sizes.choices(), DType::I32)?,
            row_tokens: empty(sizes.rows, DType::I32)?,
            row_weights: empty(sizes.rows, DType::F32)?,
            plan: empty(SPAN_WORDS * (1 + sizes.experts + most_blocks(sizes)), DType::I32)?,
        };
        let Self { logits, renormalize, experts, weights, rows, row_tokens, row_weights, plan, .. } = &routing;
        let groups = sizes.tokens.div_ceil(GROUP_TOKENS);
        let (counts, totals) = (&empty(sizes.experts * groups, DType::I32)?, &empty(sizes.experts, DType::I32)?);
        let sorted_by = of.admitted.as_ref().map_or(experts, Admitted::experts);
        let [tokens, scored, expert_count, top_k, group_count] =
            &[sizes.tokens, sizes.scored, sizes.experts, sizes.top_k, groups].map(|size| size as i32);
        // SAFETY: the tensors have the sizes that the kernels name, and `obstacle` has bounded those. Whatever the
        // logits hold, a token's choices are distinct experts.
        unsafe {
            gpu.launch(
                &ROUTING,
                "moe_choose_experts",
                Launch::new(groups, ROUTING_THREADS),
                &[logits, experts, sorted_by, weights, rows, counts, tokens, scored, expert_count, top_k, renormalize],
            )?;
            gpu.launch(
                &ROUTING,
                "moe_count_rows",
                Launch::new(sizes.experts, WARP_SIZE),
                &[counts, totals, group_count],
            )?;
            gpu.launch(
                &ROUTING,
                "moe_sort_rows",
                Launch::new(sizes.choices().div_ceil(ROUTING_THREADS), ROUTING_THREADS),
                &[sorted_by, weights, counts, totals, rows, row_tokens, row_weights, plan, tokens, expert_count, top_k],
            )?;
        }
        Ok(routing)
    }

    /// Adds up each token's rows: `[rows, hidden]` to `[tokens, hidden]`.
    pub(super) fn sum_rows(&self, row_results: &Tensor) -> Result<Tensor> {
        let Sizes { tokens, hidden, top_k, .. } = self.sizes;
        assert_eq!(row_results.shape(), [self.sizes.rows, hidden]);
        let sums = Tensor::empty(row_results.device(), &[tokens, hidden], DType::BF16)?;
        let launch = Launch::over(sums.len() / 8).bytes(row_results.byte_len() + sums.byte_len());
        let [tokens, hidden, top_k] = &[tokens, hidden, top_k].map(|size| size as i32);
        // SAFETY: `rows` holds indices into `row_results`, whose shape is asserted.
        unsafe {
            self.gpu.launch(&ROUTING, "moe_sum_rows", launch, &[row_results, &self.rows, &sums, tokens, hidden, top_k])
        }?;
        Ok(sums)
    }

    /// `row_weight_gradients` is `[rows, parts]`, yet to be summed along each row.
    pub(super) fn logit_gradients(&self, row_weight_gradients: &Tensor) -> Result<Tensor> {
        let Self { gpu, sizes, logits, renormalize, experts, weights, rows, .. } = self;
        let (gradients, parts) = (logits.empty_like()?, row_weight_gradients.len() / sizes.rows);
        let [tokens, expert_count, top_k, parts] =
            &[sizes.tokens, sizes.scored, sizes.top_k, parts].map(|size| size as i32);
        // SAFETY: `experts` and `rows` hold indices into the logits and the row gradients.
        unsafe {
            gpu.launch(
                &ROUTING,
                "moe_router_gradient",
                Launch::over(sizes.tokens * WARP_SIZE),
                &[
                    logits,
                    experts,
                    rows,
                    weights,
                    row_weight_gradients,
                    &gradients,
                    tokens,
                    expert_count,
                    top_k,
                    parts,
                    renormalize,
                ],
            )?;
        }
        Ok(gradients)
    }
}
