//! The tokenizer, with its chat template and the job's limits. Handlers and samples share it.

use std::sync::OnceLock;

use anyhow::Result;
use flashover_files::{mistake, refuse};
use serde::Deserialize;
use serde_json::Value;

use super::chat::ChatTemplate;
use super::length::Length;
use super::tokenizer::{Encoded, Tokenizer};
use crate::example::IGNORED;
use crate::jinja::Globals;
use crate::settings::{DataSettings, TemplateDate};

const TOPIC_TOKENS: usize = 512;

pub(crate) struct Encoder {
    tokenizer: Option<Tokenizer>,
    /// Compiled at first use: a template that we cannot run should not stop a job that has no chats.
    chat_template: OnceLock<Result<ChatTemplate, String>>,
    stop_texts: OnceLock<Vec<String>>,
    date: TemplateDate,
    pub length: Length,
    pub trains_adapter: bool,
    vocabulary: usize,
}

impl Encoder {
    pub fn new(mut tokenizer: Option<Tokenizer>, settings: &DataSettings, vocabulary: usize) -> Result<Self> {
        if let Some((tokenizer, base)) = tokenizer.as_mut().zip(settings.adapter_base.as_deref()) {
            tokenizer.take_stops_of(base)?;
        }
        let length = Length::new(settings, tokenizer.as_ref().map_or(usize::MAX, Tokenizer::model_max_length))?;
        let (chat_template, stop_texts) = (OnceLock::new(), OnceLock::new());
        Ok(Self {
            tokenizer,
            chat_template,
            stop_texts,
            date: settings.template_date,
            length,
            trains_adapter: settings.trains_adapter,
            vocabulary,
        })
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| {
            mistake!(
                "the data is text, and the model has no tokenizer.json; name a folder with one in \
                 `tokenizer_name_or_path`, or give rows of `input_ids` and `labels`"
            )
        })
    }

    pub fn globals(&self) -> Globals {
        Globals {
            tokens: self.tokenizer.as_ref().map(|it| it.named_tokens().clone()).unwrap_or_default(),
            date: self.date,
        }
    }

    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        let tokenizer = self.tokenizer()?;
        let compile = || ChatTemplate::new(tokenizer, self.date).map_err(|error| format!("{error:#}"));
        self.chat_template.get_or_init(compile).as_ref().map_err(|message| mistake!("{message}"))
    }

    /// The template, if anything has needed it.
    pub fn chat_template_in_use(&self) -> Option<&ChatTemplate> {
        self.chat_template.get()?.as_ref().ok()
    }

    /// The tokens that end a text or a turn, as text.
    pub fn stop_texts(&self) -> Vec<&str> {
        let find = || {
            let Some(tokenizer) = &self.tokenizer else { return Vec::new() };
            let ids = tokenizer.chat_stop_ids().unwrap_or_else(|_| tokenizer.eos_ids());
            ids.into_iter().filter_map(|id| tokenizer.token_of(id)).collect()
        };
        self.stop_texts.get_or_init(find).iter().map(String::as_str).collect()
    }

    pub fn eos(&self) -> Result<&str> {
        self.tokenizer()?.eos_token()
    }

    pub fn eos_id(&self) -> Result<u32> {
        let id = self.tokenizer()?.id_of(self.eos()?);
        id.ok_or_else(|| mistake!("the tokenizer's EOS is not in its vocabulary; correct `eos_token` in its config"))
    }

    /// The first tokens of a column of any kind: ids as they are, and anything else as text.
    pub fn topic(&self, value: &Value) -> Result<Vec<u32>> {
        let mut ids = match (value, Vec::deserialize(value)) {
            (_, Ok(ids)) => ids,
            (Value::String(text), _) => self.text(text, TOPIC_TOKENS)?.ids,
            (other, _) => self.text(&other.to_string(), TOPIC_TOKENS)?.ids,
        };
        ids.truncate(TOPIC_TOKENS);
        Ok(ids)
    }

    /// `text` with one EOS at its end.
    pub fn ending_in_eos(&self, text: String) -> Result<String> {
        let eos = self.eos()?;
        Ok(if text.trim_end().ends_with(eos) { text } else { text + eos })
    }

    /// At least the first `needed` tokens of `text`, with BOS if the tokenizer adds one.
    pub fn text(&self, text: &str, needed: usize) -> Result<Encoded> {
        self.tokenizer()?.encode_with_offsets(text, true, needed)
    }

    pub fn check_id(&self, what: &str, value: i64) -> Result<()> {
        let vocabulary = self.vocabulary;
        if !(0..vocabulary as i64).contains(&value) {
            refuse!(
                "{what} {value} is outside the model's vocabulary of {vocabulary}; tokenize with this model's \
                 tokenizer, and mask labels with {IGNORED}"
            );
        }
        Ok(())
    }
}
