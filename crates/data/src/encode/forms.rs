//! From a row to an example: which form the row has, and what that form learns.

use std::sync::Arc;

use anyhow::Result;
use flashover_files::{mistake, refuse};

use crate::encode::chat::Conversation;
use crate::encode::encoder::Encoder;
use crate::encode::masking::{Encoded, Labelled, Markers};
use crate::escapes::unescape;
use crate::example::{Example, IGNORED};
use crate::jinja::Formatter;
use crate::settings::DataSettings;
use crate::source::filter::Mismatch;
use crate::source::read::Passage;
use crate::source::row::{Row, TEXT_COLUMN};

pub(crate) enum Outcome {
    Kept {
        example: Example,
        truncated: bool,
    },
    /// With the key and text of the marker.
    MarkerMissing(&'static str, String),
    NoTargets,
    /// A document with no text.
    Blank,
    /// By a handler.
    Skipped,
    /// It is no row of this data set.
    Filtered(Mismatch),
}

/// The job's formatting keys, checked and compiled.
pub(crate) struct Forms {
    pub encoder: Arc<Encoder>,
    text_field: Option<String>,
    conversation_field: Option<String>,
    formatter: Option<Formatter>,
    markers: Option<Markers>,
    /// The first formatting key that the job sets, for refusing it beside pretokenized rows.
    first_key: Option<&'static str>,
    /// Under a `data_config`, handlers may have made the text or the tokens already.
    after_handlers: bool,
    learns_whole_text: bool,
}

impl Forms {
    pub fn new(settings: &DataSettings, encoder: Arc<Encoder>) -> Result<Self> {
        let keys = [
            ("dataset_text_field", &settings.dataset_text_field),
            ("dataset_conversation_field", &settings.dataset_conversation_field),
            ("data_formatter_template", &settings.data_formatter_template),
            ("response_template", &settings.response_template),
            ("instruction_template", &settings.instruction_template),
        ];
        let keys = keys.map(|(key, value)| value.clone().filter(|text| !text.is_empty()).map(|text| (key, text)));
        let first_key = keys.iter().flatten().map(|(key, _)| *key).next();
        let [text_field, conversation_field, formatter, response, instruction] = keys.map(|key| Some(key?.1));
        if formatter.is_some() && (text_field.is_some() || conversation_field.is_some()) {
            let other = first_key.unwrap_or_default();
            refuse!("`{other}` and `data_formatter_template` both say where the text comes from; keep one");
        }
        if instruction.is_some() && response.is_none() {
            refuse!("`instruction_template` needs a `response_template` too; a chat needs neither");
        }
        let compile = |source: String| {
            let tokens = encoder.tokenizer()?.named_tokens();
            Formatter::new("data_formatter_template", &unescape(&source), tokens, encoder.date)
        };
        let instruction = instruction.as_deref().map(unescape);
        Ok(Self {
            formatter: formatter.map(compile).transpose()?,
            markers: response.map(|response| Markers { response: unescape(&response), instruction }),
            after_handlers: settings.data_config_path.is_some(),
            learns_whole_text: settings.packing || settings.padding_free,
            encoder,
            text_field,
            conversation_field,
            first_key,
        })
    }

    pub fn has_no_keys(&self) -> bool {
        self.first_key.is_none()
    }

    pub fn is_pretokenized(row: &Row) -> bool {
        row.has("input_ids")
    }

    /// Whether the job's keys and the row leave nothing to learn from but its column `text`.
    pub fn is_plain_text(&self, row: &Row) -> bool {
        let has_pair =
            [["input", "output"], ["prompt", "completion"]].iter().any(|pair| pair.iter().all(|it| row.has(it)));
        let has_form = Self::is_pretokenized(row) || has_pair || Conversation::usual_column(row).is_some();
        self.has_no_keys() && !has_form && row.0.contains_key(TEXT_COLUMN)
    }

    /// Whether each text is learned whole, and yet cut to length, where plain text would lose nothing.
    pub fn cuts_whole_texts(&self) -> bool {
        self.markers.is_none() && (self.text_field.is_some() || self.formatter.is_some())
    }

    /// All of the tokens of a document of plain text, and EOS.
    pub fn document(&self, text: &str) -> Result<Outcome> {
        self.passage(&Passage { text: text.into(), own: 0..text.len() })
    }

    /// The tokens that end within `passage`, with BOS at the start of its document and EOS at the end.
    pub fn passage(&self, Passage { text, own }: &Passage) -> Result<Outcome> {
        let (tokenizer, is_first, is_last) = (self.encoder.tokenizer()?, own.start == 0, own.end == text.len());
        if is_first && is_last && text.trim().is_empty() {
            return Ok(Outcome::Blank);
        }
        let ended = is_last.then(|| self.encoder.ending_in_eos(text.clone())).transpose()?;
        let text = ended.as_deref().map_or(text.as_str(), str::trim_end);
        let Encoded { ids, spans } = tokenizer.encode_with_offsets(text, is_first, usize::MAX)?;
        let is_own = |end: usize| (is_first || end > own.start) && (is_last || end <= own.end);
        let ids: Vec<_> = ids.into_iter().zip(spans).filter(|(_, span)| is_own(span.end)).map(|(id, _)| id).collect();
        ids.iter().try_for_each(|&id| self.check_id("token id", id.into()))?;
        Ok(Outcome::Kept { example: Example::learned_whole(ids), truncated: false })
    }

    pub fn example(&self, row: &Row) -> Result<Outcome> {
        let (encoder, needed) = (&*self.encoder, self.encoder.max_tokens);
        if Self::is_pretokenized(row) {
            return self.pretokenized(row);
        }
        let by_turns = self.markers.as_ref().is_some_and(|markers| markers.instruction.is_some());
        let has_own_text = self.formatter.is_some()
            || self.text_field.as_ref().is_some_and(|field| {
                row.has(field) && (self.after_handlers || Conversation::usual_column(row).is_none())
            });
        let chat_field = self.conversation_field.as_deref().filter(|_| !(self.after_handlers && has_own_text));
        let labelled = match (chat_field, self.text_field.as_deref(), &self.formatter) {
            (Some(column), ..) => return self.chat(row, Some(column)),
            _ if by_turns && !has_own_text => return self.chat(row, None),
            (_, Some(field), _) => {
                let text = row.text(field)?.into_owned();
                return self.text(&match field {
                    _ if !self.after_handlers && !by_turns => text + encoder.eos()?,
                    "text" => encoder.ending_in_eos(text)?,
                    _ => text,
                });
            }
            (.., Some(formatter)) => return self.text(&encoder.ending_in_eos(formatter.render(row)?)?),
            _ if row.has("input") && row.has("output") => {
                encoder.input_and_output(&row.text("input")?, &row.text("output")?, encoder.eos()?, needed)?
            }
            _ if row.has("prompt") && row.has("completion") => self.prompt_and_completion(row)?,
            _ if Conversation::usual_column(row).is_some() => return self.chat(row, None),
            _ => return Err(unknown_form(row)),
        };
        self.finish(labelled, &[])
    }

    fn text(&self, text: &str) -> Result<Outcome> {
        if self.markers.is_none() && !self.learns_whole_text {
            refuse!(
                "the text has no `response_template` to say where the part to learn starts; give one, or set \
                 `packing: true` to learn all of the text"
            );
        }
        self.between_markers(text, || self.encoder.text(text, self.encoder.max_tokens))
    }

    fn chat(&self, row: &Row, column: Option<&str>) -> Result<Outcome> {
        let (encoder, needed) = (&*self.encoder, self.encoder.max_tokens);
        match column.or_else(|| Conversation::usual_column(row)) {
            Some(column) if self.markers.is_none() => {
                self.finish(encoder.chat(&Conversation::read(row, &[column])?, 0, needed)?, &[])
            }
            _ => {
                let text = encoder.chat_template()?.render_row(row, column)?;
                self.between_markers(&text, || encoder.tokenizer()?.encode_with_offsets(&text, false, needed))
            }
        }
    }

    /// Without markers, all of the text is learned. With them, a text that lacks one is not even tokenized.
    fn between_markers(&self, text: &str, encode: impl FnOnce() -> Result<Encoded>) -> Result<Outcome> {
        match self.markers.as_ref().map(|markers| markers.responses(text)) {
            None => self.finish(encode()?.label_from(0), &[]),
            Some(Ok(responses)) => self.finish(encode()?.label(&responses), &[]),
            Some(Err((key, marker))) => Ok(Outcome::MarkerMissing(key, marker.into())),
        }
    }

    /// Texts are joined as they are, with no space; lists of messages are one chat.
    fn prompt_and_completion(&self, row: &Row) -> Result<Labelled> {
        let (encoder, needed) = (&*self.encoder, self.encoder.max_tokens);
        if let Some(prompt) = row.get("prompt")?.as_array() {
            return encoder.chat(&Conversation::read(row, &["prompt", "completion"])?, prompt.len(), needed);
        }
        let prompt = row.text("prompt")?;
        let text = prompt.to_string() + &encoder.ending_in_eos(row.text("completion")?.into_owned())?;
        Ok(encoder.text(&text, needed)?.label_from(prompt.len()))
    }

    fn pretokenized(&self, row: &Row) -> Result<Outcome> {
        if let Some(key) = self.first_key.filter(|_| !self.after_handlers) {
            refuse!("the row is tokenized already (it has `input_ids`), so `{key}` cannot apply; remove that key");
        }
        let mut ids = row.integers("input_ids")?;
        let beside_ids = |column: &str| {
            let values = row.has(column).then(|| row.integers(column)).transpose()?;
            match values.as_ref().map(Vec::len).filter(|&length| length != ids.len()) {
                Some(length) => {
                    refuse!("`{column}` has {length} values and `input_ids` {}; they must match", ids.len())
                }
                None => Ok(values),
            }
        };
        let mut labels = beside_ids("labels")?.unwrap_or_else(|| ids.clone());
        if let Some(mask) = beside_ids("attention_mask")? {
            for values in [&mut ids, &mut labels] {
                let mut is_real = mask.iter().map(|&bit| bit != 0);
                values.retain(|_| is_real.next() == Some(true));
            }
        }
        let lengths = if row.has("seq_lengths") { row.integers("seq_lengths")? } else { Vec::new() };
        let lengths: Vec<usize> = lengths.into_iter().map(|length| length.try_into().unwrap_or(0)).collect();
        let total = lengths.iter().fold(0, |total: usize, &length| total.saturating_add(length));
        if lengths.contains(&0) || (!lengths.is_empty() && total != ids.len()) {
            refuse!("`seq_lengths` must be positive and add up to the row's {} tokens", ids.len());
        }
        self.finish(Labelled { ids, labels }, &lengths)
    }

    /// Checks the ids and cuts to length. `lengths` are those of a packed row's sequences.
    fn finish(&self, tokens: Labelled, lengths: &[usize]) -> Result<Outcome> {
        tokens.ids.iter().try_for_each(|&id| self.check_id("token id", id))?;
        let mut labels = tokens.labels.iter().filter(|&&label| label != i64::from(IGNORED));
        labels.try_for_each(|&label| self.check_id("label", label))?;
        let kept = tokens.ids.len().min(self.encoder.max_tokens);
        let mut start = 0;
        let sequences = lengths.iter().chain([&kept]).filter_map(|&length| {
            let range = start..kept.min(start + length);
            start = range.end;
            let ids = tokens.ids[range.clone()].iter().map(|&id| id as u32);
            let labels = tokens.labels[range.clone()].iter().map(|&label| label as i32);
            (!range.is_empty()).then(|| Example::new(ids.collect(), labels.collect()))
        });
        let example = Example::packed(sequences);
        let truncated = kept < tokens.ids.len();
        Ok(if example.target_count() == 0 { Outcome::NoTargets } else { Outcome::Kept { example, truncated } })
    }

    fn check_id(&self, what: &str, value: i64) -> Result<()> {
        let vocabulary = self.encoder.vocabulary;
        if !(0..vocabulary as i64).contains(&value) {
            refuse!(
                "{what} {value} is outside the model's vocabulary of {vocabulary}; tokenize with this model's \
                 tokenizer, and mask labels with {IGNORED}"
            );
        }
        Ok(())
    }
}

fn unknown_form(row: &Row) -> anyhow::Error {
    let known =
        |name: &&String| ["input", "output", "prompt", "completion", "messages", "input_ids"].contains(&name.as_str());
    if let Some(column) = row.0.keys().filter(known).find(|name| !row.has(name)) {
        return mistake!("column `{column}` is null; fill it in or remove the row");
    }
    mistake!(
        "cannot tell what to learn: {}. Rows need `input` and `output`, `prompt` and `completion`, `messages`, \
         `text`, or `input_ids`; for other columns set `dataset_text_field` or `data_formatter_template`",
        row.describe_columns()
    )
}
