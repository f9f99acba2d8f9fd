//! Models that are about to be merged, and their average.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_data::Tokenizer;
use flashover_files::card::{ModelCard, escape, public_name};
use flashover_files::hub::Hub;
use flashover_files::refuse;
use flashover_model::{Checkpoint, ModelSource, SaveOptions};
use flashover_trainer::OutputFolder;

/// Models of one architecture, shape and tokenizer.
pub struct Members {
    /// As the user gave them.
    pub(crate) names: Vec<String>,
    pub(crate) sources: Vec<ModelSource>,
    pub(crate) tokenizer: Option<Tokenizer>,
    /// Whether their merge may replace a model that is not a merge.
    pub overwrites: bool,
    /// They are known to be tunings of one base, however far their weights have moved apart.
    pub(crate) share_a_base: bool,
}

impl Members {
    /// Opens folders or Hub names and compares them, before any weight is fetched.
    pub fn open(names: &[String], hub: &Hub) -> Result<Self> {
        let open = |name: &String| {
            let source = ModelSource::open(hub, name)?;
            if source.config().adapter.is_some() || source.config().quantization.is_some() {
                refuse!("{name} is an adapter or quantized; make a plain model of it with `flashover merge --adapter`");
            }
            Ok((Tokenizer::load(source.fetch_tokenizer()?)?, source))
        };
        let (mut tokenizers, sources): (Vec<_>, Vec<_>) = names.iter().map(open).collect::<Result<_>>()?;
        let Some(first) = names.first() else { refuse!("there is no model to merge") };
        for ((name, source), tokenizer) in names.iter().zip(&sources).zip(&tokenizers).skip(1) {
            if let Some(difference) = sources[0].config().difference_from(source.config()) {
                refuse!("{first} and {name} differ in their {difference}; merge only copies of one base model");
            }
            let difference = match (&tokenizers[0], tokenizer) {
                (Some(first), Some(other)) => first.difference_from(other)?,
                (first, other) => (first.is_some() != other.is_some()).then_some("only one has a tokenizer.json"),
            };
            if let Some(difference) = difference {
                refuse!(
                    "the tokenizers of {first} and {name} differ ({difference}), so their ids mean different things"
                );
            }
        }
        let tokenizer = tokenizers.swap_remove(0);
        Ok(Self { names: names.to_vec(), sources, tokenizer, overwrites: false, share_a_base: false })
    }

    /// Writes their weighted mean into `output`. `weights` are scaled to add up to one; without any, all count alike.
    pub fn average(&self, weights: &[f64], output: &Path) -> Result<()> {
        let weights = if weights.is_empty() { &vec![1.0; self.names.len()] } else { weights };
        let sum: f64 = weights.iter().sum();
        if weights.len() != self.names.len() {
            refuse!("there are {} weights for {} models; give one for each", weights.len(), self.names.len());
        }
        if !(weights.iter().all(|&weight| weight >= 0.0) && sum > 0.0 && sum.is_finite()) {
            refuse!("the weights must be finite, not negative, and not all zero");
        }
        let (target, shares) = (self.take(output)?, weights.iter().map(|weight| weight / sum));
        let checkpoints = self.checkpoints()?;
        for (name, checkpoint) in self.names.iter().zip(&checkpoints).skip(1) {
            if !(self.share_a_base || checkpoints[0].is_akin_to(checkpoint)?) {
                refuse!(
                    "the weights of {} and {name} are unrelated, so their mean would be no model; average only tunings \
                     of one base model, or join these with `--method cbtm`",
                    self.names[0]
                );
            }
        }
        let models: Vec<_> = checkpoints.into_iter().zip(shares.clone().map(|share| share as f32)).collect();
        let mut card = self.card(output, "The weighted mean of these models' weights");
        let rows = self.names.iter().zip(shares).map(|(name, share)| [public_name(name), format!("{share:.4}")]);
        card.table(["Expert", "Weight"], rows);
        let mut options = SaveOptions::default();
        options.carry_tokenizer_model(self.sources[0].fetch_tokenizer()?);
        self.save(&target, &card, |folder| Checkpoint::save_average(&models, folder, &options))
    }

    pub(crate) fn take(&self, output: &Path) -> Result<OutputFolder> {
        let place = output.canonicalize().ok();
        let is_inside = |folder: &Path| {
            let (Some(place), Ok(folder)) = (&place, folder.canonicalize()) else { return false };
            folder == *place || folder.starts_with(place.join(crate::cbtm::EXPERTS_FOLDER))
        };
        if self.sources.iter().any(|source| is_inside(source.repository().folder())) {
            refuse!("output_dir {} holds one of the models, which would be lost; choose another", output.display());
        }
        OutputFolder::take_for_merge(output, self.overwrites)
    }

    pub(crate) fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.sources.iter().map(ModelSource::checkpoint).collect()
    }

    pub(crate) fn card(&self, output: &Path, what_it_is: &str) -> ModelCard {
        let mut card = ModelCard::new(&output.file_name().unwrap_or_default().to_string_lossy(), "transformers");
        let base = self.base_model();
        card.base_models("merge", base.iter().chain(&self.names).map(String::as_str));
        card.tag("merge");
        let version = env!("CARGO_PKG_VERSION");
        card.paragraph(&format!("{what_it_is}, made with Flashover {version}. Their licences apply to it."));
        base.inspect(|base| card.paragraph(&format!("All were tuned from {}.", escape(base))));
        card
    }

    /// The one that all of their cards name.
    fn base_model(&self) -> Option<String> {
        let base_of =
            |source: &ModelSource| Some(ModelCard::read(source.repository().folder())?.base_model()?.to_owned());
        let first = base_of(self.sources.first()?)?;
        self.sources.iter().all(|source| base_of(source).as_ref() == Some(&first)).then_some(first)
    }

    /// With the tokenizer and `card` beside what `write` writes.
    pub(crate) fn save(
        &self,
        target: &OutputFolder,
        card: &ModelCard,
        write: impl Fn(&Path) -> Result<()>,
    ) -> Result<()> {
        let write_all = |folder: &Path| {
            write(folder)?;
            self.tokenizer.iter().try_for_each(|tokenizer| tokenizer.save(folder))?;
            card.write(folder)
        };
        target.replace_model(write_all).context("cannot save the merged model")
    }
}
