//! Saves an adapter as PEFT does, or merges it into its base model.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use flashover_backend::{Parameter, Tensor, product};
use flashover_files::write_atomically;

use super::together::Shard;
use super::writer::Output;
use super::{Checkpoint, SaveOptions};
use crate::adapter::{Adapter, CONFIG_FILE, NEW_EMBEDDINGS_FILE, TOKEN_MATRICES_FILE, WEIGHTS_FILE};
use crate::model::{Held, Model};
use crate::spec::{ParameterSpec, Piece};

impl Model {
    pub(super) fn save_adapter(&self, adapter: &Adapter, folder: &Path, options: &SaveOptions) -> Result<()> {
        let sources: Vec<_> = self.held.iter().filter(|held| held.spec.is_saved()).collect();
        let (mut json, mut files) = (adapter.json.clone(), HashMap::<_, Vec<_>>::new());
        for (index, held) in sources.iter().enumerate() {
            let output = || Output::of(index, &held.spec, held.saved_precision(options));
            let Some(new_tokens) = options.new_tokens_for_vllm.clone().filter(|_| held.spec.has_a_row_per_token())
            else {
                files.entry(WEIGHTS_FILE).or_default().extend(output().chain(self.tied_head(held, output())));
                continue;
            };
            files.entry(TOKEN_MATRICES_FILE).or_default().extend(output());
            json.insert("modules_to_save".into(), serde_json::Value::Null);
            let (hidden, is_embedding) = (self.config().hidden, held.spec.name == "embedding");
            let names =
                [("input_embeddings", is_embedding), ("output_embeddings", !is_embedding || self.config().tied)];
            for (name, _) in names.into_iter().filter(|(_, applies)| *applies && !new_tokens.is_empty()) {
                let (shape, elements) =
                    (vec![new_tokens.len(), hidden], new_tokens.start * hidden..new_tokens.end * hidden);
                let piece = Piece { name: name.to_owned(), shape, elements, reversed: None };
                files.entry(NEW_EMBEDDINGS_FILE).or_default().extend(output().map(|it| it.with_piece(piece.clone())));
            }
        }
        // In the same order on every rank.
        let shard = |name| Some((folder.join(name), Shard { writer: 0, outputs: files.remove(name)? }));
        let shards = [WEIGHTS_FILE, TOKEN_MATRICES_FILE, NEW_EMBEDDINGS_FILE].into_iter().filter_map(shard).collect();
        self.write_shards(shards, &sources, |index| self.exact_part(sources[index]))?;
        let text = serde_json::to_string_pretty(&json)? + "\n";
        self.mesh().world().on_leader(|| write_atomically(&folder.join(CONFIG_FILE), text))
    }

    /// PEFT has a tied matrix under both of its names.
    fn tied_head(&self, held: &Held, outputs: impl Iterator<Item = Output>) -> impl Iterator<Item = Output> {
        let (names, is_tied) = (self.config().family.dialect, self.config().tied && held.spec.has_a_row_per_token());
        outputs.filter(move |_| is_tied).map(move |mut output| {
            output.piece.name = output.piece.name.replace(names.embedding, names.head[names.head.len() - 1]);
            output
        })
    }
}

impl Checkpoint {
    /// Writes the base model plus its adapter into `folder` as a plain model, one parameter at a time.
    ///
    /// `load` gives each of the config's parameters, frozen and on the CPU.
    pub fn save_merged(
        &self,
        folder: &Path,
        options: &SaveOptions,
        load: impl Fn(&ParameterSpec) -> Result<Parameter>,
    ) -> Result<()> {
        let mut plain = self.config().clone();
        let adapter = plain.adapter.take().context("the model has no adapter")?;
        let specs = plain.parameters();
        let outputs = specs.iter().enumerate();
        let outputs =
            outputs.map(|(at, spec)| Output::of(at, spec, options.precision.unwrap_or(self.precision(spec))).collect());
        let merged = |source: usize| -> Result<Tensor> {
            let (base, factors) = adapter.apply(specs[source].clone());
            let sum = load(&base)?.value()?;
            for (target, [a, b]) in factors {
                let rows = if base.expert { sum.clone() } else { sum.rows(target.rows.clone()) };
                product(load(&b)?.value()?.t(), &load(&a)?.value()?).scaled(target.scale).store(&rows, true)?;
            }
            Ok(sum)
        };
        self.save_tensors(&plain, outputs.collect(), folder, options, merged)
    }
}
