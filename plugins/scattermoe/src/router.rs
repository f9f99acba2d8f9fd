//! The router slot: top-k routing that never waits for the GPU.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor, host};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Router, Routing, RoutingRule};

kernel_module!(static ROUTER = Module::new("router", include_str!("../kernels/router.cu")));

const WARP_SIZE: usize = 32;

/// Chooses each token's experts and their shares in one pass over the logits.
#[derive(Debug, Clone, Copy, Default)]
pub struct TopKRouter;

impl Router for TopKRouter {
    fn route(&self, logits: &Tensor, rule: &RoutingRule) -> Result<Routing> {
        let [tokens, scored] = rule.dims_of(logits);
        let empty = |dtype| Tensor::empty(logits.device(), &[tokens, rule.top_k], dtype);
        let (experts, shares) = (empty(DType::I32)?, empty(DType::F32)?);
        let choices = Choices { logits: logits.clone(), rule: *rule, experts: experts.clone(), shares: shares.clone() };
        choices.fill()?;
        // SAFETY: whatever the logits hold, a token's choices are distinct experts, and nothing writes to them again.
        Ok(unsafe { Routing::new(experts, shares, scored, move |upstream| choices.logit_gradients(upstream)) })
    }
}

struct Choices {
    /// `[tokens, scored]`.
    logits: Tensor,
    rule: RoutingRule,
    /// These two are `[tokens, top_k]`.
    experts: Tensor,
    shares: Tensor,
}

impl Choices {
    fn fill(&self) -> Result<()> {
        let (Self { logits, rule, experts, shares }, [tokens, scored]) = (self, self.logits.dims());
        if let Device::Cuda(gpu) = logits.device() {
            let launch = Launch::over(tokens * WARP_SIZE).bytes(logits.byte_len());
            let [tokens, scored, top_k, renormalize] = &self.kernel_sizes();
            // SAFETY: the sizes are the tensors' own.
            return unsafe {
                gpu.launch(&ROUTER, "moe_route", launch, &[logits, experts, shares, tokens, scored, top_k, renormalize])
            };
        }
        let (logits, mut shares) = (logits.read::<f32>(), shares.write::<f32>());
        let chosen = rule.choose(&logits, scored);
        for ((logits, chosen), shares) in
            logits.chunks(scored).zip(chosen.chunks(rule.top_k)).zip(shares.chunks_mut(rule.top_k))
        {
            let score = |logit: &f32| host::exp(logit - logits[chosen[0] as usize]);
            shares.iter_mut().zip(chosen).for_each(|(share, &expert)| *share = score(&logits[expert as usize]));
            let sum: f32 = if rule.renormalize { shares.iter().sum() } else { logits.iter().map(score).sum() };
            shares.iter_mut().for_each(|share| *share /= sum);
        }
        experts.write::<i32>().copy_from_slice(&chosen);
        Ok(())
    }

    /// With `p` the softmax that gave the shares `w` (over the chosen experts alone if renormalized), a logit's
    /// gradient is `-p * sum(w dw)`, plus `w dw` if its expert was chosen.
    fn logit_gradients(&self, upstream: &Tensor) -> Result<Tensor> {
        let (Self { logits, rule, experts, shares }, [tokens, scored]) = (self, self.logits.dims());
        let gradients = logits.empty_like()?;
        if let Device::Cuda(gpu) = logits.device() {
            let launch = Launch::over(tokens * WARP_SIZE).bytes(logits.byte_len());
            let [tokens, scored, top_k, renormalize] = &self.kernel_sizes();
            // SAFETY: `upstream` is like the shares, and `experts` holds indices into the logits.
            unsafe {
                gpu.launch(
                    &ROUTER,
                    "moe_route_backward",
                    launch,
                    &[logits, experts, shares, upstream, &gradients, tokens, scored, top_k, renormalize],
                )
            }?;
            return Ok(gradients);
        }
        let (logits, experts) = (logits.read::<f32>(), experts.read::<i32>());
        let (shares, upstream) = (shares.read::<f32>(), upstream.read::<f32>());
        for (token, gradients) in gradients.write::<f32>().chunks_mut(scored).enumerate() {
            let (logits, own) = (&logits[token * scored..][..scored], token * rule.top_k..(token + 1) * rule.top_k);
            let (experts, shares, upstream) = (&experts[own.clone()], &shares[own.clone()], &upstream[own]);
            let mean = host::dot(shares, upstream);
            // The first choice has the largest logit, and its share is one over the softmax's denominator.
            let (largest, scale) = (logits[experts[0] as usize], -mean * shares[0]);
            for (gradient, logit) in gradients.iter_mut().zip(logits) {
                *gradient = if rule.renormalize { 0.0 } else { scale * host::exp(logit - largest) };
            }
            for ((&expert, share), upstream) in experts.iter().zip(shares).zip(upstream) {
                gradients[expert as usize] = share * (upstream - mean);
            }
        }
        Ok(gradients)
    }

    fn kernel_sizes(&self) -> [i32; 4] {
        let [tokens, scored] = self.logits.dims();
        [tokens, scored, self.rule.top_k, self.rule.renormalize.into()].map(|size| size as i32)
    }
}
