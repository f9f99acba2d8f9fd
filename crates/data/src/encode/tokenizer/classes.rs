//! Where transformers 5 departs from `tokenizer.json`.
//!
//! A tokenizer class keeps the file's vocabulary but splits text by rules of its own. Most classes' rules are the
//! file's. These two can differ: SmolLM2's file splits off digits first, and Llama 2's adds a space after each special
//! token. A model must be tuned on the tokens that it will be served. GPT-NeoX's class adds neither BOS nor EOS,
//! whatever the file says.

use anyhow::Result;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer};

use super::config::TokenizerConfig;
use super::failure;

pub(super) fn apply(pipeline: &mut Tokenizer, config: &TokenizerConfig) -> Result<()> {
    // For these model types transformers ignores the class and takes the file as it is.
    if config.model_type.starts_with("granite") || matches!(config.model_type.as_str(), "mistral" | "mixtral") {
        return Ok(());
    }
    if config.class().is_some_and(|class| class.starts_with("GPTNeoXTokenizer")) {
        pipeline.with_post_processor(None::<PostProcessorWrapper>);
    }
    let ModelWrapper::BPE(model) = pipeline.get_model() else { return Ok(()) };
    let prefix_space = config.flag("add_prefix_space");
    let splitter: PreTokenizerWrapper = match config.class().map(|class| class.trim_end_matches("Fast")) {
        Some("GPT2Tokenizer") => ByteLevel::default().add_prefix_space(prefix_space.unwrap_or(false)).into(),
        Some("LlamaTokenizer") if model.byte_fallback => {
            let scheme = match (prefix_space, config.flag("legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            Metaspace::new('▁', scheme, false).into()
        }
        _ => return Ok(()),
    };
    pipeline.with_pre_tokenizer(Some(splitter)).with_normalizer(None::<NormalizerWrapper>).map_err(failure)?;
    Ok(())
}
