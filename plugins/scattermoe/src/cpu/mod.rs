//! The experts on the CPU. Each thread takes a whole expert at a time, so that its rows stay in that core's cache.

mod routing;
mod swiglu;
mod tasks;

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_slots::{ExpertWeights, Traced};

use self::routing::Routing;
use self::tasks::Tasks;
use crate::slot::Sizes;

/// What the backward pass needs.
struct Saved {
    sizes: Sizes,
    hidden: Tensor,
    router_logits: Tensor,
    weights: ExpertWeights,
    routing: Routing,
    /// `[rows, 2 * intermediate]`: gate, then up, before the activation.
    projections: Tensor,
}

pub(crate) fn forward(
    sizes: Sizes,
    hidden: Tensor,
    router_logits: Tensor,
    weights: &ExpertWeights,
) -> Result<Traced<2, 1>> {
    let admitted = weights.admitted.as_ref().map(|admitted| admitted.experts().to_vec()).transpose()?;
    let routing = Routing::new(sizes, &router_logits.read(), weights.renormalize, admitted.as_deref());
    let projections = Tensor::empty(Device::Cpu, &[sizes.rows, 2 * sizes.intermediate], DType::F32)?;
    let saved = Saved { sizes, hidden, router_logits, weights: weights.clone(), routing, projections };
    Ok(Traced::new([saved.forward()?], move |[upstream]| saved.backward(&upstream)))
}

impl Saved {
    fn forward(&self) -> Result<Tensor> {
        let (Sizes { hidden: width, intermediate, .. }, tasks) = (self.sizes, Tasks::new(&self.routing));
        let (ExpertWeights { gate_up, down, .. }, hidden) = (&self.weights, self.hidden.read());
        // First each row's input, then its output.
        let rows = Tensor::empty(Device::Cpu, &[self.sizes.rows, width], DType::F32)?;
        let (mut rows, mut projections) = (rows.write(), self.projections.write());

        tasks.run(tasks.split(&mut rows).zip(tasks.split(&mut projections)), |task, (rows, projections)| {
            let mut activations = vec![0.0; task.rows() * intermediate];
            task.gather(&hidden, rows);
            task.with_weight(gate_up, |weight| task.multiply(projections, rows, weight.t()))?;
            swiglu::forward(projections, task.row_weights, &mut activations);
            task.with_weight(down, |weight| task.multiply(rows, &activations, weight.t()))
        })?;
        self.sum_rows(&rows)
    }

    fn backward(self, upstream: &Tensor) -> Result<[Tensor; 2]> {
        let (Sizes { hidden: width, intermediate, .. }, tasks) = (self.sizes, Tasks::new(&self.routing));
        let (ExpertWeights { gate_up, down, .. }, hidden, upstream) =
            (&self.weights, self.hidden.read(), upstream.read());
        // First the gradient of each row's output, then its input, then the gradient of that.
        let rows = Tensor::empty(Device::Cpu, &[self.sizes.rows, width], DType::F32)?;
        let (mut rows, mut projections) = (rows.write(), self.projections.write());
        let mut weight_gradients = vec![0.0; self.sizes.rows];

        let shares = tasks.split(&mut rows).zip(tasks.split(&mut projections)).zip(tasks.split(&mut weight_gradients));
        tasks.run_with_gradient(down, shares, |task, ((rows, projections), weight_gradients), target| {
            let mut activations = vec![0.0; task.rows() * intermediate];
            task.gather(&upstream, rows);
            task.with_weight(down, |weight| task.multiply(&mut activations, rows, weight))?;
            swiglu::backward(projections, task.row_weights, &mut activations, weight_gradients);
            task.add_gradient(target, rows, &activations);
            Ok(())
        })?;
        let shares = tasks.split(&mut rows).zip(tasks.split(&mut projections));
        tasks.run_with_gradient(gate_up, shares, |task, (rows, projection_gradients), target| {
            if target.is_some() {
                task.gather(&hidden, rows);
            }
            task.add_gradient(target, projection_gradients, rows);
            task.with_weight(gate_up, |weight| task.multiply(rows, projection_gradients, weight))
        })?;

        let logit_gradients = self.router_logits.empty_like()?;
        self.routing.logit_gradients(&self.router_logits.read(), &weight_gradients, &mut logit_gradients.write());
        Ok([self.sum_rows(&rows)?, logit_gradients])
    }

    fn sum_rows(&self, rows: &[f32]) -> Result<Tensor> {
        let sums = self.hidden.empty_like()?;
        self.routing.sum_rows(rows, &mut sums.write());
        Ok(sums)
    }
}
