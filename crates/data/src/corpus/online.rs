//! Data sets that are kept apart, for a plugin to mix during training.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use super::config::DataConfig;
use super::packing::packed;
use super::store::{Store, stored};
use crate::example::Example;

/// The training data of a `data_config` whose `dataprocessor.type` is `odm`.
#[derive(Clone)]
#[non_exhaustive]
pub struct OnlineData {
    /// `dataprocessor.seed`.
    pub seed: u64,
    /// One for each data set that trains, in the file's order.
    pub pools: Vec<Pool>,
}

impl OnlineData {
    /// The `dataprocessor.odm` section of a `data_config`, unchecked; `None` if the file is of another type.
    pub fn settings_in(data_config: &Path) -> Result<Option<Value>> {
        Ok(DataConfig::online_section(data_config)?.map(Value::Object))
    }
}

/// Stored examples that can be read in any order. There is at least one, and clones share them.
#[derive(Clone)]
#[non_exhaustive]
pub struct Pool {
    /// The data set's name.
    pub name: String,
    /// Its `sampling`.
    pub weight: Option<f64>,
    store: Arc<Store>,
    /// Those of the store that it has, if not all.
    numbers: Option<Arc<[usize]>>,
    /// If the job packs, the tokens of a row and where rows are stored.
    pub(crate) packing: Option<(usize, Option<PathBuf>)>,
}

impl Pool {
    pub(crate) fn new(name: String, store: Arc<Store>) -> Self {
        Self { name, weight: None, store, numbers: None, packing: None }
    }

    /// How many examples it has.
    pub fn count(&self) -> usize {
        self.numbers.as_ref().map_or(self.store.counts.examples, |numbers| numbers.len())
    }

    /// The example of this number, which is below [`count`](Self::count).
    pub fn get(&self, number: usize) -> Result<Example> {
        self.store.get(self.place_of(number))
    }

    /// All of its examples, in order.
    pub fn examples(&self) -> impl Iterator<Item = Result<Example>> + Send + use<> {
        let pool = self.clone();
        stored(&self.store, (0..self.count()).map(move |number| pool.place_of(number)))
    }

    /// Some of its examples, by their numbers; `None` if there are no numbers.
    pub fn select(&self, numbers: impl IntoIterator<Item = usize>) -> Option<Self> {
        let numbers: Arc<[usize]> = numbers.into_iter().map(|number| self.place_of(number)).collect();
        (!numbers.is_empty()).then(|| Self { numbers: Some(numbers), ..self.clone() })
    }

    /// What training takes: its examples, packed into rows if the job asks for that.
    pub fn for_training(self) -> Result<Self> {
        let Some((capacity, scratch)) = &self.packing else { return Ok(self) };
        let pool = self.clone();
        let rows = packed(Arc::new(move || Box::new(pool.examples())), *capacity);
        let store = Arc::new(Store::collect(rows(), scratch.as_deref())?);
        Ok(Self { weight: self.weight, ..Self::new(self.name, store) })
    }

    fn place_of(&self, number: usize) -> usize {
        self.numbers.as_ref().map_or(number, |numbers| numbers[number])
    }
}
