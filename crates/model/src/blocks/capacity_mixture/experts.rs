//! The experts as batched products. Their capacity bounds the padding that this takes.
//!
//! `E` is the experts at hand, `C` the rows of the busiest, `H` the hidden width and `I` an expert's.

use anyhow::Result;
use flashover_backend::{Parameter, Tensor, product};
use flashover_slots::{Admitted, Traced};

use crate::layout::TripleMlp;
use crate::ops::{NO_ROW, RowTable, best_experts, softmax, triple_gate};

/// The sum of each token's admitted experts, each weighted by its probability among all. `weights` are `[E, H, 2I]`,
/// `[E, H, I]` and `[E, I, H]`.
pub(crate) fn experts(
    hidden: Tensor,
    logits: Tensor,
    admitted: &Admitted,
    weights: &TripleMlp<Parameter>,
) -> Result<Traced<2, 1>> {
    let TripleMlp { gates, up, down } = weights.clone();
    let seating = Seating::new(&logits, admitted, down.shape()[0])?;
    let (count, capacity) = (down.shape()[0], seating.capacity);
    let stacked = move |rows: &Tensor| rows.reshape(&[count, capacity, rows.shape()[1]]);
    let flat = move |stack: Tensor| stack.reshape(&[count * capacity, stack.shape()[2]]);

    let inputs = stacked(&seating.to_rows.apply(&hidden)?); // [E, C, H]
    let project = |weight: &Parameter| product(&inputs, &weight.value()?).named("experts").compute().map(flat);
    let Traced { outputs: [activated], backward } =
        triple_gate(project(&gates)?, project(&up)?, seating.row_shares()?)?;
    let activated = stacked(&activated); // [E, C, I]
    let output = seating.to_tokens.apply(&flat(product(&activated, &down.value()?).named("experts").compute()?))?;

    Ok(Traced::new([output], move |[upstream]| {
        let (upstream, name) = (stacked(&seating.to_rows.apply(&upstream)?), "experts, gradients");
        down.add_gradient_product(product(activated.t(), &upstream).named(name))?;
        let [to_gates, to_up, to_shares] =
            backward([flat(product(&upstream, down.value()?.t()).named(name).compute()?)])?;
        let to_inputs = inputs.empty_like()?;
        for (weight, gradient, accumulate) in [(&gates, stacked(&to_gates), false), (&up, stacked(&to_up), true)] {
            weight.add_gradient_product(product(inputs.t(), &gradient).named(name))?;
            product(&gradient, weight.value()?.t()).named(name).store(&to_inputs, accumulate)?;
        }
        Ok([seating.to_tokens.apply(&flat(to_inputs))?, seating.logit_gradients(&to_shares)?])
    }))
}

/// Which token sits in each of the `E * C` rows.
struct Seating {
    capacity: usize,
    to_rows: RowTable,
    to_tokens: RowTable,
    logits: Tensor,
    /// `[tokens, scored experts]`.
    probabilities: Vec<f32>,
    /// For each row that is taken, its token and its expert among those scored.
    seats: Vec<Option<[usize; 2]>>,
}

impl Seating {
    fn new(logits: &Tensor, admitted: &Admitted, experts: usize) -> Result<Self> {
        let ([tokens, top_k], device) = (admitted.experts().dims(), logits.device());
        let (held, chosen) = (admitted.experts().to_vec::<i32>()?, best_experts(logits, top_k)?);
        let mut queues = vec![Vec::new(); experts];
        for (choice, &expert) in held.iter().enumerate().filter(|(_, expert)| **expert != Admitted::NONE) {
            queues[expert as usize].push(choice);
        }
        // Aligned for the products.
        let capacity = queues.iter().map(Vec::len).max().unwrap_or(0).next_multiple_of(8);
        let (mut seats, mut token_rows) = (vec![None; experts * capacity], vec![NO_ROW; held.len()]);
        for (expert, queue) in queues.iter().enumerate() {
            for (row, &choice) in (expert * capacity..).zip(queue) {
                (seats[row], token_rows[choice]) = (Some([choice / top_k, chosen[choice] as usize]), row as i32);
            }
        }
        let row_tokens: Vec<_> = seats.iter().map(|seat| seat.map_or(NO_ROW, |[token, _]| token as i32)).collect();
        let mut probabilities = logits.to_vec::<f32>()?;
        probabilities.chunks_mut(logits.shape()[1]).for_each(|row| _ = softmax(row));
        Ok(Self {
            capacity,
            to_rows: RowTable::new(device, &row_tokens, 1, tokens)?,
            to_tokens: RowTable::new(device, &token_rows, top_k, seats.len())?,
            logits: logits.clone(),
            probabilities,
            seats,
        })
    }

    fn row_shares(&self) -> Result<Tensor> {
        let share = |[token, expert]: [usize; 2]| self.probabilities[token * self.logits.shape()[1] + expert];
        let shares: Vec<_> = self.seats.iter().map(|seat| seat.map_or(0.0, share)).collect();
        Tensor::from_slice(self.logits.device(), &[shares.len()], &shares)
    }

    fn logit_gradients(&self, to_shares: &Tensor) -> Result<Tensor> {
        let (scored, mut gradients) = (self.logits.shape()[1], vec![0f32; self.logits.len()]);
        for (seat, to_share) in self.seats.iter().zip(to_shares.to_vec::<f32>()?) {
            let Some([token, expert]) = *seat else { continue };
            let (row, probabilities) =
                (&mut gradients[token * scored..][..scored], &self.probabilities[token * scored..]);
            let along = to_share * probabilities[expert];
            row.iter_mut().zip(probabilities).for_each(|(gradient, probability)| *gradient -= along * probability);
            row[expert] += along;
        }
        Tensor::from_slice(self.logits.device(), self.logits.shape(), &gradients)
    }
}
