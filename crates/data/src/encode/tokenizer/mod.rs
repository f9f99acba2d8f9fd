//! A model's tokenizer, read and applied as transformers does.

mod classes;
mod config;
mod save;
mod tiktoken;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use flashover_files::{Blame, mistake, read_text, refuse};
use tokenizers::AddedToken;

use self::config::TokenizerConfig;

/// Cutting a text changes only the tokens of its last word; this many more than are needed leave room for that.
const SPARE_TOKENS: usize = 256;
const FIRST_GUESS_BYTES_PER_TOKEN: usize = 8;

/// A text's tokens.
pub(crate) struct Encoded {
    pub ids: Vec<u32>,
    /// The bytes of the text that each token stands for, ascending.
    pub spans: Vec<Range<usize>>,
}

/// Turns text into token ids and back, and knows the special tokens and the chat template. Clones share the vocabulary.
#[derive(Clone)]
pub struct Tokenizer {
    pipeline: Arc<tokenizers::Tokenizer>,
    config: TokenizerConfig,
}

impl Tokenizer {
    /// Reads the tokenizer of a model folder, or gives `None` if the folder has neither `tokenizer.json` nor
    /// Moonshot's `tiktoken.model`.
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        let [path, ranks] = ["tokenizer.json", tiktoken::FILE].map(|name| folder.join(name));
        if !path.exists() && !ranks.exists() {
            return Ok(None);
        }
        let mut config = TokenizerConfig::read(folder)?;
        let (description, path) =
            if path.exists() { (read_text(&path)?, path) } else { (tiktoken::convert(&ranks, &mut config)?, ranks) };
        let mut pipeline = tokenizers::Tokenizer::from_bytes(description)
            .map_err(|error| mistake!("{} is not a tokenizer: {error}", path.display()))?;
        // transformers pads and truncates only when a call asks it to, whatever the file remembers.
        pipeline.with_padding(None).with_truncation(None).map_err(failure)?;
        classes::apply(&mut pipeline, &config)?;
        if let Some(eos) = config.model_eos_ids.first().and_then(|&id| pipeline.id_to_token(id)) {
            config.named_tokens.entry("eos_token".into()).or_insert(eos);
        }
        pipeline.set_encode_special_tokens(config.flag("split_special_tokens").unwrap_or(false));
        let added = pipeline.get_added_vocabulary().get_vocab();
        let missing: Vec<_> = config.added_tokens().filter(|token| !added.contains_key(&token.content)).collect();
        pipeline.add_tokens(missing).map_err(failure)?;
        Ok(Some(Self { pipeline: Arc::new(pipeline), config }))
    }

    /// The ids of `text`. `add_special_tokens` adds what the tokenizer puts around every text, such as BOS.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.pipeline.encode_fast(text, add_special_tokens).map_err(failure).users_mistake()?.get_ids().to_vec())
    }

    /// The text of `ids`. Ids that the tokenizer lacks, such as those of a padded vocabulary, give no text.
    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.pipeline.decode(ids, skip_special_tokens).map_err(failure)
    }

    /// The ids that end a generation: the tokenizer's EOS, those that the model's configuration names, and those
    /// that end the turns of the chats that [`prepare`](crate::prepare) has read with it.
    pub fn eos_ids(&self) -> Vec<u32> {
        let own = self.eos_token().ok().and_then(|eos| self.pipeline.token_to_id(eos));
        let others = self.config.model_eos_ids.iter().copied().filter(|&id| Some(id) != own);
        own.into_iter().chain(others).collect()
    }

    /// Stops at those tokens that the model in `folder` stops at, in place of its own model's.
    pub(crate) fn take_stops_of(&mut self, folder: &Path) -> Result<()> {
        TokenizerConfig::read(folder).map(|config| self.config.model_eos_ids = config.model_eos_ids)
    }

    /// One more than the highest id: the fewest embedding rows that serve this tokenizer.
    pub fn vocabulary_size(&self) -> usize {
        self.pipeline.get_vocab(true).into_values().max().map_or(0, |highest| highest as usize + 1)
    }

    /// What makes `other` give a text different ids, if anything does. How the two were saved does not count.
    pub fn difference_from(&self, other: &Self) -> Result<Option<&'static str>> {
        const PROBE: &str = "  Ünïcode's e\u{301} ﬁne,\tCAPS\r\n\n12345.678 x_y() 漢字 🙂 ";
        let merges = |it: &Self| serde_json::to_value(it.pipeline.get_model()).map(|mut model| model["merges"].take());
        Ok(if self.pipeline.get_vocab(true) != other.pipeline.get_vocab(true) {
            Some("vocabulary")
        } else if merges(self)? != merges(other)? {
            Some("merges")
        } else if self.encode(PROBE, true)? != other.encode(PROBE, true)? {
            Some("normalizing, splitting or special tokens")
        } else {
            None
        })
    }

    /// The lowest id that stands for another token in `other`.
    pub fn first_conflict(&self, other: &Self) -> Option<u32> {
        let differs = |(token, id): &(String, u32)| other.pipeline.id_to_token(*id).is_some_and(|it| it != *token);
        self.pipeline.get_vocab(true).into_iter().filter(differs).map(|(_, id)| id).min()
    }

    /// Makes each of `tokens` a special token, and returns how many of them needed a new id.
    pub fn add_special_tokens(&mut self, tokens: &[String]) -> Result<usize> {
        if tokens.iter().any(String::is_empty) {
            refuse!("add_special_tokens: a token is empty; remove it from the list");
        }
        let added = self.add(tokens)?;
        for token in tokens {
            if !self.config.extra_tokens.contains(token) {
                self.config.extra_tokens.push(token.clone());
            }
        }
        Ok(added)
    }

    /// Makes `token` the one of that name, such as `eos_token`.
    pub fn name_token(&mut self, name: &str, token: &str) -> Result<()> {
        if self.id_of(token).is_none() {
            refuse!(
                "{name}: `{token:.60}` is not in the vocabulary; choose a token that is, or list it in add_special_tokens"
            );
        }
        self.config.named_tokens.insert(name.into(), token.into());
        Ok(())
    }

    /// Its chat template, its EOS, and the added tokens that those two need.
    pub fn chat_format(&self) -> Result<(&str, &str, Vec<String>)> {
        let Some(template) = self.chat_templates().get("default") else { refuse!("it has no chat template") };
        let (eos, added) = (self.eos_token()?, self.added_ids().into_iter().filter_map(|id| self.token_of(id)));
        let is_needed = |token: &String| token == eos || (!token.trim().is_empty() && template.contains(token));
        Ok((template, eos, added.filter(is_needed).collect()))
    }

    /// Gives a tokenizer without an EOS token `</s>` as one, and returns how many ids that added.
    pub fn ensure_eos(&mut self) -> Result<usize> {
        if self.eos_token().is_ok() {
            return Ok(0);
        }
        let eos = String::from("</s>");
        tracing::info!("The tokenizer has no EOS token, so {eos} becomes one");
        self.config.named_tokens.insert("eos_token".into(), eos.clone());
        self.add(&[eos])
    }

    fn add(&mut self, tokens: &[String]) -> Result<usize> {
        let known = self.pipeline.get_added_vocabulary();
        let new = tokens.iter().filter(|token| !known.is_special_token(token));
        let new: Vec<_> = new.map(|token| AddedToken::from(token, true)).collect();
        if new.is_empty() {
            return Ok(0);
        }
        let before = self.vocabulary_size();
        Arc::make_mut(&mut self.pipeline).add_special_tokens(new).map_err(failure)?;
        Ok(self.vocabulary_size() - before)
    }

    pub(crate) fn eos_token(&self) -> Result<&str> {
        let eos = self.config.named_tokens.get("eos_token").map(String::as_str);
        eos.context("the tokenizer has no EOS token; name an `eos_token` in tokenizer_config.json").users_mistake()
    }

    /// The ids of the added tokens, ascending.
    pub(crate) fn added_ids(&self) -> Vec<u32> {
        let ids: std::collections::BTreeSet<u32> = self.pipeline.get_added_tokens_decoder().into_keys().collect();
        ids.into_iter().collect()
    }

    /// The added tokens of `text` that are not whitespace, and their bytes.
    pub(crate) fn added_tokens_in(&self, text: &str) -> Vec<(u32, Range<usize>)> {
        let added = self.pipeline.get_added_vocabulary().get_vocab().iter();
        let added = added.filter(|(token, _)| !token.trim().is_empty());
        let mut found: Vec<_> = added
            .flat_map(|(token, &id)| text.match_indices(token).map(move |(at, _)| (id, at..at + token.len())))
            .collect();
        found.sort_by_key(|(_, at)| (at.start, std::cmp::Reverse(at.end)));
        found.dedup_by(|later, earlier| later.1.start < earlier.1.end);
        found
    }

    pub(crate) fn add_stop(&mut self, id: u32) {
        if !self.config.model_eos_ids.contains(&id) {
            self.config.model_eos_ids.push(id);
        }
    }

    pub(crate) fn token_of(&self, id: u32) -> Option<String> {
        self.pipeline.id_to_token(id).filter(|token| !token.is_empty())
    }

    pub(crate) fn id_of(&self, token: &str) -> Option<u32> {
        self.pipeline.token_to_id(token)
    }

    /// `bos_token`, `eos_token` and the like, as templates see them.
    pub(crate) fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.config.named_tokens
    }

    /// Chat templates by name; a lone one is `default`.
    pub(crate) fn chat_templates(&self) -> &BTreeMap<String, String> {
        &self.config.chat_templates
    }

    pub(crate) fn set_chat_template(&mut self, source: String) {
        self.config.chat_templates = BTreeMap::from([("default".into(), source)]);
    }

    pub(crate) fn model_max_length(&self) -> usize {
        self.config.model_max_length
    }

    /// Tokens with their places in `text`: all of them, or at least `needed + 1`, so that a huge row costs little.
    ///
    /// A BOS or EOS that the text already has is not added again.
    pub(crate) fn encode_with_offsets(&self, text: &str, add_special_tokens: bool, needed: usize) -> Result<Encoded> {
        let enough = needed.saturating_add(SPARE_TOKENS);
        let mut bytes = enough.saturating_mul(FIRST_GUESS_BYTES_PER_TOKEN);
        let encoding = loop {
            let head = &text[..text.floor_char_boundary(bytes)];
            let encoding = self.pipeline.encode(head, add_special_tokens).map_err(failure).users_mistake()?;
            if head.len() == text.len() || encoding.len() > enough {
                break encoding;
            }
            bytes = bytes.saturating_mul(4);
        };

        let (ids, is_added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let doubles = |outer: usize, inner: usize| is_added[outer] == 1 && ids[outer] == ids[inner];
        let mut kept = 0..ids.len();
        if ids.len() >= 2 {
            kept.start += usize::from(doubles(0, 1) && is_added[1] == 0);
            kept.end -= usize::from(doubles(ids.len() - 1, ids.len() - 2) && is_added[ids.len() - 2] == 0);
        }
        let mut previous = 0..0;
        let spans = kept.clone().map(|at| {
            // An added token goes with its neighbour, and a span takes back the spaces that were trimmed from it.
            if is_added[at] == 0 {
                let (start, end) = encoding.get_offsets()[at];
                previous = start.min(previous.end)..end;
            }
            previous.clone()
        });
        Ok(Encoded { spans: spans.collect(), ids: ids[kept].to_vec() })
    }
}

fn failure(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("the tokenizer failed: {error}")
}
