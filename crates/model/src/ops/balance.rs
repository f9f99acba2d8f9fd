//! How the routers load the experts, and the loss that evens the load.
//!
//! As in transformers' Mixtral, all layers are pooled. A row is one token, not padding, in one layer, and
//! `loss = E * sum over experts of (assignments per row) * (mean probability)`. Only the probabilities have a gradient.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor, host};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_distributed::{Collective, Group};
use flashover_slots::Routing;

use super::{ROW_THREADS, WARP_SIZE, integers};

kernel_module!(static BALANCE = Module::new("balance", include_str!("../../kernels/balance.cu")));

/// The grid of `router_statistics`. It is fixed, so that sums are the same on every card.
const BLOCKS: usize = 512;
const WARPS: usize = 8;

/// Sums over the routers of one pass.
#[derive(Clone)]
pub(crate) struct RouterStatistics {
    /// I32 `[sparse layers, E]`: how many tokens each expert took.
    pub(crate) counts: Tensor,
    /// F32 `[blocks, E]`: partial sums of the probabilities over all layers.
    probabilities: Tensor,
    /// I32 `[T]`, nonzero for padding, if there is any.
    padding: Option<Tensor>,
    rows: usize,
}

/// What the backward pass needs of the loss.
pub(crate) struct BalanceGradient {
    /// F32 `[E]`: assignments per row.
    shares: Tensor,
    padding: Option<Tensor>,
    scale: f32,
}

impl RouterStatistics {
    pub(crate) fn new(device: Device, layers: usize, experts: usize, padding: &[bool]) -> Result<Self> {
        let blocks = if device == Device::Cpu { 1 } else { BLOCKS };
        Ok(Self {
            counts: Tensor::zeros(device, &[layers, experts], DType::I32)?,
            probabilities: Tensor::zeros(device, &[blocks, experts], DType::F32)?,
            padding: padding
                .contains(&true)
                .then(|| integers(device, padding.iter().map(|&is| is.into())))
                .transpose()?,
            rows: layers * padding.iter().filter(|&&is| !is).count(),
        })
    }

    /// Adds the float32 `logits` `[T, E]` of the sparse layer numbered `layer`, with their `routing`.
    pub(crate) fn observe(&self, layer: usize, logits: &Tensor, routing: &Routing) -> Result<()> {
        let ([tokens, experts], counts) = (logits.dims(), self.counts.entry(layer));
        let (chosen, [routed, top_k]) = (routing.experts(), routing.experts().dims());
        assert_eq!([routed, routing.scored()], [tokens, experts]);
        assert_fits(logits, counts.len(), self.padding.as_ref());
        if let Device::Cuda(gpu) = logits.device() {
            let launch = Launch::new(BLOCKS, WARPS * WARP_SIZE).shared_bytes((WARPS + 1) * experts * size_of::<f32>());
            let (launch, sizes) = (launch.bytes(logits.byte_len()), [tokens, experts, top_k].map(|size| size as i32));
            let Self { probabilities, padding, .. } = self;
            // SAFETY: the shapes were asserted, and `probabilities` has a row for each block.
            return unsafe {
                gpu.launch(
                    &BALANCE,
                    "router_statistics",
                    launch,
                    &[&counts, probabilities, logits, chosen, padding, &sizes[0], &sizes[1], &sizes[2]],
                )
            };
        }
        let (mut counts, mut sums) = (counts.write::<i32>(), vec![0.0; experts]);
        let chosen = chosen.read::<i32>();
        for_each_real_token(logits, self.padding.as_ref(), |token, probabilities| {
            sums.iter_mut().zip(probabilities).for_each(|(sum, &probability)| *sum += f64::from(probability));
            chosen[token * top_k..][..top_k].iter().for_each(|&expert| counts[expert as usize] += 1);
        });
        self.probabilities.write::<f32>().iter_mut().zip(sums).for_each(|(total, sum)| *total += sum as f32);
        Ok(())
    }

    /// Once every layer has been observed: the sums of all ranks that share the batch. If there are others, it waits for
    /// them.
    pub(crate) fn pooled_over(&self, group: &Group) -> Result<Self> {
        if group.size() == 1 {
            return Ok(self.clone());
        }
        let (all, probabilities) =
            (group.gather(&(self.counts.to_vec::<i32>()?, self.rows))?, self.probabilities.scaled(1.0)?);
        group.run(Collective::Sum(probabilities.clone()))?;
        let counts = (0..self.counts.len()).map(|at| all.iter().map(|(counts, _)| counts[at]).sum());
        let counts = integers(self.counts.device(), counts)?.reshape(self.counts.shape());
        Ok(Self { counts, probabilities, padding: self.padding.clone(), rows: all.iter().map(|(_, rows)| rows).sum() })
    }

    /// Once every layer has been observed: the loss, F32 `[1]`, and the gradient of `weight` times it.
    pub(crate) fn loss(&self, weight: f32) -> Result<(Tensor, BalanceGradient)> {
        let ([layers, experts], device, rows) = (self.counts.dims(), self.counts.device(), self.rows.max(1) as f32);
        let (loss, shares) = (Tensor::empty(device, &[1], DType::F32)?, Tensor::empty(device, &[experts], DType::F32)?);
        let Self { counts, probabilities, .. } = self;
        match device {
            Device::Cpu => {
                let (counts, mut shares) = (counts.read::<i32>(), shares.write::<f32>());
                for (expert, share) in shares.iter_mut().enumerate() {
                    *share =
                        (0..layers).map(|layer| i64::from(counts[layer * experts + expert])).sum::<i64>() as f32 / rows;
                }
                loss.write::<f32>()[0] = experts as f32 * host::dot(&shares, &probabilities.read()) / rows;
            }
            // SAFETY: the sizes are the tensors' own.
            Device::Cuda(gpu) => unsafe {
                let [layers, blocks, experts] = [layers, BLOCKS, experts].map(|size| size as i32);
                let launch = Launch::new(1, ROW_THREADS);
                gpu.launch(
                    &BALANCE,
                    "balance_loss",
                    launch,
                    &[&loss, &shares, counts, probabilities, &layers, &blocks, &experts, &rows],
                )?;
            },
        }
        Ok((loss, BalanceGradient { shares, padding: self.padding.clone(), scale: weight * experts as f32 / rows }))
    }
}

impl BalanceGradient {
    /// `gradient` plus the loss's gradient for one layer's `logits`.
    pub(crate) fn add_to(&self, gradient: Tensor, logits: &Tensor) -> Result<Tensor> {
        let (Self { shares, padding, scale }, [tokens, experts]) = (self, logits.dims());
        assert_fits(logits, shares.len(), padding.as_ref());
        assert_eq!((gradient.shape(), gradient.dtype()), (logits.shape(), logits.dtype()));
        let gradient = gradient.into_unique()?;
        match logits.device() {
            Device::Cpu => {
                let (mut gradient, shares) = (gradient.write::<f32>(), shares.read::<f32>());
                for_each_real_token(logits, padding.as_ref(), |token, probabilities| {
                    let mean = host::dot(probabilities, &shares);
                    for (expert, gradient) in gradient[token * experts..][..experts].iter_mut().enumerate() {
                        *gradient += scale * probabilities[expert] * (shares[expert] - mean);
                    }
                });
            }
            // SAFETY: the shapes were asserted.
            Device::Cuda(gpu) => unsafe {
                let launch = Launch::over(tokens * WARP_SIZE).bytes(3 * logits.byte_len());
                let (tokens, experts) = (tokens as i32, experts as i32);
                gpu.launch(
                    &BALANCE,
                    "balance_backward",
                    launch,
                    &[&gradient, logits, padding, shares, &tokens, &experts, scale],
                )?;
            },
        }
        Ok(gradient)
    }
}

fn assert_fits(logits: &Tensor, experts: usize, padding: Option<&Tensor>) {
    let tokens = padding.map_or(logits.shape()[0], Tensor::len);
    assert!(
        logits.shape() == [tokens, experts] && logits.dtype() == DType::F32,
        "{logits:?} are not the routers' logits"
    );
}

/// Calls `visit` with a token's index and probabilities.
fn for_each_real_token(logits: &Tensor, padding: Option<&Tensor>, mut visit: impl FnMut(usize, &[f32])) {
    let ([_, experts], padding) = (logits.dims(), padding.map(Tensor::read::<i32>));
    let mut probabilities = vec![0.0; experts];
    for (token, logits) in logits.read::<f32>().chunks(experts).enumerate() {
        if padding.as_ref().is_none_or(|padding| padding[token] == 0) {
            probabilities.copy_from_slice(logits);
            super::softmax(&mut probabilities);
            visit(token, &probabilities);
        }
    }
}

#[cfg(test)]
mod tests {
    use flashover_slots::{Plain, Router, RoutingRule};

    use super::*;

    /// The loss and the counts for top-1 of two experts; each layer gives its tokens' logits.
    fn pooled(layers: &[&[[f32; 2]]]) -> (f32, Vec<i32>) {
        let statistics = RouterStatistics::new(Device::Cpu, layers.len(), 2, &vec![false; layers[0].len()]).unwrap();
        for (index, logits) in layers.iter().enumerate() {
            let logits = Tensor::from_slice(Device::Cpu, &[logits.len(), 2], logits.as_flattened()).unwrap();
            statistics
                .observe(index, &logits, &Plain.route(&logits, None, &RoutingRule::new(1, true)).unwrap())
                .unwrap();
        }
        (statistics.loss(1.0).unwrap().0.to_vec().unwrap()[0], statistics.counts.to_vec().unwrap())
    }

    #[test]
    fn layers_are_pooled_so_opposite_imbalances_cancel() {
        assert_eq!(pooled(&[&[[99.0, 0.0]], &[[0.0, 99.0]]]), (1.0, vec![1, 0, 0, 1]));
    }

    #[test]
    fn softmax_is_applied_once() {
        let (loss, _) = pooled(&[&[[0.9f32.ln(), 0.1f32.ln()]]]);
        assert!((loss - 1.8).abs() < 1e-6, "{loss}");
    }

    #[test]
    fn logits_that_bf16_would_merge_are_told_apart_and_ties_go_to_the_first() {
        assert_eq!(pooled(&[&[[1.000, 1.002]], &[[1.0, 1.0]], &[[-0.0, 0.0]]]).1, [0, 1, 1, 0, 1, 0]);
    }
}
