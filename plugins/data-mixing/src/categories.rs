//! What the bandit chooses among: the data sets, or the clusters of a lone one.

use anyhow::Result;
use flashover_clusters::{Embedding, MOST_FITTED_DOCUMENTS, balanced_k_means, nearest};
use flashover_data::{OnlineData, Pool, ValidationSet};
use flashover_files::refuse;

use crate::settings::Settings;

pub(crate) struct Category {
    pub(crate) training: Pool,
    /// There whenever the reward reads it.
    pub(crate) validation: Option<Pool>,
}

pub(crate) fn of(settings: &Settings, data: &OnlineData, validation: &[ValidationSet]) -> Result<Vec<Category>> {
    let mut categories = Vec::new();
    for training in data.pools.iter().cloned() {
        let validation = validation.iter().find(|set| set.name() == training.name).map(ValidationSet::pool);
        if validation.is_none() && settings.reward_type.reads_validation_data() {
            refuse!(
                "the reward_type of dataprocessor.odm is measured on validation data, and `{}` has none; give it a \
                 `split`, or choose train_loss or gradnorm",
                training.name
            );
        }
        categories.push(Category { training, validation });
    }
    if let [lone] = &categories[..] {
        categories = clusters_of(lone, settings, data.seed)?;
    }
    categories.into_iter().map(|it| Ok(Category { training: it.training.for_training()?, ..it })).collect()
}

fn clusters_of(lone: &Category, settings: &Settings, seed: u64) -> Result<Vec<Category>> {
    if let Some(key) = &settings.unmet_key {
        refuse!(
            "dataprocessor.odm: {key} cannot be honoured, as categories come from tf-idf and balanced k-means; remove \
             it, or list each category as a data set"
        );
    }
    let size = lone.training.count();
    let by_size =
        size.isqrt().max(settings.auto_categorize_min_categories).min(settings.auto_categorize_max_categories);
    let fitted: Vec<_> = (0..size).step_by(size.div_ceil(MOST_FITTED_DOCUMENTS)).collect();
    let count = settings.auto_categorize_num_categories.unwrap_or(by_size).clamp(1, fitted.len());
    let sample = fitted.iter().map(|&number| lone.training.get(number)).collect::<Result<Vec<_>>>()?;
    let embedding = Embedding::fit(&sample.iter().map(|example| example.topic()).collect::<Vec<_>>())?;
    let points: Vec<_> = sample.iter().map(|example| embedding.point(example.topic())).collect();
    let clusters = balanced_k_means(&points, count, seed);
    let label_all = |pool: &Pool| -> Result<Vec<usize>> {
        pool.examples().map(|example| Ok(nearest(&clusters.centres, &embedding.point(example?.topic())))).collect()
    };
    // The fitted examples keep their balanced places, so that no category is empty.
    let mut labels = label_all(&lone.training)?;
    fitted.iter().zip(&clusters.labels).for_each(|(&number, &label)| labels[number] = label);
    let validation_labels = lone.validation.as_ref().map(label_all).transpose()?.unwrap_or_default();

    let by = settings.topic_column().map_or("its tokens".to_owned(), |column| format!("`{column}`"));
    tracing::info!("`{}` is the only data set, and is mixed as {count} clusters of {by}", lone.training.name);
    let category = |cluster: usize| {
        let members =
            |pool: &Pool, labels: &[usize]| pool.select((0..labels.len()).filter(|&at| labels[at] == cluster));
        let mut training = members(&lone.training, &labels).expect("a balanced cluster has members");
        (training.name, training.weight) = (format!("{}_{cluster}", settings.auto_categorize_category_prefix), None);
        let validation = lone.validation.as_ref().map(|all| {
            members(all, &validation_labels).unwrap_or_else(|| {
                tracing::info!("no validation example is nearest to `{}`, so it is rewarded on all", training.name);
                all.clone()
            })
        });
        Category { training, validation }
    };
    Ok((0..count).map(category).collect())
}
