//! The experts on the CPU. Each thread takes a whole expert at a time, so that its rows stay in that core's cache.

mod activations;
mod biases;
mod sorting;
mod tasks;

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_slots::{ExpertWeights, Traced};

use self::sorting::Sorting;
use self::tasks::Tasks;
use crate::slot::Sizes;

/// What the backward pass needs.
struct Saved {
    sizes: Sizes,
    hidden: Tensor,
    weights: ExpertWeights,
    sorting: Sorting,
    /// `[rows, projections]`: any gate, then up, before the activation.
    projections: Tensor,
}

pub(crate) fn forward(
    sizes: Sizes,
    [hidden, shares]: [Tensor; 2],
    experts: &Tensor,
    weights: &ExpertWeights,
) -> Result<Traced<2, 1>> {
    let sorting = Sorting::new(sizes, &experts.read(), &shares.read());
    let projections = Tensor::empty(Device::Cpu, &[sizes.rows, sizes.projections()], DType::F32)?;
    let saved = Saved { sizes, hidden, weights: weights.clone(), sorting, projections };
    Ok(Traced::new([saved.forward()?], move |[upstream]| saved.backward(&upstream)))
}

impl Saved {
    fn forward(&self) -> Result<Tensor> {
        let (Sizes { hidden: width, intermediate, .. }, tasks) = (self.sizes, Tasks::new(&self.sorting));
        let (ExpertWeights { gate_up, down, .. }, hidden) = (&self.weights, self.hidden.read());
        // First each row's input, then its output.
        let rows = Tensor::empty(Device::Cpu, &[self.sizes.rows, width], DType::F32)?;
        let (mut rows, mut projections) = (rows.write(), self.projections.write());

        tasks.run(tasks.split(&mut rows).zip(tasks.split(&mut projections)), |task, (rows, projections)| {
            let mut activations = vec![0.0; task.rows() * intermediate];
            task.gather(&hidden, rows);
            task.with_weight(gate_up, |weight| task.multiply(projections, rows, weight.t()))?;
            if let Some(bias) = self.weights.bias(0)? {
                biases::add(projections, &bias.entry(task.expert).read(), std::iter::repeat(1.0));
            }
            activations::forward(self.sizes.activation, projections, task.row_weights, &mut activations);
            task.with_weight(down, |weight| task.multiply(rows, &activations, weight.t()))?;
            if let Some(bias) = self.weights.bias(1)? {
                biases::add(rows, &bias.entry(task.expert).read(), task.row_weights.iter().copied());
            }
            Ok(())
        })?;
        self.sum_rows(&rows)
    }

    fn backward(self, upstream: &Tensor) -> Result<[Tensor; 2]> {
        let (Sizes { hidden: width, intermediate, .. }, tasks) = (self.sizes, Tasks::new(&self.sorting));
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
            activations::backward(
                self.sizes.activation,
                projections,
                task.row_weights,
                &mut activations,
                weight_gradients,
            );
            task.add_gradient(target, rows, &activations);
            Ok(())
        })?;
        if let Some(biases) = &self.weights.biases {
            biases::backward(&self.sorting, biases, [&projections, &upstream], &mut weight_gradients)?;
        }
        let shares = tasks.split(&mut rows).zip(tasks.split(&mut projections));
        tasks.run_with_gradient(gate_up, shares, |task, (rows, projection_gradients), target| {
            if target.is_some() {
                task.gather(&hidden, rows);
            }
            task.add_gradient(target, projection_gradients, rows);
            task.with_weight(gate_up, |weight| task.multiply(rows, projection_gradients, weight))
        })?;

        let share_gradients = self.sorting.by_choice(&weight_gradients);
        let share_gradients =
            Tensor::from_slice(Device::Cpu, &[self.sizes.tokens, self.sizes.top_k], &share_gradients)?;
        Ok([self.sum_rows(&rows)?, share_gradients])
    }

    fn sum_rows(&self, rows: &[f32]) -> Result<Tensor> {
        let sums = self.hidden.empty_like()?;
        self.sorting.sum_rows(rows, &mut sums.write());
        Ok(sums)
    }
}
