//! The experts slot, which picks the implementation for its device.

use anyhow::Result;
use flashover_backend::{DType, Device, Fp8, Tensor};
use flashover_slots::{
    Admitted, ExpertActivation, ExpertSizes, ExpertWeights, Experts, Feature, Footprint, Hardware, Plain, Precision,
    Traced, notice_once,
};

use crate::{TopKRouter, cpu, cuda};

/// Routed experts as grouped products over tokens sorted by expert, on the CPU and on CUDA.
///
/// There is no capacity and no padding. The backward pass keeps only the inputs, the routing and at most two values
/// for each unit of a chosen expert, and the results are the same on every run.
#[derive(Debug, Clone, Copy, Default)]
pub struct GroupedExperts;

impl GroupedExperts {
    /// Why the kernels of `device` cannot take so many `tokens` with these sizes, if they cannot.
    pub fn obstacle(device: Device, sizes: ExpertSizes, tokens: usize) -> Option<String> {
        cuda::obstacle(sizes, tokens).filter(|_| device != Device::Cpu)
    }
}

impl Experts for GroupedExperts {
    fn forward(&self, hidden: Tensor, router_logits: Tensor, weights: &ExpertWeights) -> Result<Traced<2, 1>> {
        let (sizes, device) = (Sizes::of(&hidden, &router_logits, weights), hidden.device());
        if sizes.rows == 0 {
            // Parameters that receive no contribution have a gradient of zero.
            return Ok(Traced::new([hidden.zeros_like()?], move |_| {
                Ok([hidden.zeros_like()?, router_logits.zeros_like()?])
            }));
        }
        if weights.precision == Precision::Fp8 && !Fp8::has_kernels(device, &[sizes.hidden, sizes.intermediate]) {
            if device == Device::Cpu {
                notice_once("on the CPU, FP8 runs in the plain experts, which are slower");
                return Plain.forward(hidden, router_logits, weights);
            }
            notice_once("the experts stay in bf16: FP8 needs widths that are multiples of 16");
            let mut unrounded = weights.clone();
            unrounded.precision = Precision::Compute;
            return self.forward(hidden, router_logits, &unrounded);
        }
        if let Some(obstacle) = Self::obstacle(device, sizes.of_layer(), sizes.tokens) {
            notice_once(format!("ScatterMoE's kernels {obstacle}; using the plain experts, which are slower"));
            return Plain.forward(hidden, router_logits, weights);
        }
        let routing = weights.routing_or(&TopKRouter, &router_logits)?;
        let experts = weights.admitted.as_ref().map_or(routing.experts(), Admitted::experts);
        let inputs = [hidden, routing.shares().clone()];
        let Traced { outputs, backward } = match device {
            Device::Cpu => cpu::forward(sizes, inputs, experts, weights),
            Device::Cuda(gpu) => cuda::forward(gpu, sizes, inputs, experts, weights),
        }?;
        Ok(Traced::new(outputs, move |upstream| {
            let [of_hidden, of_shares] = backward(upstream)?;
            Ok([of_hidden, routing.logit_gradients(&of_shares)?])
        }))
    }

    fn supports(&self, feature: Feature) -> bool {
        use Feature::*;
        matches!(feature, GivenRouting | UngatedExperts | GeluExperts | ClampedExperts | ExpertBiases | Fp8Products)
    }

    fn memory(&self, hardware: Hardware, sizes: ExpertSizes) -> Footprint {
        let is_plain =
            if hardware.is_gpu { cuda::obstacle(sizes, 1).is_some() } else { sizes.precision == Precision::Fp8 };
        if is_plain {
            return Plain.memory(hardware, sizes);
        }
        let (ExpertSizes { top_k, hidden, intermediate, .. }, value) = (sizes, hardware.compute.bytes());
        let routing = 4 * size_of::<f32>() * top_k;
        // Beside what is kept, the backward pass has the rows' results and the projections' gradients, with room to spare.
        let mut needs = Footprint::per_token(
            value * top_k * sizes.activation.projections() * intermediate + routing,
            value * top_k * (hidden + 3 * intermediate),
        );
        if sizes.precision == Precision::Fp8 && Fp8::takes_sizes(&[hidden, intermediate]) {
            // A byte for each value of the larger product's operands.
            let projections = sizes.activation.projections() * intermediate;
            (needs.scratch, needs.fixed) = (needs.scratch + top_k * projections, sizes.held * projections * hidden);
            if sizes.are_trained {
                // And for each of both inputs, of the output's gradient, and of all four transposed, with their padding.
                let transposed = cuda::transposed_width([hidden, projections, hidden, intermediate]);
                needs.kept += hidden + top_k * intermediate;
                needs.scratch += hidden + top_k * transposed;
                needs.fixed = needs.fixed.max(sizes.held * cuda::TILE_ROWS * transposed);
            }
        }
        needs
    }
}

/// The dimensions of one call.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) tokens: usize,
    /// Those whose weights are at hand.
    pub(crate) experts: usize,
    /// Those that the router scores.
    pub(crate) scored: usize,
    /// One for each choice that is computed here.
    pub(crate) rows: usize,
    pub(crate) top_k: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) activation: ExpertActivation,
}

impl Sizes {
    /// Panics unless the tensors agree, which the kernels rely on to stay in bounds.
    fn of(states: &Tensor, router_logits: &Tensor, weights: &ExpertWeights) -> Self {
        let ([tokens, _], [experts, hidden, intermediate]) = (states.dims(), weights.dims());
        let (device, [_, scored], top_k) = (states.device(), router_logits.dims(), weights.top_k);
        let admitted = weights.admitted.as_ref();
        let fits = |choices: &Tensor| choices.shape() == [tokens, top_k] && choices.device() == device;
        assert!(
            (states.shape(), states.dtype()) == (&[tokens, hidden], device.compute_dtype())
                && (router_logits.shape(), router_logits.dtype()) == (&[tokens, scored], DType::F32)
                && admitted.map_or(scored == experts, |admitted| scored >= experts && fits(admitted.experts()))
                && router_logits.device() == device
                && weights.gate_up.shape() == [experts, weights.activation.projections() * intermediate, hidden]
                && (1..=scored).contains(&top_k),
            "{states:?} and {router_logits:?} do not fit {weights:?}"
        );
        for (bias, weight) in weights.biases.iter().flatten().zip([&weights.gate_up, &weights.down]) {
            assert!(
                bias.shape() == &weight.shape()[..2] && bias.device() == device,
                "{bias:?} does not fit {weight:?}"
            );
        }
        let rows = admitted.map_or(tokens * top_k, Admitted::count);
        Self { tokens, experts, scored, rows, top_k, hidden, intermediate, activation: weights.activation }
    }

    fn of_layer(self) -> ExpertSizes {
        ExpertSizes::new(self.scored, self.top_k, self.hidden, self.intermediate)
    }

    /// The columns before the activation.
    pub(crate) fn projections(self) -> usize {
        self.intermediate * self.activation.projections()
    }

    /// Those of all tokens, computed here or not.
    pub(crate) fn choices(self) -> usize {
        self.tokens * self.top_k
    }
}
