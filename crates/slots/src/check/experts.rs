//! Checks routers and experts.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Device, Tensor};

use super::harness::{Trial, compare};
use super::{Finding, each, fan_in, fill_column};
use crate::{
    Admitted, ExpertActivation, ExpertGroups, ExpertWeights, Experts, Feature, Plain, Router, RoutingRule, Scoring,
};

/// `[tokens * experts]`, with ties. If `skewed`, one expert is idle and another takes most tokens.
fn logits(trial: &mut Trial, [tokens, experts]: [usize; 2], skewed: bool) -> Result<Vec<f32>> {
    let mut logits = trial.random(&[tokens, experts], 1.0)?.to_vec::<f32>()?;
    for (token, row) in logits.chunks_mut(experts).enumerate() {
        if skewed {
            (row[0], row[2]) = (-9.0, 2.0);
        }
        match token % 11 {
            3 => row[1..].fill(0.5),
            // Equal in bf16, but not in float32.
            7 => row.iter_mut().zip(0u16..).skip(1).for_each(|(logit, rank)| *logit = 2.0 + 1e-5 * f32::from(rank)),
            _ => {}
        }
    }
    Ok(logits)
}

/// Checks a router's choices, their shares and the logits' gradients, with ties and up to 1,024 experts.
pub fn router(slot: &dyn Router, device: Device) -> Result<Vec<Finding>> {
    let ungrouped = [[0, 4, 2], [1, 3, 3], [301, 40, 8], [77, 512, 10], [45, 1024, 37]].map(|shape| (shape, None));
    let grouped = [([90, 256, 8], (8, 4)), ([33, 6, 2], (3, 1)), ([40, 160, 6], (32, 31))];
    let grouped = grouped.map(|(shape, (count, allowed))| (shape, Some(ExpertGroups::new(count, allowed))));
    let shapes = ungrouped.into_iter().chain(grouped.into_iter().filter(|_| slot.supports(Feature::GroupedRouting)));
    let scale = if slot.supports(Feature::ScaledShares) { 2.5 } else { 1.0 };
    let sigmoid = slot.supports(Feature::SigmoidRouter).then_some(Scoring::Sigmoid { epsilon: 1e-3 });
    let scorings =
        [(Scoring::Softmax, false)].into_iter().chain(sigmoid.into_iter().flat_map(|it| [(it, false), (it, true)]));
    let kinds = Vec::from_iter(scorings.flat_map(|kind| [(kind, true), (kind, false)]));
    let cases = shapes.flat_map(|shape| kinds.iter().map(move |&kind| (shape, kind)));
    each(cases, |(([tokens, experts, top_k], groups), ((scoring, has_bias), renormalize))| {
        let rule = RoutingRule { top_k, renormalize, scoring, scale, groups };
        let label = format!("router, {tokens} tokens, {experts} experts, {rule:?}, bias {has_bias}");
        compare(&label, [slot, &Plain], device, |slot, trial| {
            let logits = logits(trial, [tokens, experts], false)?;
            let logits = Tensor::from_slice(trial.device, &[tokens, experts], &logits)?;
            // In steps that bf16 would lose.
            let bias = Vec::from_iter((0..experts).map(|expert| 1.0 + (expert * 37 % experts) as f32 * 3e-4));
            let bias = has_bias.then(|| Tensor::from_slice(trial.device, &[experts], &bias)).transpose()?;
            let routing = slot.route(&logits, bias.as_ref(), &rule)?;
            // As marks among all experts, since a wrong index may be near the right one.
            let mut places = vec![0f32; tokens * experts];
            for (choice, expert) in routing.experts().to_vec::<i32>()?.into_iter().enumerate() {
                places[choice / rule.top_k * experts + expert as usize] = 1.0 + (choice % rule.top_k) as f32;
            }
            trial.record("choices", &Tensor::from_slice(Device::Cpu, &[tokens, experts], &places)?)?;
            trial.record("shares", routing.shares())?;
            let upstream = trial.random(&[tokens, rule.top_k], 1.0)?.cast(routing.shares().dtype())?;
            trial.record("gradient of the logits", &routing.logit_gradients(&upstream)?)
        })
    })
}

/// Checks experts, with tied logits, idle experts and one that takes every token.
pub fn experts(slot: &dyn Experts, device: Device) -> Result<Vec<Finding>> {
    // Tokens, [experts, hidden, intermediate], top_k, renormalize, skewed, and the experts at hand if not all are.
    let cases = [
        (0, [4, 128, 128], 2, true, false, None),
        // Renormalized, a lone token's logits would get only a difference of two sums, which may all but cancel.
        (1, [8, 128, 64], 2, false, false, None),
        (301, [5, 256, 128], 2, true, false, None),
        (523, [6, 384, 256], 3, false, true, None),
        (130, [40, 128, 64], 8, true, false, None),
        (97, [130, 64, 32], 1, false, false, None),
        (129, [3, 200, 72], 3, true, false, None),
        (17, [4, 37, 19], 2, true, true, None),
        (301, [8, 128, 64], 3, true, false, Some(4..6)),
        (523, [6, 72, 40], 4, false, true, Some(0..3)),
        (40, [6, 72, 40], 1, true, true, Some(0..1)),
        (70, [512, 32, 16], 10, true, false, None),
    ];
    let others = [ExpertActivation::SquaredRelu, ExpertActivation::GeGlu, ExpertActivation::ClampedSwiGlu];
    let others = others.into_iter().filter(|it| it.feature().is_some_and(|feature| slot.supports(feature)));
    let of_others = others.flat_map(|it| [1, 3, 5, 6, 7, 9].map(|index| (it, cases[index].clone())));
    let cases = cases.clone().map(|case| (ExpertActivation::SwiGlu, case)).into_iter().chain(of_others);
    each(cases, |(activation, (tokens, [experts, hidden, intermediate], top_k, renormalize, skewed, at_hand))| {
        let is_sigmoid = skewed && top_k > 1 && slot.supports(Feature::GivenRouting);
        let is_clamped = activation == ExpertActivation::ClampedSwiGlu;
        let has_biases = (is_clamped || top_k == 4) && slot.supports(Feature::ExpertBiases);
        let held = at_hand.clone().unwrap_or(0..experts);
        let label = format!(
            "{activation:?} experts {held:?}, {tokens} tokens, top {top_k} of {experts}, {hidden} by {intermediate}"
        );
        compare(&label, [slot, &Plain], device, |slot, trial| {
            let gate_up = trial.parameter(
                "gate_up",
                &[held.len(), activation.projections() * intermediate, hidden],
                fan_in(hidden),
            )?;
            let down = trial.parameter("down", &[held.len(), hidden, intermediate], fan_in(intermediate))?;
            let logits = logits(trial, [tokens, experts], skewed)?;
            let mut rule = RoutingRule::new(top_k, renormalize);
            let mut weights = ExpertWeights::with_activation(activation, [gate_up, down], &rule);
            if has_biases {
                let of_gate_up = trial.parameter("gate_up bias", &weights.gate_up.shape()[..2], 0.5)?;
                // Far past each limit, since rounding decides the gradient of a value that is close to one.
                let past_limits = [(0, 20.0), (1, -20.0), (intermediate + 2, 20.0), (intermediate + 3, -20.0)];
                for (column, value) in past_limits.into_iter().filter(|_| is_clamped) {
                    fill_column(&of_gate_up.value()?, column, value)?;
                }
                weights.biases = Some([of_gate_up, trial.parameter("down bias", &[held.len(), hidden], 1.0)?]);
            }
            if at_hand.is_some() {
                let chosen = rule.choose(&logits, None, experts);
                weights.admitted = Some(admit(trial.device, &chosen, top_k, &held)?);
            }
            let logits = Tensor::from_slice(trial.device, &[tokens, experts], &logits)?;
            if is_sigmoid {
                (rule.scoring, rule.scale) = (Scoring::Sigmoid { epsilon: 0.0 }, 2.5);
                weights.routing = Some(Plain.route(&logits, None, &rule)?);
            }
            let traced = slot.forward(trial.random(&[tokens, hidden], 1.0)?, logits, &weights)?;
            trial.trace(["hidden", "router logits"], traced)
        })
    })
}

/// Those of a rule's `chosen` experts that are among the `held` ones.
fn admit(device: Device, chosen: &[i32], top_k: usize, held: &Range<usize>) -> Result<Admitted> {
    let index = |&it: &i32| if held.contains(&(it as usize)) { it - held.start as i32 } else { Admitted::NONE };
    let experts: Vec<i32> = chosen.iter().map(index).collect();
    let count = experts.iter().filter(|&&expert| expert != Admitted::NONE).count();
    // SAFETY: they were just counted, and a token's choices are distinct.
    Ok(unsafe { Admitted::new(Tensor::from_slice(device, &[chosen.len() / top_k, top_k], &experts)?, count) })
}
