//! The tokenizer with what it takes to label each kind of text. Handlers and the forms of rows share it.

use std::sync::OnceLock;

use anyhow::Result;
use flashover_files::mistake;
use serde::Deserialize;
use serde_json::Value;

use crate::encode::chat::{ChatTemplate, Conversation};
use crate::encode::masking::{Encoded, Labelled};
use crate::encode::tokenizer::Tokenizer;
use crate::settings::TemplateDate;

const TOPIC_TOKENS: usize = 512;

pub(crate) struct Encoder {
    tokenizer: Option<Tokenizer>,
    /// Compiled at first use: a template that we cannot run should not stop a job that has no chats.
    chat_template: OnceLock<Result<ChatTemplate, String>>,
    pub date: TemplateDate,
    /// Examples are cut to this length.
    pub max_tokens: usize,
    pub vocabulary: usize,
}

impl Encoder {
    pub fn new(tokenizer: Option<Tokenizer>, date: TemplateDate, max_seq_length: usize, vocabulary: usize) -> Self {
        let max_tokens = max_seq_length.min(tokenizer.as_ref().map_or(usize::MAX, Tokenizer::model_max_length));
        if max_tokens < max_seq_length {
            tracing::warn!(
                "Examples are cut to the tokenizer's model_max_length, {max_tokens}, not to {max_seq_length}"
            );
        }
        Self { tokenizer, chat_template: OnceLock::new(), date, max_tokens, vocabulary }
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| {
            mistake!(
                "the data is text, and the model has no tokenizer.json; name a folder with one in \
                 `tokenizer_name_or_path`, or give rows of `input_ids` and `labels`"
            )
        })
    }

    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        let tokenizer = self.tokenizer()?;
        let compile = || ChatTemplate::new(tokenizer, self.date).map_err(|error| format!("{error:#}"));
        self.chat_template.get_or_init(compile).as_ref().map_err(|message| mistake!("{message}"))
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

    /// The input, a space unless either side has one there, the output, and `ending`. The input is not learned.
    pub fn input_and_output(&self, input: &str, output: &str, ending: &str, needed: usize) -> Result<Labelled> {
        const SPACES: [char; 3] = [' ', '\t', '\n'];
        let space = if input.ends_with(SPACES) || output.starts_with(SPACES) { "" } else { " " };
        Ok(self.text(&[input, space, output, ending].concat(), needed)?.label_from(input.len()))
    }

    /// The assistant's turns from message `first_target` on are learned.
    pub fn chat(&self, conversation: &Conversation, first_target: usize, needed: usize) -> Result<Labelled> {
        self.chat_template()?.encode(conversation, first_target, self.tokenizer()?, needed)
    }
}
