//! Splits an unlabelled corpus into domains.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_clusters::{Embedding, balanced_k_means, nearest};
use flashover_data::{Example, Purpose};
use flashover_files::refuse;
use serde_json::json;

use super::data::{read_data, write_examples};
use super::plan::{Keys, Plan, named};
use crate::corpus::{Corpus, shuffled};

/// Writes each cluster's training and held-out documents into `folder`, and returns their data sets.
///
/// As in the paper, the clusters are balanced while they are found, and then each document goes to the nearest.
pub(super) fn discover(plan: &Plan, corpus: &Keys, count: usize, folder: &Path) -> Result<Vec<Keys>> {
    let (base, path) = (plan.base(), folder.join("corpus.json"));
    let (_, data) = read_data(&base.job, &plan.data_of(&named(corpus, "corpus"), &base), &path, Purpose::Training)?;
    let training = data.training.context("no training data was prepared")?;
    let (documents, [validation]) = (Corpus::sample("corpus", &training)?.documents, &data.validation[..]) else {
        refuse!("the `split` of the corpus must hold some of it out");
    };
    if documents.len() < count {
        refuse!("the corpus has {} documents, which make no {count} clusters", documents.len());
    }
    let embedding = Embedding::fit(&documents.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
    let points: Vec<_> = documents.iter().map(|document| embedding.point(document)).collect();
    let centres = balanced_k_means(&points, count, 0).centres;

    let write = |cluster: usize, part: &str, examples: &mut dyn Iterator<Item = Result<Example>>| {
        let (path, mut written) = (folder.join(format!("cluster_{cluster}.{part}.jsonl")), 0);
        let members = examples.flat_map(|example| match example {
            Err(error) => vec![Err(error)],
            Ok(example) => {
                let own = example.sequences().filter(|it| nearest(&centres, &embedding.point(it.ids)) == cluster);
                let own = own.map(|sequence| Example::new(sequence.ids.to_vec(), sequence.labels.to_vec()));
                own.filter(|example| example.target_count() > 0).map(Ok).collect()
            }
        });
        write_examples(&path, members.inspect(|_| written += 1))?;
        if written == 0 {
            refuse!("cluster {cluster} has no {part} document; ask for fewer clusters, or hold more of the corpus out");
        }
        tracing::info!("cluster_{cluster} has {written} {part} documents");
        Ok(json!([path]))
    };
    let domain = |cluster: usize| {
        Ok(Keys::from_iter([
            ("name".to_owned(), format!("cluster_{cluster}").into()),
            ("data_paths".to_owned(), write(cluster, "training", &mut shuffled(&training))?),
            ("validation_paths".to_owned(), write(cluster, "validation", &mut validation.pool().examples())?),
        ]))
    };
    (0..count).map(domain).collect()
}
