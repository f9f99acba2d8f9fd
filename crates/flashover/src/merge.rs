//! `merge`: several experts into one model, or an adapter into its base.

use std::path::PathBuf;

use anyhow::Result;
use flashover_core::{Job, LogLevel};
use flashover_experts::{Corpus, Domains, Members, Routing};
use flashover_files::hub::Hub;
use flashover_files::refuse;
use flashover_trainer::{Rank, Session};
use serde_json::json;

use crate::console;

/// A longer document counts as several, or by its start.
const DOCUMENT_TOKENS: usize = 512;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Method {
    /// The mean of their weights
    Average,
    /// An ensemble that weighs their predictions by the text so far
    Cbtm,
}

#[derive(clap::Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Arguments {
    /// The experts' folders or Hub names
    #[arg(long, value_name = "MODEL", num_args = 1.., required_unless_present = "adapter")]
    models: Vec<String>,
    /// A LoRA adapter to merge into its base model instead
    #[arg(long, value_name = "ADAPTER", conflicts_with_all = ["models", "method", "weights", "Cbtm"])]
    adapter: Option<String>,
    /// The adapter's base model, in place of the one that it names
    #[arg(long, alias = "base-model-name-or-path", value_name = "MODEL", requires = "adapter")]
    base_model_name_or_path: Option<String>,
    /// The dtype of the weights that an adapter is merged into [default: the base model's]
    #[arg(long, alias = "torch-dtype", value_name = "DTYPE", requires = "adapter")]
    torch_dtype: Option<String>,
    /// The 4-bit form of the base model's weights: nf4, fp4 or false [default: the one that the adapter was trained on]
    #[arg(long, alias = "bnb-qlora", value_name = "FORM", requires = "adapter")]
    bnb_qlora: Option<String>,
    /// The adapter's branch, tag or commit on the Hub
    #[arg(long, alias = "model-revision", value_name = "REVISION", requires = "adapter")]
    model_revision: Option<String>,
    /// Where the result goes
    #[arg(long, alias = "output-dir", value_name = "FOLDER")]
    output_dir: PathBuf,
    /// Replaces a model there that no merge saved
    #[arg(long, alias = "overwrite-output-dir")]
    overwrite_output_dir: bool,
    /// How to merge them
    #[arg(long, value_enum, default_value = "average")]
    method: Method,
    /// Each model's share of the average [default: equal]
    #[arg(long, value_name = "NUMBER", num_args = 1.., allow_negative_numbers = true)]
    weights: Vec<f64>,
    /// Where Hub downloads are kept
    #[arg(long, alias = "cache-dir", value_name = "FOLDER")]
    cache_dir: Option<PathBuf>,
    #[command(flatten, next_help_heading = "c-BTM")]
    cbtm: Cbtm,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(rename_all = "snake_case")]
struct Cbtm {
    /// Text of each model's domain: a file, folder, glob or Hub data set for each
    #[arg(long, value_name = "DATA", num_args = 1.., conflicts_with = "corpus")]
    domains: Vec<String>,
    /// Unlabelled text, in which as many domains are found as there are models
    #[arg(long, value_name = "DATA")]
    corpus: Option<String>,
    /// The column that holds the text
    #[arg(long, alias = "dataset-text-field", value_name = "COLUMN")]
    dataset_text_field: Option<String>,
    /// How many of the nearest experts predict a token [default: all]
    #[arg(long, alias = "top-k", value_name = "COUNT")]
    top_k: Option<usize>,
    /// Higher spreads the weight over more experts [default: 0.1]
    #[arg(long, value_name = "NUMBER")]
    temperature: Option<f64>,
}

pub(crate) fn run(arguments: Arguments) -> Result<()> {
    console::start_log(LogLevel::Passive);
    match &arguments.adapter {
        Some(adapter) => merge_adapter(adapter, &arguments)?,
        None => merge_experts(&arguments)?,
    }
    tracing::info!("saved the model in {}", arguments.output_dir.display());
    Ok(())
}

fn merge_adapter(adapter: &str, arguments: &Arguments) -> Result<()> {
    let keys = json!({
        "model_name_or_path": adapter, "base_model_name_or_path": arguments.base_model_name_or_path, "device": "cpu",
        "torch_dtype": arguments.torch_dtype, "cache_dir": arguments.cache_dir, "bnb_qlora": arguments.bnb_qlora,
        "model_revision": arguments.model_revision, "overwrite_output_dir": arguments.overwrite_output_dir,
    });
    let job = Job::from_document(&keys, "command line")?;
    Session::open(&job, &Rank::alone(&job, 1)?)?.merge_adapter(&arguments.output_dir)
}

fn merge_experts(arguments: &Arguments) -> Result<()> {
    let Arguments { models, output_dir, method, weights, cache_dir, cbtm, .. } = arguments;
    match method {
        Method::Average if *cbtm != Cbtm::default() => refuse!("those flags are for `--method cbtm`; add that"),
        Method::Cbtm if !weights.is_empty() => refuse!("c-BTM finds its own weights; remove --weights"),
        Method::Cbtm if cbtm.corpus.is_none() && cbtm.domains.len() != models.len() => {
            refuse!("c-BTM needs --domains with text for each of the {} models, or one --corpus", models.len())
        }
        _ => {}
    }
    let mut members = Members::open(models, &Hub::from_env(cache_dir.as_deref())?)?;
    members.overwrites = arguments.overwrite_output_dir;
    if *method == Method::Average {
        return members.average(weights, output_dir);
    }
    let mut routing = Routing::default();
    (routing.top_k, routing.temperature) = (cbtm.top_k, cbtm.temperature.unwrap_or(routing.temperature));
    routing.check()?;
    // With packing, a text field needs no response marker.
    let job_of = |data: &str| {
        let keys = json!({
            "model_name_or_path": models[0], "cache_dir": cache_dir, "training_data_path": data, "packing": true,
            "dataset_text_field": cbtm.dataset_text_field, "max_seq_length": DOCUMENT_TOKENS,
        });
        Job::from_document(&keys, "command line")
    };
    let read = |data: &String| Corpus::read(data, &job_of(data)?);
    let domains = match &cbtm.corpus {
        Some(data) => Domains::Unlabelled { corpus: read(data)?, job: Box::new(job_of(data)?) },
        None => Domains::Named(cbtm.domains.iter().map(read).collect::<Result<_>>()?),
    };
    members.cbtm(&domains, routing, output_dir)
}
