//! From a sample to the tokens that come before its last answer.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::encoder::Encoder;
use super::length::{Kept, Measured};
use super::masking::responses;
use crate::example::{IGNORED, Prompt};
use crate::forms::{Content, Conversation, Labelled, Markers, Message, Role, Sample};
use crate::settings::Prompting;
use crate::source::row::Row;
use crate::unusable::Cause;

pub(super) struct Asked {
    ids: Vec<u32>,
    /// A text, or a list of messages.
    question: Value,
    /// What followed in the sample.
    pub answer: Option<String>,
}

impl Asked {
    pub fn of(sample: Sample, encoder: &Encoder, markers: Option<&Markers>) -> Result<Self> {
        let (tokenizer, needed) = (encoder.tokenizer()?, encoder.length.limit());
        let of_text = |text: &str, adds_special_tokens, answer: Option<&str>| {
            let mut ids = tokenizer.encode_with_offsets(text, adds_special_tokens, needed)?.ids;
            // Some tokenizers close every text.
            ids.pop_if(|last| encoder.eos_id().is_ok_and(|eos| eos == *last) && adds_special_tokens);
            Ok(Self { ids, question: text.into(), answer: answer.map(Into::into) })
        };
        let at_marker = |text: String, adds_special_tokens| {
            let found = markers.map(|markers| responses(markers, &text, &encoder.stop_texts())).transpose()?;
            let last = found.and_then(|mut answers| answers.pop());
            let until_stop =
                |answer| encoder.stop_texts().iter().fold(answer, |it: &str, stop| it.split(stop).next().unwrap_or(it));
            let answer =
                last.clone().map(|answer| until_stop(&text[answer])).filter(|answer| !answer.trim().is_empty());
            of_text(&text[..last.map_or(text.len(), |answer| answer.start)], adds_special_tokens, answer)
        };
        match sample {
            Sample::Completion { prompt, .. } => of_text(&prompt, true, None),
            Sample::Text(text) => at_marker(text, true),
            Sample::Columns(row) => at_marker(encoder.chat_template()?.render_columns(&row)?, false),
            Sample::Chat(mut chat) => {
                let answer = chat.messages.pop_if(|last| last.role == Role::Assistant);
                let is_blank = |last: &Message| last.role == Role::User && last.text().trim().is_empty();
                if chat.messages.last().is_none_or(is_blank) {
                    return Err(Cause::EmptyPrompt.because("the question is empty"));
                }
                let text = encoder.chat_template()?.render(&chat, true)?;
                Ok(Self { question: messages_of(&chat), ..of_text(&text, false, answer.as_ref().map(Message::text))? })
            }
            Sample::Tokens(sequences) => {
                let Labelled { ids, labels } = sequences.into_iter().next_back().context("the row has no tokens")?;
                ids.iter().try_for_each(|&id| encoder.check_id("token id", id))?;
                let is_masked = |label: &i64| *label == i64::from(IGNORED);
                let end = labels.iter().rposition(|label| !is_masked(label)).map_or(ids.len(), |last| last + 1);
                let start = labels[..end].iter().rposition(is_masked).filter(|&at| at > 0).map_or(end, |at| at + 1);
                let ids = Vec::from_iter(ids.into_iter().map(|id| id as u32));
                let answer = (start < end).then(|| tokenizer.decode(&ids[start..end], true)).transpose()?;
                Ok(Self {
                    question: tokenizer.decode(&ids[..start], false)?.into(),
                    answer,
                    ids: ids[..start].to_vec(),
                })
            }
            Sample::Preferences(..) | Sample::Prompt { .. } => unreachable!("a prompt is read as one answered sample"),
        }
    }

    /// One example, with room for an answer. A prompt is never cut.
    pub fn example(self, row: Row, encoder: &Encoder, prompting: &Prompting) -> Result<Kept> {
        let Self { ids, question, answer } = self;
        if ids.is_empty() || question.as_str().is_some_and(|text| text.trim().is_empty()) {
            return Err(Cause::EmptyPrompt.because("the prompt is empty"));
        }
        for grading in &prompting.gradings {
            let fault = answer.as_deref().map_or(Some("it has no answer to compare with"), |it| grading.fault_of(it));
            fault.map_or(Ok(()), |fault| Err(Cause::Ungradable.because(fault)))?;
        }
        ids.iter().try_for_each(|&id| encoder.check_id("token id", id.into()))?;
        let (limit, eos) = (encoder.length.limit(), i64::from(encoder.eos_id()?));
        let stand_in = std::iter::repeat_n(eos, limit.saturating_sub(ids.len()).min(prompting.room).max(1));
        let labelled = Labelled {
            ids: ids.iter().map(|&id| id.into()).chain(stand_in.clone()).collect(),
            labels: ids.iter().map(|_| IGNORED.into()).chain(stand_in).collect(),
        };
        let measure = || Ok(Measured { tokens: ids.len() + 1, is_exact: false });
        let mut kept = encoder.length.fit(vec![labelled], limit, measure)?;
        kept.examples[0].prompt = Some(Arc::new(Prompt { row: row.0, question, answer }));
        Ok(kept)
    }
}

fn messages_of(chat: &Conversation) -> Value {
    let of_message = |message: &Message| match &message.content {
        Content::Text(text) => json!({"role": message.role.name(), "content": text}),
        Content::Data(data) => json!({"role": message.role.name(), "content": data}),
    };
    chat.messages.iter().map(of_message).collect()
}
