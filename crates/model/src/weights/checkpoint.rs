//! A model's weights on disk, checked against its config and ready to load.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use flashover_backend::{DType, Tensor};
use flashover_files::hub::Repository;
use flashover_files::{from_value, read_document, refuse};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::reader::TensorFiles;
use super::{GENERATION_FILE, INDEX_FILE, Precision, SINGLE_FILE};
use crate::LoadOptions;
use crate::config::Config;
use crate::layout::{ParameterSpec, Piece};

/// Mapped weight files that hold exactly the tensors that the config calls for. Clones share the maps.
#[derive(Clone)]
pub struct Checkpoint {
    config: Config,
    files: Arc<TensorFiles>,
    /// By parameter name.
    pieces: Arc<HashMap<String, Vec<Piece>>>,
    pub(crate) generation_config: Option<Map<String, Value>>,
}

impl Checkpoint {
    /// `config` is `stored` but for any growth of the vocabulary.
    pub(crate) fn open(repository: &Repository, stored: &Config, config: Config) -> Result<Self> {
        let generation_config = match repository.fetch(|name| name == GENERATION_FILE)?.first() {
            Some(path) => Some(from_value(&read_document(path)?, &path.display().to_string())?),
            None => None,
        };
        let files = TensorFiles::open(&fetch_weights(repository)?)?;
        let folder = repository.folder().display();
        let specs = stored.parameters();
        let names = stored.family.dialect;
        let redundant = |name: &str| {
            names.buffers.iter().any(|end| name.ends_with(end)) || (stored.tied && names.head.contains(&name))
        };
        let located =
            files.locate(&specs, redundant, &format!("the tensors in {folder} do not fit its config.json"))?;
        let (embedding, head) = (names.embedding, names.head[0]);
        if stored.tied && files.get(embedding).zip(files.get(head)).is_some_and(|(one, other)| one != other) {
            refuse!("in {folder}, {head} differs from {embedding}; set tie_word_embeddings to false in config.json");
        }
        let pieces = specs.into_iter().map(|spec| spec.name).zip(located).collect();
        Ok(Self { config, files: Arc::new(files), pieces: Arc::new(pieces), generation_config })
    }

    /// The model that it holds.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Reads what this rank holds of one of [`Config::parameters`]. New tokens' rows are the mean of the others, and
    /// padding is zeros.
    pub fn read(&self, spec: &ParameterSpec, options: &LoadOptions, dtype: DType) -> Result<Tensor> {
        let (sharding, pieces) = (options.sharding, &self.pieces[&spec.name]);
        let tensor = Tensor::empty(options.device, &spec.held_shape(sharding), dtype)?;
        self.files.read(
            pieces,
            sharding.held(spec.role(), spec.padded_count(), options.world.rank()).start,
            &tensor,
        )?;
        let new_rows = pieces[0].shape[0]..self.config.vocabulary;
        if spec.has_a_row_per_token() && !new_rows.is_empty() {
            let (bytes, precision) = self.files.get(&pieces[0].name).expect("the piece was located");
            let mean = mean_row(bytes, precision, self.config.hidden);
            precision.upload(&mean.repeat(new_rows.len()), &tensor.rows(new_rows))?;
        }
        Ok(tensor)
    }

    /// Fills `target` with a parameter's values from number `first` on.
    pub(super) fn read_values(&self, spec: &ParameterSpec, first: usize, target: &Tensor) -> Result<()> {
        self.files.read(&self.pieces[&spec.name], first, target)
    }

    /// The narrowest format that holds all of a parameter's tensors.
    pub(crate) fn precision(&self, spec: &ParameterSpec) -> Precision {
        let of_pieces = self.pieces[&spec.name].iter().map(|piece| self.files.precision(piece));
        of_pieces.reduce(Precision::holding_both).expect("a parameter has a piece")
    }
}

/// In the rows' own format, so that it is the same on every device and survives a save.
fn mean_row(rows: &[u8], precision: Precision, width: usize) -> Vec<u8> {
    let mut bytes = vec![0; width * precision.bytes()];
    let (mut row, mut sums) = (vec![0.0; width], vec![0.0; width]);
    for stored in rows.chunks(bytes.len()) {
        precision.decode(stored, &mut row);
        sums.iter_mut().zip(&row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    let count = (rows.len() / bytes.len()) as f64;
    precision.encode(&sums.iter().map(|sum| (sum / count) as f32).collect::<Vec<_>>(), &mut bytes);
    bytes
}

/// As in transformers, safetensors go before PyTorch's pickles, and a single file before an index.
fn fetch_weights(repository: &Repository) -> Result<Vec<PathBuf>> {
    let candidates = [SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json"];
    let Some(first) = candidates.into_iter().find(|name| repository.files().iter().any(|file| file == name)) else {
        refuse!("{} has none of {}", repository.folder().display(), candidates.join(", "));
    };
    let index = repository.fetch(|name| name == first)?.remove(0);
    if !first.ends_with(".json") {
        return Ok(vec![index]);
    }
    let shards = read_shard_names(&index)?;
    if let Some(absent) = shards.iter().find(|shard| !repository.files().contains(shard)) {
        refuse!("{} names the shard {absent}, which is not beside it", index.display());
    }
    repository.fetch(|name| shards.contains(name))
}

fn read_shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = from_value(&read_document(index)?, &index.display().to_string())?;
    Ok(index.weight_map.into_values().collect())
}
