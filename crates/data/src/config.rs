//! The `data_config` file: several data sets, each with its handlers, split and sampling weight.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashover_files::{Blame, from_value, read_document, read_text, refuse};
use serde::Deserialize;

use crate::handlers::HandlerConfig;
use crate::read::Format;

/// Fractions such as 0.3, 0.4 and 0.3 do not add up to exactly 1 in floating point.
const ROUNDING: f64 = 1e-9;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    dataprocessor: Option<Processor>,
    datasets: Vec<DatasetConfig>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Processor {
    #[serde(rename = "type")]
    kind: Option<String>,
    seed: Option<u64>,
    sampling_stopping_strategy: Option<Stopping>,
    streaming: Option<bool>,
    chat_template: Option<String>,
    chat_template_path: Option<PathBuf>,
    chat_template_base64: Option<String>,
    odm: Option<serde_json::Value>,
}

/// When an epoch of data sets mixed by weight ends.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stopping {
    /// When every one has been seen in full; the others start again meanwhile.
    #[default]
    AllExhausted,
    FirstExhausted,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DatasetConfig {
    #[serde(default)]
    pub name: String,
    pub data_paths: Vec<String>,
    pub builder: Option<String>,
    pub sampling: Option<f64>,
    pub split: Option<Fractions>,
    pub shuffle: Option<bool>,
    pub dataset_split_name: Option<String>,
    pub data_handlers: Option<Vec<HandlerConfig>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Fractions {
    pub train: f64,
    pub validation: f64,
}

impl Fractions {
    /// Whether the split takes all of a data set for one use, so that it need not be counted first.
    pub fn is_whole(self) -> bool {
        self.train == 1.0 || self.validation == 1.0
    }

    /// How many of `count` examples train and how many validate, rounded as `datasets` rounds them.
    pub fn sizes(self, count: usize) -> (usize, usize) {
        let validation = ((self.validation * count as f64 - ROUNDING).ceil() as usize).min(count);
        (((self.train * count as f64 + ROUNDING) as usize).min(count - validation), validation)
    }
}

impl DatasetConfig {
    pub fn fractions(&self) -> Fractions {
        self.split.unwrap_or(Fractions { train: 1.0, validation: 0.0 })
    }
}

#[derive(Default)]
pub(crate) struct DataConfig {
    pub seed: u64,
    pub stopping: Stopping,
    pub streaming: bool,
    pub chat_template: Option<String>,
    pub datasets: Vec<DatasetConfig>,
}

impl DataConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        let File { dataprocessor, datasets } = from_value(&read_document(path)?, &origin)?;
        Self::checked(dataprocessor.unwrap_or_default(), datasets).context(origin)
    }

    fn checked(processor: Processor, mut datasets: Vec<DatasetConfig>) -> Result<Self> {
        match processor.kind.as_deref() {
            None | Some("default") if processor.odm.is_none() => {}
            None | Some("default" | "odm") => {
                refuse!("online data mixing (`odm`) is not supported yet; use `type: default` with `sampling` weights")
            }
            Some(other) => refuse!("dataprocessor.type `{other}` is unknown; use `default`"),
        }
        if datasets.is_empty() {
            refuse!("`datasets` is empty; list at least one");
        }
        let streaming = processor.streaming.unwrap_or(false);
        let mut names = std::collections::HashSet::new();
        for (number, dataset) in (1..).zip(&mut datasets) {
            if dataset.name.is_empty() {
                dataset.name = format!("dataset_{number}");
            }
            if !names.insert(dataset.name.clone()) {
                refuse!("two data sets are named `{}`; rename one", dataset.name);
            }
            check(dataset, streaming).with_context(|| format!("data set `{}`", dataset.name))?;
        }

        let training = datasets.iter().filter(|dataset| dataset.fractions().train > 0.0);
        if training.clone().any(|dataset| dataset.sampling.is_some()) {
            if let Some(without) = training.clone().find(|dataset| dataset.sampling.is_none()) {
                refuse!("data set `{}` has no `sampling`; give it to every training data set or to none", without.name);
            }
            let sum: f64 = training.filter_map(|dataset| dataset.sampling).sum();
            if (sum - 1.0).abs() > ROUNDING {
                refuse!("the `sampling` weights of the training data sets add up to {sum:.6}; they must add up to 1");
            }
        }
        Ok(Self {
            seed: processor.seed.unwrap_or(42),
            stopping: processor.sampling_stopping_strategy.unwrap_or_default(),
            chat_template: chat_template(processor)?,
            streaming,
            datasets,
        })
    }
}

fn check(dataset: &DatasetConfig, streaming: bool) -> Result<()> {
    let fractions @ Fractions { train, validation } = dataset.fractions();
    if dataset.data_paths.is_empty() {
        refuse!("`data_paths` is empty; list at least one");
    }
    if !(train >= 0.0 && validation >= 0.0 && train + validation > 0.0 && train + validation <= 1.0 + ROUNDING) {
        refuse!("`split` has train {train} and validation {validation}; they must add up to more than 0 and at most 1");
    }
    if streaming && !fractions.is_whole() {
        refuse!("streamed data cannot be split, as its size is unknown; use a data set of its own for validation");
    }
    if dataset.sampling.is_some_and(|weight| !(0.0..=1.0).contains(&weight)) {
        refuse!("`sampling` must be between 0 and 1");
    }
    if let Some(builder) = dataset.builder.as_deref().filter(|builder| Format::named(builder).is_none()) {
        refuse!("builder `{builder}` is unknown; use json, csv, parquet, arrow or text");
    }
    Ok(())
}

fn chat_template(processor: Processor) -> Result<Option<String>> {
    match (processor.chat_template, processor.chat_template_path, processor.chat_template_base64) {
        (template, None, None) => Ok(template),
        (None, Some(path), None) => read_text(&path).map(Some),
        (None, None, Some(encoded)) => {
            let encoded: String = encoded.split_whitespace().collect();
            let decode = || anyhow::Ok(String::from_utf8(STANDARD.decode(encoded)?)?);
            decode().map(Some).context("chat_template_base64 is not UTF-8 text in base64").users_mistake()
        }
        _ => refuse!("give only one of chat_template, chat_template_path and chat_template_base64"),
    }
}
