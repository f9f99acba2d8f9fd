//! From a sample to examples: what each kind of sample learns.

use std::sync::Arc;

use anyhow::Result;
use flashover_files::refuse;

use super::encoder::Encoder;
use super::length::{Kept, Measured};
use super::masking::{Targets, responses};
use super::prompt::Asked;
use crate::example::{Example, IGNORED, Verdict};
use crate::forms::{Conversation, Keys, Labelled, Markers, Sample};
use crate::settings::{Answers, DataSettings, Prompting};
use crate::unusable::Cause;

/// A row that is too long is measured this far, for the message.
const MEASURED_TOKENS: usize = 1 << 15;

/// Applies the job's keys on what is learned.
pub(crate) struct Labeller {
    pub encoder: Arc<Encoder>,
    markers: Option<Markers>,
    prompting: Option<Prompting>,
    learns_whole_text: bool,
    /// A handler tokenizes a long row only as far as needed.
    after_handlers: bool,
    assistant_only_loss: Option<bool>,
    completion_only_loss: Option<bool>,
}

/// A sample's sequences as text.
pub(crate) struct Texts {
    targets: Vec<Targets>,
    /// A chat template writes its own BOS.
    adds_special_tokens: bool,
}

impl Labeller {
    pub fn new(settings: &DataSettings, keys: &Keys, encoder: Arc<Encoder>) -> Self {
        Self {
            encoder,
            markers: keys.markers.clone(),
            prompting: settings.prompting.clone(),
            learns_whole_text: settings.packing || settings.padding_free || keys.default_text_field.is_some(),
            after_handlers: keys.after_handlers,
            assistant_only_loss: settings.assistant_only_loss,
            completion_only_loss: settings.completion_only_loss,
        }
    }

    pub fn examples(&self, sample: Sample) -> Result<Kept> {
        let encoder = &*self.encoder;
        let texts = match sample {
            Sample::Tokens(sequences) => {
                let longest = sequences.iter().map(|sequence| sequence.ids.len()).max().unwrap_or(0);
                if sequences.iter().all(|sequence| !sequence.labels.contains(&IGNORED.into())) {
                    self.check_learned_whole()?;
                }
                return self.fit(sequences, encoder.length.longest_example(), || {
                    Ok(Measured { tokens: longest, is_exact: !self.after_handlers })
                });
            }
            Sample::Preferences(answers, samples) => return self.preferences(answers, samples),
            Sample::Prompt { sample, row, answer, has_stand_in } => {
                let mut asked = Asked::of(*sample, encoder, self.markers.as_ref())?;
                asked.answer = answer.or(asked.answer.filter(|_| !has_stand_in));
                return asked.example(row, encoder, self.prompting.as_ref().expect("prompts were asked for"));
            }
            Sample::Text(text) => self.between_markers(encoder.ending_in_eos(text)?, true)?,
            Sample::Columns(row) => self.between_markers(encoder.chat_template()?.render_columns(&row)?, false)?,
            Sample::Completion { prompt, answer } => Texts::of_completion(encoder, &prompt, answer, true)?
                .widened_if(self.completion_only_loss == Some(false)),
            Sample::Chat(conversation) => {
                // As in TRL, a prompt with its completion goes by the one key, and a whole chat by the other.
                let key =
                    if conversation.column.is_none() { self.completion_only_loss } else { self.assistant_only_loss };
                let is_whole = key == Some(false) && self.assistant_only_loss != Some(true) && self.markers.is_none();
                Texts::of_chat(encoder, conversation, self.markers.as_ref())?.widened_if(is_whole)
            }
        };
        self.fit(texts.encode(encoder, encoder.length.limit())?, encoder.length.width, || texts.measure(encoder))
    }

    fn preferences(&self, answers: Answers, samples: Vec<(Sample, bool)>) -> Result<Kept> {
        let mut all = Kept::default();
        for (sample, is_preferred) in samples {
            let Kept { mut examples, is_truncated } = self.examples(sample)?;
            if examples.iter().flat_map(Example::sequences).count() > 1 {
                return Err(Cause::AnswerInParts.because("an answer takes several sequences"));
            }
            examples[0].verdict = if is_preferred { Verdict::Good } else { Verdict::Bad };
            all.examples.extend(examples);
            all.is_truncated |= is_truncated;
        }
        if answers == Answers::Paired {
            all.examples = vec![Example::packed(all.examples)];
            all.examples[0].verdict = Verdict::Pair;
        }
        Ok(all)
    }

    /// Refuses keys that promise that only answers are learned.
    pub fn check_learned_whole(&self) -> Result<()> {
        let keys =
            [("assistant_only_loss", self.assistant_only_loss), ("completion_only_loss", self.completion_only_loss)];
        if let Some((key, _)) = keys.iter().find(|(_, value)| *value == Some(true)) {
            refuse!(
                "`{key}` is true, and this data has no answers marked in it, so all of it would be learned; give chats, \
                 prompts with completions or a `response_template`, or remove the key"
            );
        }
        Ok(())
    }

    /// Without markers, all of the text is learned.
    fn between_markers(&self, text: String, adds_special_tokens: bool) -> Result<Texts> {
        let stops = self.encoder.stop_texts();
        let ranges = match &self.markers {
            Some(markers) => responses(markers, &text, &stops)?,
            None if self.learns_whole_text => {
                self.check_learned_whole().map(|()| std::iter::once(0..text.len()).collect())?
            }
            None => refuse!(
                "the text has no `response_template` to say where the part to learn starts; give one, or set \
                 `packing: true` to learn all of the text"
            ),
        };
        if ranges.iter().all(|range| is_blank(&text[range.clone()], &stops)) {
            return Err(Cause::EmptyAnswer.because("the text to learn is empty"));
        }
        Ok(Texts { targets: vec![Targets { text, ranges, ..Targets::default() }], adds_special_tokens })
    }

    fn fit(&self, sequences: Vec<Labelled>, room: usize, measure: impl FnOnce() -> Result<Measured>) -> Result<Kept> {
        for Labelled { ids, labels } in &sequences {
            ids.iter().try_for_each(|&id| self.encoder.check_id("token id", id))?;
            let mut labels = labels.iter().filter(|&&label| label != i64::from(IGNORED));
            labels.try_for_each(|&label| self.encoder.check_id("label", label))?;
        }
        self.encoder.length.fit(sequences, room, measure)
    }
}

impl Texts {
    pub fn of_completion(encoder: &Encoder, prompt: &str, answer: String, adds_eos: bool) -> Result<Self> {
        if is_blank(&answer, &[encoder.eos()?]) {
            return Err(Cause::EmptyAnswer.because("the answer is empty"));
        }
        let answer = if adds_eos { encoder.ending_in_eos(answer)? } else { answer };
        Ok(Self { targets: vec![Targets::from(prompt.len(), [prompt, &answer].concat())], adds_special_tokens: true })
    }

    pub fn of_chat(encoder: &Encoder, conversation: Conversation, markers: Option<&Markers>) -> Result<Self> {
        Ok(Self {
            targets: encoder.chat_template()?.targets(conversation, markers, encoder.trains_adapter)?,
            adds_special_tokens: false,
        })
    }

    /// The last text, with all of it as targets. Any earlier ones are the starts of the same chat.
    fn widened_if(mut self, is_whole: bool) -> Self {
        if let Some(last) = self.targets.pop_if(|_| is_whole) {
            self.targets = vec![Targets { ranges: std::iter::once(0..last.text.len()).collect(), ..last }];
        }
        self
    }

    /// Of each text, all of the tokens or more than `needed`.
    pub fn encode(&self, encoder: &Encoder, needed: usize) -> Result<Vec<Labelled>> {
        let encode = |targets: &Targets| {
            Ok(targets.label(&encoder.tokenizer()?.encode_with_offsets(
                &targets.text,
                self.adds_special_tokens,
                needed,
            )?))
        };
        self.targets.iter().map(encode).collect()
    }

    /// The tokens of the longest text.
    fn measure(&self, encoder: &Encoder) -> Result<Measured> {
        let most = MEASURED_TOKENS.max(encoder.length.limit());
        let longest = self.targets.iter().map(|targets| &targets.text).max_by_key(|text| text.len());
        let text = longest.map_or("", String::as_str);
        let tokens = encoder.tokenizer()?.encode_with_offsets(text, self.adds_special_tokens, most)?.ids.len();
        Ok(Measured { tokens, is_exact: tokens <= most })
    }
}

/// Whether `text` has nothing but whitespace and `stops`.
fn is_blank(text: &str, stops: &[&str]) -> bool {
    let mut rest = text.trim();
    while let Some(after) = stops.iter().filter(|stop| !stop.is_empty()).find_map(|stop| rest.strip_prefix(stop)) {
        rest = after.trim_start();
    }
    rest.is_empty()
}
