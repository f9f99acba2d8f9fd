//! Reads the fixtures, and makes altered copies of them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_backend::check::{Finding, assert_passed};
use flashover_backend::{Device, Tensor};
use flashover_model::{Batch, LoadOptions, Model, ModelSource, PassOutput, StepOptions};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

pub fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(relative)
}

pub fn names() -> Vec<String> {
    let folders = fs::read_dir(path("")).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir());
    folders.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[derive(Deserialize)]
pub struct Expected {
    pub parameter_count: usize,
    pub per_device_train_batch_size: usize,
    pub prompt: Vec<u32>,
    pub continuation: Vec<u32>,
    pub steps: Vec<ExpectedStep>,
}

#[derive(Deserialize)]
pub struct ExpectedStep {
    pub loss: f32,
    pub targets: usize,
    pub balance_losses: Vec<f32>,
}

pub fn expected(name: &str) -> Expected {
    serde_json::from_value(read_json(&path(name).join("expected.json"))).unwrap()
}

pub fn model_folder(name: &str) -> PathBuf {
    path(name).join("model")
}

pub fn load_with(folder: &Path, options: &LoadOptions) -> Result<Model> {
    Model::load(&ModelSource::local(folder)?.checkpoint()?, options)
}

pub fn load(folder: &Path) -> Model {
    load_with(folder, &LoadOptions::new(Device::Cpu)).unwrap()
}

/// The message of an error that must be the user's mistake.
#[track_caller]
pub fn refusal<T>(outcome: Result<T>) -> String {
    let error = outcome.err().expect("it should have been refused");
    assert!(flashover_files::is_mistake(&error), "{error:#}");
    format!("{error:#}")
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, phrase: &str) {
    let message = refusal(outcome);
    assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
}

#[derive(Clone, Deserialize)]
pub struct Row {
    pub input_ids: Vec<u32>,
    pub labels: Vec<i32>,
}

/// The rows of the first step.
pub fn rows() -> Vec<Row> {
    fs::read_to_string(path("rows.jsonl"))
        .unwrap()
        .lines()
        .take(4)
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[derive(Default)]
pub struct OwnedBatch {
    ids: Vec<u32>,
    bounds: Vec<usize>,
    padding: Vec<bool>,
    target_rows: Vec<usize>,
    target_ids: Vec<u32>,
}

impl OwnedBatch {
    /// Rows shorter than `width` are padded to it.
    pub fn new(rows: &[Row], width: usize) -> Self {
        let mut batch = Self { bounds: vec![0], ..Self::default() };
        for row in rows {
            let start = batch.ids.len();
            for (at, &label) in (start..).zip(&row.labels[1..]).filter(|(_, label)| **label >= 0) {
                batch.target_rows.push(at);
                batch.target_ids.push(label as u32);
            }
            let end = start + width.max(row.input_ids.len());
            batch.ids.extend(&row.input_ids);
            batch.padding.resize(batch.ids.len(), false);
            batch.ids.resize(end, 2);
            batch.padding.resize(end, true);
            batch.bounds.push(end);
        }
        batch
    }

    pub fn view(&self) -> Batch<'_> {
        let Self { ids, bounds, padding, target_rows, target_ids } = self;
        Batch { ids, bounds, padding, target_rows, target_ids }
    }
}

/// How one step's rows become passes.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub rows_per_pass: usize,
    pub padded_width: usize,
    pub recomputed_layers: usize,
}

pub const WHOLE: Split = Split { rows_per_pass: 4, padded_width: 0, recomputed_layers: 0 };

/// Replaces the model's gradients with those of the mean loss over `rows`.
pub fn step(model: &Model, rows: &[Row], split: Split) -> Vec<PassOutput> {
    model.parameters().for_each(|parameter| parameter.reset_gradient());
    let (mut options, weight) = (StepOptions::default(), 1.0 / OwnedBatch::new(rows, 0).target_ids.len() as f32);
    options.balance_weight = 1.0 / rows.len().div_ceil(split.rows_per_pass) as f32;
    options.recomputed_layers = split.recomputed_layers;
    options.count_expert_load = true;
    let batches: Vec<_> = rows.chunks(split.rows_per_pass).map(|it| OwnedBatch::new(it, split.padded_width)).collect();
    let weighted: Vec<_> = batches.iter().map(|batch| (batch.view(), vec![weight; batch.target_ids.len()])).collect();
    model.train_step(&weighted, &options).unwrap().passes
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

/// Each target's loss on the first step's rows.
pub fn losses(model: &Model) -> Vec<f32> {
    values(&model.evaluate(&OwnedBatch::new(&rows(), 0).view()).unwrap().losses)
}

pub fn gradients(model: &Model) -> Tensors {
    let trainable = Vec::from_iter(model.parameters().filter(|parameter| parameter.is_trainable()));
    let gradient = |at: usize| trainable[at].summed_gradient().map(Option::unwrap);
    let folder = tempfile::tempdir().unwrap();
    model.write_tensors(&folder.path().join("gradients.safetensors"), &trainable, gradient).unwrap();
    read_folder(folder.path())
}

/// A tensor as the safetensors library reads it.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Stored {
    pub fn values(&self) -> Vec<f32> {
        let decode = |bytes: &[u8]| match self.dtype {
            Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()),
            Dtype::F16 => half::f16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
            _ => half::bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
        };
        self.bytes.chunks(self.dtype.bitsize() / 8).map(decode).collect()
    }
}

pub type Tensors = BTreeMap<String, Stored>;

pub fn read_file(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let stored =
        |view: TensorView| Stored { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| (name, stored(view))).collect()
}

pub fn read_folder(folder: &Path) -> Tensors {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|end| end == "safetensors"))
        .flat_map(|path| read_file(&path))
        .collect()
}

/// The same names and shapes, and each tensor within a relative L2 error.
#[track_caller]
pub fn assert_close(label: &str, actual: &Tensors, expected: &Tensors, tolerance: f64) {
    let shapes = |tensors: &Tensors| {
        tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shape.clone())).collect::<Vec<_>>()
    };
    assert_eq!(shapes(actual), shapes(expected), "{label}");
    let compare = |(name, expected): (&String, &Stored)| {
        Finding::of_values(format!("{label}: {name}"), &actual[name].values(), &expected.values(), tolerance)
    };
    assert_passed(&expected.iter().map(compare).collect::<Vec<_>>());
}

/// A copy of a fixture's model, in one file, after `alter` has changed its config and tensors.
pub fn altered(name: &str, alter: impl FnOnce(&mut Value, &mut Tensors)) -> TempDir {
    let (source, folder) = (model_folder(name), tempfile::tempdir().unwrap());
    let (mut config, mut tensors) = (read_json(&source.join("config.json")), read_folder(&source));
    alter(&mut config, &mut tensors);
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let views = tensors
        .iter()
        .map(|(name, tensor)| (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    folder
}
