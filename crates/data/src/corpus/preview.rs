//! Shows examples as the model will see them, with the targets marked.

use std::fmt::Write;

use anyhow::Result;
use flashover_files::printable_lines;

use super::prepare::PreparedData;
use crate::encode::tokenizer::Tokenizer;
use crate::example::{Example, IGNORED, Sequence, Verdict};

/// A longer stretch of targets or of context loses its middle.
const LONGEST_STRETCH: usize = 600;

impl PreparedData {
    /// The first `count` sequences of the training data, or else of the validation data, with targets between `⟦` and
    /// `⟧`: as text, or as ids without a tokenizer.
    pub fn preview(&self, count: usize, tokenizer: Option<&Tokenizer>) -> Result<String> {
        let training = self.training.as_ref().map(|training| training.in_order());
        let examples = training.or_else(|| Some(self.validation.first()?.in_order())).into_iter().flatten();
        let examples = examples.take(count).collect::<Result<Vec<_>>>()?;
        let mut text = String::new();
        if let Some(tokenizer) = tokenizer.filter(|_| examples.first().is_some_and(|it| it.prompt.is_some())) {
            for (number, (ids, prompt)) in (1..).zip(examples.iter().filter_map(Example::prompt)) {
                let shown = |text: &str| printable_lines(&shortened(text, LONGEST_STRETCH)).to_string();
                writeln!(text, "Prompt {number}: {} tokens\n{}", ids.len(), shown(&tokenizer.decode(ids, false)?))?;
                writeln!(text, "Its row's answer: {}\n", shown(prompt.answer.as_deref().unwrap_or("none")))?;
            }
            return Ok(text);
        }
        let count = count + usize::from(examples.first().is_some_and(|it| it.verdict == Verdict::Pair)) * (count % 2);
        for (number, sequence) in (1..=count).zip(examples.iter().flat_map(|example| example.sequences())) {
            let targets = sequence.labels.iter().filter(|&&label| label != IGNORED).count();
            let verdict = sequence.is_preferred.map_or("", |it| if it { ", chosen" } else { ", rejected" });
            writeln!(
                text,
                "Example {number}{verdict}: {} tokens, {targets} targets (between ⟦ and ⟧)",
                sequence.ids.len()
            )?;
            writeln!(text, "{}\n", printable_lines(&marked(sequence, tokenizer, LONGEST_STRETCH)?))?;
        }
        Ok(text)
    }
}

pub(crate) fn marked(sequence: Sequence, tokenizer: Option<&Tokenizer>, longest_stretch: usize) -> Result<String> {
    let decode = |ids: &[u32]| match tokenizer {
        Some(tokenizer) => tokenizer.decode(ids, false),
        None => Ok(ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")),
    };
    // A target shows as what the model is to predict there.
    let shown = |(&id, &label): (&u32, &i32)| label.try_into().unwrap_or(id);
    let ids: Vec<u32> = sequence.ids.iter().zip(sequence.labels).map(shown).collect();
    let (mut text, mut start) = (String::new(), 0);
    for labels in sequence.labels.chunk_by(|one, next| (*one == IGNORED) == (*next == IGNORED)) {
        let end = start + labels.len();
        // Decoded after the token before it, since a decoder may drop the space at the start of a text.
        let context = start.saturating_sub(1);
        let with_context = decode(&ids[context..end])?;
        let stretch = match with_context.strip_prefix(&decode(&ids[context..start])?) {
            Some(stretch) => shortened(stretch, longest_stretch),
            None => shortened(&decode(&ids[start..end])?, longest_stretch),
        };
        text += &if labels[0] == IGNORED { stretch } else { format!("⟦{stretch}⟧") };
        start = end;
    }
    Ok(text)
}

fn shortened(text: &str, longest: usize) -> String {
    if text.len() <= longest {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(longest / 2), text.floor_char_boundary(text.len() - longest / 2));
    format!("{} […] {}", &text[..head], &text[tail..])
}
