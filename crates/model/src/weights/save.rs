//! Saves a model as a Hugging Face folder, and tensors that go with its parameters under the same names.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flashover_backend::{DType, Device, Parameter, Tensor};
use flashover_files::write_atomically;
use serde_json::{Map, Value, json};

use super::reader::TensorFiles;
use super::writer::{Output, write_file};
use super::{GENERATION_FILE, INDEX_FILE, Precision, SINGLE_FILE};
use crate::layout::ParameterSpec;
use crate::model::{Held, Model};

/// How to save a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SaveOptions {
    /// The format of every tensor; `None` keeps the one that each was read in.
    pub precision: Option<Precision>,
    /// A shard holds at most this much, or one tensor.
    pub max_shard_bytes: usize,
    /// The id that training ended its texts with, so that servers stop at it too.
    pub eos_token_id: Option<u32>,
}

impl Default for SaveOptions {
    fn default() -> Self {
        Self { precision: None, max_shard_bytes: 5_000_000_000, eos_token_id: None }
    }
}

/// Whether a file of this name is a model's weights, one shard of them, or their index.
pub fn is_weights_file(name: &str) -> bool {
    let numbers = name.strip_prefix("model-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
    let is_shard = numbers.is_some_and(|(index, count)| index.parse::<u32>().is_ok() && count.parse::<u32>().is_ok());
    is_shard || name == SINGLE_FILE || name == INDEX_FILE
}

impl Model {
    /// Writes the weights, `config.json` and `generation_config.json` into `folder`, which must hold no weights yet.
    pub fn save(&self, folder: &Path, options: &SaveOptions) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        for entry in fs::read_dir(folder)? {
            let name = entry?.file_name();
            ensure!(!is_weights_file(&name.to_string_lossy()), "{} already holds {}", folder.display(), name.display());
        }
        let outputs = self.held.iter().enumerate();
        let outputs: Vec<_> = outputs
            .flat_map(|(index, held)| Output::of(index, &held.spec, options.precision.unwrap_or(held.stored)))
            .collect();
        let share = |precision: &Precision| -> usize {
            outputs
                .iter()
                .filter(|output| output.precision == *precision)
                .map(|output| output.piece.elements.len())
                .sum()
        };
        let main_precision = Precision::ALL.into_iter().max_by_key(share).expect("there are formats");
        self.write_weights(folder, outputs, options.max_shard_bytes)?;

        let mut config = self.config().to_json(main_precision.name());
        let mut generation = self.generation_config.clone().unwrap_or_else(|| special_ids(&config));
        if let Some(id) = options.eos_token_id {
            add_eos(&mut config, id);
            add_eos(&mut generation, id);
        }
        write_json(&folder.join(GENERATION_FILE), &generation.into())?;
        // Last, so that a folder with a config is whole.
        write_json(&folder.join("config.json"), &config.into())
    }

    fn write_weights(&self, folder: &Path, outputs: Vec<Output>, max_shard_bytes: usize) -> Result<()> {
        let total_size: usize = outputs.iter().map(Output::bytes).sum();
        let mut shards = split_into_shards(outputs, max_shard_bytes);
        let source = |index: usize| self.exact_weight(&self.held[index]);
        if let [only] = &mut shards[..] {
            return write_file(&folder.join(SINGLE_FILE), only, source);
        }
        let (count, mut weight_map) = (shards.len(), Map::new());
        for (index, shard) in shards.iter_mut().enumerate() {
            let name = format!("model-{:05}-of-{count:05}.safetensors", index + 1);
            write_file(&folder.join(&name), shard, source)?;
            weight_map.extend(shard.iter().map(|output| (output.piece.name.clone(), name.as_str().into())));
        }
        let metadata = json!({"total_parameters": self.config().parameter_count(), "total_size": total_size});
        write_json(&folder.join(INDEX_FILE), &json!({"metadata": metadata, "weight_map": weight_map}))
    }

    fn exact_weight(&self, held: &Held) -> Result<Tensor> {
        match &held.unrounded {
            Some(checkpoint) => checkpoint.read(&held.spec, Device::Cpu, DType::F32),
            None => held.parameter.exact(),
        }
    }

    /// The parameters that loading a save made with `options` would not restore bit for bit.
    pub fn rounded_by_saving(&self, options: &SaveOptions) -> Result<Vec<&Parameter>> {
        let mut rounded = Vec::new();
        for Held { parameter, stored, .. } in &self.held {
            let saved = options.precision.unwrap_or(*stored);
            let as_it_was_read = !parameter.is_trainable() && saved.holds(*stored);
            if !as_it_was_read && !saved.holds(Precision::of(&parameter.exact()?)) {
                rounded.push(parameter);
            }
        }
        Ok(rounded)
    }

    /// Writes one tensor of the parameter's shape for each of some parameters, such as its gradient or an optimizer's
    /// moment, in its own format and under the names and in the layout of [`Model::save`].
    pub fn write_tensors(&self, path: &Path, tensors: &[(&Parameter, Tensor)]) -> Result<()> {
        let specs = self.specs_of(tensors)?.into_iter().enumerate();
        let mut outputs: Vec<_> =
            specs.flat_map(|(index, spec)| Output::of(index, spec, Precision::of(&tensors[index].1))).collect();
        write_file(path, &mut outputs, |index| Ok(tensors[index].1.clone()))
    }

    /// Overwrites `tensors` from a file that [`Model::write_tensors`] wrote for the same parameters.
    /// If the file does not fit them, none is changed.
    pub fn read_tensors(&self, path: &Path, tensors: &[(&Parameter, Tensor)]) -> Result<()> {
        let file = TensorFiles::open(&[path.to_owned()])?;
        let heading = format!("the tensors in {} do not fit this run", path.display());
        let located = file.locate(self.specs_of(tensors)?, |_| false, &heading)?;
        located.iter().zip(tensors).try_for_each(|(pieces, (_, tensor))| file.read(pieces, tensor))
    }

    fn specs_of(&self, tensors: &[(&Parameter, Tensor)]) -> Result<Vec<&ParameterSpec>> {
        let spec_of = |(parameter, tensor): &(&Parameter, Tensor)| {
            let name = parameter.name();
            let held = self.held.iter().find(|held| held.spec.name == name);
            let spec = &held.with_context(|| format!("the model has no parameter {name}"))?.spec;
            ensure!(tensor.shape() == spec.shape, "{name} has the shape {:?}, unlike {tensor:?}", spec.shape);
            Ok(spec)
        };
        tensors.iter().map(spec_of).collect()
    }
}

fn split_into_shards(outputs: Vec<Output>, max_bytes: usize) -> Vec<Vec<Output>> {
    let (mut shards, mut bytes) = (Vec::<Vec<Output>>::new(), 0);
    for output in outputs {
        bytes += output.bytes();
        match shards.last_mut() {
            Some(shard) if bytes <= max_bytes => shard.push(output),
            _ => {
                bytes = output.bytes();
                shards.push(vec![output]);
            }
        }
    }
    shards
}

fn special_ids(config: &Map<String, Value>) -> Map<String, Value> {
    let is_special = |key: &str| ["bos_token_id", "eos_token_id", "pad_token_id"].contains(&key);
    config.clone().into_iter().filter(|(key, id)| is_special(key) && !id.is_null()).collect()
}

fn add_eos(json: &mut Map<String, Value>, id: u32) {
    let (ids, id) = (json.entry("eos_token_id").or_insert(Value::Null), Value::from(id));
    match ids {
        Value::Null => *ids = id,
        Value::Array(list) if !list.contains(&id) => list.insert(0, id),
        Value::Number(_) if *ids != id => *ids = json!([id, ids]),
        _ => {}
    }
}

fn write_json(path: &Path, json: &Value) -> Result<()> {
    write_atomically(path, format!("{json:#}\n"))
}
