//! The experts as batched products. Their capacity bounds the padding that this takes.
//!
//! `E` is the experts at hand, `C` the rows of the busiest, `H` the hidden width and `I` an expert's.

use anyhow::Result;
use flashover_backend::{Parameter, Tensor, product};
use flashover_slots::{Admitted, Routing, Traced};

use crate::ops::{NO_ROW, RowTable, triple_gate};

/// The sum of each token's admitted experts, each weighted by its probability among all. `weights` are `[E, H, 2I]`,
/// `[E, H, I]` and `[E, I, H]`.
pub(super) fn experts(
    hidden: Tensor,
    routing: Routing,
    admitted: &Admitted,
    weights: &[Parameter; 3],
) -> Result<Traced<2, 1>> {
    let [gates, up, down] = weights.clone();
    let seating = Seating::new(routing, admitted, down.shape()[0])?;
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
    routing: Routing,
    /// For each row that is taken, its place among all tokens' choices.
    seats: Vec<Option<usize>>,
}

impl Seating {
    fn new(routing: Routing, admitted: &Admitted, experts: usize) -> Result<Self> {
        let ([tokens, top_k], device) = (admitted.experts().dims(), admitted.experts().device());
        let held = admitted.experts().to_vec::<i32>()?;
        let mut queues = vec![Vec::new(); experts];
        for (choice, &expert) in held.iter().enumerate().filter(|(_, expert)| **expert != Admitted::NONE) {
            queues[expert as usize].push(choice);
        }
        // Aligned for the products.
        let capacity = queues.iter().map(Vec::len).max().unwrap_or(0).next_multiple_of(8);
        let (mut seats, mut token_rows) = (vec![None; experts * capacity], vec![NO_ROW; held.len()]);
        for (expert, queue) in queues.iter().enumerate() {
            for (row, &choice) in (expert * capacity..).zip(queue) {
                (seats[row], token_rows[choice]) = (Some(choice), row as i32);
            }
        }
        let row_tokens: Vec<_> =
            seats.iter().map(|seat| seat.map_or(NO_ROW, |choice| (choice / top_k) as i32)).collect();
        Ok(Self {
            capacity,
            to_rows: RowTable::new(device, &row_tokens, 1, tokens)?,
            to_tokens: RowTable::new(device, &token_rows, top_k, seats.len())?,
            routing,
            seats,
        })
    }

    fn row_shares(&self) -> Result<Tensor> {
        let by_choice = self.routing.shares().to_vec::<f32>()?;
        let shares: Vec<_> = self.seats.iter().map(|seat| seat.map_or(0.0, |choice| by_choice[choice])).collect();
        Tensor::from_slice(self.routing.shares().device(), &[shares.len()], &shares)
    }

    fn logit_gradients(&self, to_row_shares: &Tensor) -> Result<Tensor> {
        let shares = self.routing.shares();
        let mut gradients = vec![0f32; shares.len()];
        for (seat, gradient) in self.seats.iter().zip(to_row_shares.to_vec::<f32>()?) {
            seat.iter().for_each(|&choice| gradients[choice] = gradient);
        }
        self.routing.logit_gradients(&Tensor::from_slice(shares.device(), shares.shape(), &gradients)?)
    }
}
