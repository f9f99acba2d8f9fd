//! RMSNorm and LayerNorm, alone or with the residual add before it.

mod cpu;
mod cuda;

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_slots::{Feature, Footprint, Hardware, Norm, NormWeights, Plain, Traced, notice_once};

use crate::{Fused, can_fuse, odd_size};

/// What the forward pass keeps.
struct Kept {
    /// `[tokens, hidden]`: what was normalized.
    input: Tensor,
    /// Float32 `[tokens]`: what a LayerNorm took off each row. An RMSNorm has none.
    means: Option<Tensor>,
    /// Float32 `[tokens]`: `1 / sqrt(mean square + epsilon)` of what was left.
    inverse_roots: Tensor,
    weights: NormWeights,
}

/// A tensor added to the residual, with its scale.
type Branch<'a> = Option<(&'a Tensor, f32)>;

fn fits(input: &Tensor) -> bool {
    let [_, hidden] = input.dims();
    if input.device() != Device::Cpu && hidden > cuda::WIDEST {
        notice_once(format!("the norm runs unfused: its kernel takes rows of up to {}, not {hidden}", cuda::WIDEST));
        return false;
    }
    can_fuse("the norm", input, &[hidden])
}

/// With a bias it is a LayerNorm.
fn forward(residual: Tensor, branch: Branch, weights: &NormWeights) -> Result<(Tensor, Kept)> {
    branch.iter().for_each(|(branch, _)| branch.assert_like(&residual));
    for parameter in [&weights.weight].into_iter().chain(&weights.bias) {
        let fits = parameter.shape() == &residual.shape()[1..] && parameter.device() == residual.device();
        assert!(fits, "{parameter:?} does not fit {residual:?}");
    }
    let per_token = || Tensor::empty(residual.device(), &residual.shape()[..1], DType::F32);
    let kept = Kept {
        input: if branch.is_some() { residual.empty_like()? } else { residual.clone() },
        means: weights.bias.as_ref().map(|_| per_token()).transpose()?,
        inverse_roots: per_token()?,
        weights: weights.clone(),
    };
    let normed = match residual.device() {
        Device::Cpu => cpu::forward(&residual, branch, &kept),
        Device::Cuda(gpu) => cuda::forward(gpu, &residual, branch, &kept),
    }?;
    Ok((normed, kept))
}

/// The gradients of the residual and of the branch. `added` holds the sum's own gradient and the branch's scale.
fn backward(kept: &Kept, normed_gradient: &Tensor, added: Branch) -> Result<[Tensor; 2]> {
    added.iter().map(|&(gradient, _)| gradient).chain([normed_gradient]).for_each(|it| it.assert_like(&kept.input));
    let gradient = kept.input.empty_like()?;
    let scaled = added.filter(|&(_, scale)| scale != 1.0).map(|_| gradient.empty_like()).transpose()?;
    match gradient.device() {
        Device::Cpu => cpu::backward(kept, normed_gradient, added, &gradient, scaled.as_ref()),
        Device::Cuda(gpu) => cuda::backward(gpu, kept, normed_gradient, added, &gradient, scaled.as_ref()),
    }?;
    Ok([gradient.clone(), scaled.unwrap_or(gradient)])
}

fn alone(input: Tensor, weights: &NormWeights) -> Result<Traced<1, 1>> {
    let (normed, kept) = forward(input, None, weights)?;
    Ok(Traced::new([normed], move |[upstream]| backward(&kept, &upstream, None).map(|[gradient, _]| [gradient])))
}

fn after_add(residual: Tensor, branch: Tensor, scale: f32, weights: &NormWeights) -> Result<Traced<2, 2>> {
    let (normed, kept) = forward(residual, Some((&branch, scale)), weights)?;
    Ok(Traced::new([kept.input.clone(), normed], move |[sum_gradient, normed_gradient]| {
        backward(&kept, &normed_gradient, Some((&sum_gradient, scale)))
    }))
}

impl Norm for Fused {
    fn rms(&self, input: Tensor, weights: &NormWeights) -> Result<Traced<1, 1>> {
        assert!(weights.bias.is_none(), "an RMSNorm has no bias");
        if fits(&input) { alone(input, weights) } else { Plain.rms(input, weights) }
    }

    fn add_rms(&self, residual: Tensor, branch: Tensor, scale: f32, weights: &NormWeights) -> Result<Traced<2, 2>> {
        assert!(weights.bias.is_none(), "an RMSNorm has no bias");
        match fits(&residual) {
            true => after_add(residual, branch, scale, weights),
            false => Plain.add_rms(residual, branch, scale, weights),
        }
    }

    fn layer(&self, input: Tensor, weights: &NormWeights) -> Result<Traced<1, 1>> {
        assert!(weights.bias.is_some(), "a LayerNorm has a bias");
        if fits(&input) { alone(input, weights) } else { Plain.layer(input, weights) }
    }

    fn add_layer(&self, residual: Tensor, branch: Tensor, scale: f32, weights: &NormWeights) -> Result<Traced<2, 2>> {
        assert!(weights.bias.is_some(), "a LayerNorm has a bias");
        match fits(&residual) {
            true => after_add(residual, branch, scale, weights),
            false => Plain.add_layer(residual, branch, scale, weights),
        }
    }

    fn supports(&self, feature: Feature) -> bool {
        matches!(feature, Feature::Float32OnGpu | Feature::OffsetNorm)
    }

    fn memory(&self, hardware: Hardware, hidden: usize) -> Footprint {
        let is_fused = odd_size(hardware.is_gpu, &[hidden]).is_none() && !(hardware.is_gpu && hidden > cuda::WIDEST);
        if is_fused { Footprint::default() } else { Norm::memory(&Plain, hardware, hidden) }
    }
}
