//! Gives each expert a centre, and writes the ensemble's folder.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use flashover_clusters::{Embedding, MOST_FITTED_DOCUMENTS, balanced_k_means, centre_of};
use flashover_core::Job;
use flashover_data::Example;
use flashover_files::card::{public_data_name, public_name};
use flashover_files::hub::{Repository, is_tokenizer_file};
use flashover_files::{card, refuse, write_atomically, write_atomically_with};
use flashover_trainer::OutputFolder;

use super::losses::Scorer;
use super::router::{Router, Routing};
use super::{EXPERTS_FOLDER, FORMAT_VERSION, MANIFEST_FILE, Manifest, ROUTER_FILE};
use crate::{Corpus, Members};

/// How many of a cluster's documents each expert is tried on.
const TRIED_DOCUMENTS: usize = 16;

/// Where an ensemble's centres come from.
#[non_exhaustive]
pub enum Domains {
    /// Each expert's own text, in the order of the experts.
    Named(Vec<Corpus>),
    /// The clusters of one corpus. Each goes to an expert that predicts it well.
    Unlabelled {
        /// The text.
        corpus: Corpus,
        /// How to run the experts on it.
        job: Box<Job>,
    },
}

impl Members {
    /// Writes them into `output` as an [`Ensemble`](crate::Ensemble).
    pub fn cbtm(&self, domains: &Domains, routing: Routing, output: &Path) -> Result<()> {
        routing.check()?;
        let target = self.take(output)?;
        self.checkpoints()?;
        let (router, labels) = match domains {
            Domains::Named(corpora) if corpora.len() != self.names.len() => {
                refuse!("there are {} domains for {} models; give one for each", corpora.len(), self.names.len())
            }
            Domains::Named(corpora) => {
                (of_named(corpora)?, corpora.iter().map(|it| public_data_name(&it.name)).collect())
            }
            Domains::Unlabelled { corpus, job } => {
                let label = format!("a cluster of {}", public_data_name(&corpus.name));
                (self.of_clusters(corpus, job)?, vec![label; self.names.len()])
            }
        };
        let experts: Vec<_> = self.names.iter().map(|name| public_name(name)).collect();
        let mut card = self.card(output, "A c-BTM ensemble of these models, which `flashover eval` and `generate` run");
        card.library("flashover");
        card.table(["Expert", "Domain"], experts.iter().cloned().zip(labels).map(<[String; 2]>::from));
        let top_k = routing.top_k.unwrap_or(usize::MAX).min(experts.len());
        card.paragraph(&format!("A token takes the nearest {top_k}, at a temperature of {}.", routing.temperature));
        let manifest = Manifest { format_version: FORMAT_VERSION, experts, routing };
        self.save(&target, &card, |folder| {
            for (number, source) in self.sources.iter().enumerate() {
                copy_model(source.repository(), &folder.join(EXPERTS_FOLDER).join(number.to_string()))?;
            }
            write_atomically(&folder.join(ROUTER_FILE), serde_json::to_vec(&router)?)?;
            write_atomically(&folder.join(MANIFEST_FILE), serde_json::to_string_pretty(&manifest)? + "\n")
        })
    }

    fn of_clusters(&self, Corpus { name, documents }: &Corpus, job: &Job) -> Result<Router> {
        let count = self.names.len();
        if documents.len() < count {
            refuse!("{name} has {} documents, which make no {count} clusters; give more text", documents.len());
        }
        let embedding = Embedding::fit(&documents.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        let points: Vec<_> = documents.iter().map(|document| embedding.point(document)).collect();
        let clusters = balanced_k_means(&points, count, job.seed);
        let mut losses = Vec::new();
        for name in &self.names {
            let scorer = Scorer::load(job, name)?;
            let mean_loss = |cluster: usize| {
                let own = documents.iter().zip(&clusters.labels).filter(|(_, label)| **label == cluster);
                let tried = own.take(TRIED_DOCUMENTS).map(|(ids, _)| Ok(((), Example::learned_whole(ids.clone()))));
                let mut all = Vec::new();
                scorer.for_each(tried, |(), losses| all.extend(losses.iter().copied().map(f64::from)))?;
                Ok(all.iter().sum::<f64>() / all.len().max(1) as f64)
            };
            losses.push((0..count).map(mean_loss).collect::<Result<Vec<_>>>()?);
        }
        let centres = pair_off(&losses).into_iter().map(|cluster| clusters.centres[cluster].clone()).collect();
        Ok(Router { embedding, centres })
    }
}

fn of_named(corpora: &[Corpus]) -> Result<Router> {
    let samples = corpora.iter().map(|corpus| corpus.documents.iter().take(MOST_FITTED_DOCUMENTS / corpora.len() + 1));
    let embedding = Embedding::fit(&samples.clone().flatten().map(Vec::as_slice).collect::<Vec<_>>())?;
    let centres =
        samples.map(|sample| centre_of(&sample.map(|ids| embedding.point(ids)).collect::<Vec<_>>())).collect();
    Ok(Router { embedding, centres })
}

/// A cluster for each expert, from `losses[expert][cluster]`, such that no exchange between two lowers their sum.
fn pair_off(losses: &[Vec<f64>]) -> Vec<usize> {
    let mut clusters: Vec<usize> = (0..losses.len()).collect();
    let pairs = || (0..losses.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
    while let Some((a, b)) = pairs().find(|&(a, b)| {
        losses[a][clusters[b]] + losses[b][clusters[a]] + 1e-9 < losses[a][clusters[a]] + losses[b][clusters[b]]
    }) {
        clusters.swap(a, b);
    }
    clusters
}

/// Weights are hard links where the file system allows.
fn copy_model(model: &Repository, folder: &Path) -> Result<()> {
    let is_needed = |name: &&String| {
        let is_weights = OutputFolder::is_model_file(name) || name.starts_with("pytorch_model");
        (is_weights || is_tokenizer_file(name) || *name == card::FILE) && !name.contains('/')
    };
    fs::create_dir_all(folder)?;
    for name in model.files().iter().filter(is_needed) {
        // What has not been fetched is not read either.
        let (Ok(source), target) = (model.folder().join(name).canonicalize(), folder.join(name)) else { continue };
        if !(name.ends_with(".safetensors") && fs::hard_link(&source, &target).is_ok()) {
            let mut source = File::open(&source).with_context(|| format!("cannot read {}", source.display()))?;
            write_atomically_with(&target, |file| Ok(std::io::copy(&mut source, file).map(drop)?))?;
        }
    }
    Ok(())
}
