//! `generate`: continues a prompt, printing the text as it comes.

use anyhow::Result;
use flashover_data::Tokenizer;
use flashover_experts::Ensemble;
use flashover_model::GenerationOptions;
use flashover_trainer::{Rank, Session};

use crate::console::{print, print_line};
use crate::flags::JobArguments;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The text to continue, or with --chat the user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Puts the prompt through the model's chat template
    #[arg(long)]
    chat: bool,
    /// The most tokens to add
    #[arg(long = "max_new_tokens", alias = "max-new-tokens", value_name = "COUNT")]
    #[arg(default_value_t = GenerationOptions::default().max_new_tokens)]
    max_new_tokens: usize,
    /// Above 0, samples with --seed instead of taking the likeliest token [default: 0, or 1 with --top_k or --top_p]
    #[arg(long, value_name = "NUMBER")]
    temperature: Option<f64>,
    /// Samples among only this many likeliest tokens
    #[arg(long = "top_k", alias = "top-k", value_name = "COUNT")]
    top_k: Option<usize>,
    /// Samples among the fewest likeliest tokens whose probabilities reach this
    #[arg(long = "top_p", alias = "top-p", value_name = "NUMBER")]
    top_p: Option<f64>,
    #[command(flatten)]
    job: JobArguments,
}

pub(crate) fn run(arguments: Arguments) -> Result<()> {
    let mut job = arguments.job.into_inference_job()?;
    // One process generates, however many trained.
    job.set_plugin_key("context_parallel_size", &1.into())?;
    let narrows_sampling = arguments.top_k.is_some() || arguments.top_p.is_some();
    let mut options = GenerationOptions::default();
    options.max_new_tokens = arguments.max_new_tokens;
    options.temperature = arguments.temperature.unwrap_or(if narrows_sampling { 1.0 } else { 0.0 });
    options.top_k = arguments.top_k;
    options.top_p = arguments.top_p.unwrap_or(options.top_p);
    options.seed = job.seed;
    options.check()?;

    let ensemble = Ensemble::of(&job)?;
    let session = ensemble.as_ref().map_or_else(|| Session::open(&job, &Rank::alone(&job, 1)?), Ensemble::session)?;
    let tokenizer = session.tokenizer()?;
    options.stop_ids = if arguments.chat { tokenizer.chat_stop_ids()? } else { tokenizer.eos_ids() };
    let prompt = match arguments.chat {
        true => tokenizer.encode_chat_prompt(&arguments.prompt)?,
        false => tokenizer.encode(&arguments.prompt, true)?,
    };
    let mut text = TextStream::after(if arguments.chat { &[] } else { &prompt }, tokenizer)?;
    let show = |id| print(text.push(id)?);
    match ensemble {
        Some(ensemble) => ensemble.generate(&prompt, &options, show),
        None => session.load_frozen()?.generate(&prompt, &options, show),
    }?;
    print_line(text.rest()?)
}

/// Decodes tokens in their context: alone, one may be half a character or lose its leading space.
///
/// Special tokens are shown, since they may be the answer. The one that ends it never comes here.
struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    ids: Vec<u32>,
    shown_bytes: usize,
}

impl<'a> TextStream<'a> {
    fn after(context: &[u32], tokenizer: &'a Tokenizer) -> Result<Self> {
        Ok(Self { tokenizer, ids: context.to_vec(), shown_bytes: tokenizer.decode(context, false)?.len() })
    }

    /// The whole characters that `id` completes.
    fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let whole = self.rest()?.trim_end_matches(char::REPLACEMENT_CHARACTER).to_owned();
        self.shown_bytes += whole.len();
        Ok(whole)
    }

    fn rest(&self) -> Result<String> {
        Ok(self.tokenizer.decode(&self.ids, false)?.get(self.shown_bytes..).unwrap_or_default().to_owned())
    }
}
