//! Trains a small mixture of experts with burn-train's own loop: `cargo run --release -p burn-moe [cuda]`.
//!
//! Each sequence counts upward in steps of one or two, so the next number shows only to a model that looks back.

mod model;

use anyhow::Result;
use burn::backend::Autodiff;
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::module::AutodiffModule;
use burn::optim::AdamWConfig;
use burn::tensor::{ElementConversion, Tensor};
use burn::train::metric::LossMetric;
use burn::train::{Learner, SupervisedTraining};
use flashover_burn::{Backend, Cpu, Cuda, CudaDevice};

use crate::model::{Batch, Model};

const VOCABULARY: usize = 24;

fn sequences() -> Vec<Vec<i32>> {
    let counting = |number: usize| {
        let (first, step, length) = (number % VOCABULARY, 1 + number / VOCABULARY % 2, 6 + number % 5);
        (0..length).map(|at| ((first + at * step) % VOCABULARY) as i32).collect()
    };
    (0..4 * VOCABULARY).map(counting).collect()
}

struct EndToEnd;

impl<B: Backend> Batcher<B, Vec<i32>, Batch<B>> for EndToEnd {
    fn batch(&self, sequences: Vec<Vec<i32>>, device: &B::Device) -> Batch<B> {
        let [ids, targets] = [0, 1].map(|shift| {
            let shifted = sequences.iter().flat_map(|sequence| &sequence[shift..sequence.len() - 1 + shift]);
            Tensor::from_ints(&shifted.copied().collect::<Vec<_>>()[..], device)
        });
        Batch { ids, targets, lengths: sequences.iter().map(|sequence| sequence.len() - 1).collect() }
    }
}

fn train<B: Backend>(device: B::Device) -> Result<()> {
    B::seed(&device, 1);
    let loss_of = |model: &Model<B>| model.score(EndToEnd.batch(sequences(), &device)).loss.into_scalar().elem::<f32>();
    let model = Model::<Autodiff<B>>::new(VOCABULARY, &device);
    let before = loss_of(&model.valid());

    let training = DataLoaderBuilder::<Autodiff<B>, _, _>::new(EndToEnd).batch_size(16).shuffle(1);
    let validation = DataLoaderBuilder::<B, _, _>::new(EndToEnd).batch_size(96);
    let logs = tempfile::tempdir()?;
    let training = training.set_device(device.clone()).build(InMemDataset::new(sequences()));
    let validation = validation.set_device(device.clone()).build(InMemDataset::new(sequences()));
    let learner = Learner::new(model, AdamWConfig::new().init(), 0.01);
    let loop_of_burn =
        SupervisedTraining::new(logs.path(), training, validation).metric_train_numeric(LossMetric::new());
    let trained = loop_of_burn.num_epochs(40).launch(learner).model;
    println!("the loss fell from {before:.3} to {:.3}", loss_of(&trained));
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        None => train::<Cpu>(Default::default()),
        Some("cuda") => train::<Cuda>(CudaDevice::open(0)?),
        Some(other) => anyhow::bail!("the only argument is `cuda`, not `{other}`"),
    }
}
