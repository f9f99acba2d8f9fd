//! Flashover's ScatterMoE and flash attention as differentiable operations for any burn model.
//!
//! The model runs on [`Cpu`] or [`Cuda`], or on burn's `Autodiff` of either. Its tensors are float32, and on a GPU
//! these operations round them to bf16. Like burn's own, they panic on a wrong shape or a failure of the device.

use anyhow::{Result, bail};
use burn::tensor::Tensor as BurnTensor;
use flashover_backend::{Parameter, Role, Tensor};
pub use flashover_bridge::{Backend, Cpu, Cuda, CudaDevice};
use flashover_bridge::{operation, or_fail};
use flashover_padding_free::FlashAttention;
use flashover_scattermoe::GroupedExperts;
pub use flashover_slots::formula::times_transposed;
use flashover_slots::formula::{differentiable, in_compute_format};
use flashover_slots::{Attention, ExpertSizes, ExpertWeights, Experts, Sequences, Traced};
pub use flashover_slots::{AttentionOptions, Heads};

/// How tokens are sent to experts.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Routing {
    /// How many experts a token goes to: those with its largest logits, weighted by the softmax over all.
    pub top_k: usize,
    /// Whether those weights are divided by their sum.
    pub renormalize: bool,
}

impl Routing {
    /// See the fields.
    pub fn new(top_k: usize, renormalize: bool) -> Self {
        Self { top_k, renormalize }
    }
}

/// A mixture of experts, each of which computes `down * (silu(gate * x) ⊙ (up * x))`. No token is dropped.
///
/// `hidden` is `[tokens, hidden]`, as the output is, and `router_logits` is `[tokens, experts]`. `gate_up` is
/// `[experts, 2 * intermediate, hidden]`, with each expert's gate rows first, and `down` is
/// `[experts, hidden, intermediate]`. On a GPU, both widths are multiples of 8.
pub fn experts<B: Backend>(
    hidden: BurnTensor<B, 2>,
    router_logits: BurnTensor<B, 2>,
    gate_up: BurnTensor<B, 3>,
    down: BurnTensor<B, 3>,
    routing: Routing,
) -> BurnTensor<B, 2> {
    let shapes @ [_, [count, width, intermediate]] = [gate_up.dims(), down.dims()];
    let inputs = [hidden, router_logits, gate_up.flatten(0, 1), down.flatten(0, 1)];
    operation(inputs, |[hidden, router_logits, gate_up, down], wanted| {
        let sizes = ExpertSizes::new(count, routing.top_k, width, intermediate);
        refuse_fallback("ScatterMoE", GroupedExperts::obstacle(hidden.device(), sizes, hidden.shape()[0]))?;
        let stack = |matrices: &Tensor, shape: [usize; 3], is_wanted| {
            let parameter = Parameter::new("experts", in_compute_format(&matrices.reshape(&shape))?, Role::Expert);
            if is_wanted { parameter.trainable() } else { Ok(parameter) }
        };
        let (gate_up, down) = (stack(&gate_up, shapes[0], wanted[2])?, stack(&down, shapes[1], wanted[3])?);
        let weights = ExpertWeights::new(gate_up, down, routing.top_k, routing.renormalize);
        let Traced { outputs: [output], backward } =
            GroupedExperts.forward(in_compute_format(&hidden)?, router_logits, &weights)?;
        let pullback = move |upstream| {
            let [of_hidden, of_logits] = backward([in_compute_format(&upstream)?])?;
            Ok([Some(of_hidden), Some(of_logits), weights.gate_up.take_gradient()?, weights.down.take_gradient()?])
        };
        Ok((output, Box::new(pullback)))
    })
}

/// Causal attention within each of some sequences that lie end to end, and have these `lengths`.
///
/// Each row of `qkv`, `[tokens, (query + 2 * key_value) * size]`, holds a token's query heads, then its key heads, then
/// its value heads. The output is `[tokens, query * size]`. On a GPU, a head has at most 256 values.
pub fn attention<B: Backend>(
    qkv: BurnTensor<B, 2>,
    lengths: &[usize],
    heads: Heads,
    options: AttentionOptions,
) -> BurnTensor<B, 2> {
    let ends = lengths.iter().scan(0, |end, length| {
        *end += length;
        Some(*end)
    });
    let (bounds, device) = (Vec::from_iter(std::iter::once(0).chain(ends)), or_fail(B::our_device(&qkv.device())));
    differentiable([qkv], |[qkv]| {
        refuse_fallback("flash attention", FlashAttention::obstacle(device, &heads, &options, false))?;
        FlashAttention::default().forward(in_compute_format(&qkv)?, &heads, &options, &Sequences::new(device, &bounds)?)
    })
}

/// The trainer would fall back on the plain slot, whose backward pass cannot run inside the caller's.
fn refuse_fallback(name: &str, obstacle: Option<String>) -> Result<()> {
    obstacle.map_or(Ok(()), |obstacle| bail!("{name}'s kernels {obstacle}"))
}

#[cfg(test)]
mod tests;
