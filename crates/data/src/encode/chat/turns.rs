//! Finds the assistant's turns in a rendered chat when the template does not mark them.
//!
//! A turn starts where the chat before it, rendered with the generation prompt, ends, and it ends where the chat up to
//! it does. With most templates those renderings are prefixes of the whole. Others rewrite earlier turns: Qwen3's drops
//! old reasoning, and Mistral's moves the system prompt to the last question. There a probe is put at the end of a
//! message, and only what follows the probe is compared.

use std::ops::Range;

use anyhow::Result;
use flashover_files::mistake;
use minijinja::Value;

use super::Renderer;

const PROBE: &str = "\u{FDD0}probe\u{FDD1}";

pub(super) struct TurnFinder<'a> {
    pub renderer: &'a Renderer<'a>,
    pub messages: &'a [Value],
    /// All of `messages`, rendered.
    pub whole: &'a str,
}

impl TurnFinder<'_> {
    /// The bytes of `whole` that the assistant writes in message `index`, its end-of-turn token included.
    pub fn turn(&self, index: usize) -> Result<Range<usize>> {
        let lost = || {
            let number = index + 1;
            mistake!(
                "cannot tell where the chat template puts message {number}; mark the assistant's text in it with \
                 {{% generation %}}, or give `instruction_template` and `response_template`"
            )
        };
        let (before, start) = if index == 0 {
            // Templates cannot render an empty chat, so the turn starts where its text does.
            let start = shared_prefix(self.whole, &self.render(&self.probed(0, false), false)?);
            (self.whole[..start].to_string(), start)
        } else {
            let before = self.render(&self.messages[..index], true)?;
            let start = if self.whole.starts_with(&before) { Some(before.len()) } else { self.end_of(index, true)? };
            (before, start.ok_or_else(lost)?)
        };
        if index + 1 == self.messages.len() {
            return Ok(start..self.whole.len());
        }
        let through = self.render(&self.messages[..=index], false)?;
        let end = match through.strip_prefix(&before).filter(|turn| self.whole[start..].starts_with(turn)) {
            Some(turn) => start + turn.len(),
            None if self.whole.starts_with(&through) => through.len(),
            None => self.end_of(index + 1, false)?.ok_or_else(lost)?,
        };
        Ok(start..end)
    }

    /// Where in `whole` the first `count` messages end, with the generation prompt if asked.
    fn end_of(&self, count: usize, add_generation_prompt: bool) -> Result<Option<usize>> {
        let probed = self.probed(count - 1, true);
        let (part, all) = (self.render(&probed[..count], add_generation_prompt)?, self.render(&probed, false)?);
        let (Some((_, closing)), Some((_, after))) = (part.rsplit_once(PROBE), all.rsplit_once(PROBE)) else {
            return Ok(None);
        };
        // Counted from the end, since the probe changes what a template trims from the text before it.
        Ok(self.whole.strip_suffix(&after[shared_prefix(closing, after)..]).map(str::len))
    }

    /// The messages, with the probe after the text of one of them, or in place of it.
    fn probed(&self, index: usize, keep_text: bool) -> Vec<Value> {
        let message = &self.messages[index];
        let content = message.get_attr("content").unwrap_or_default();
        let content = match (content.as_str(), content.try_iter()) {
            (Some(text), _) if keep_text => Value::from(format!("{text}{PROBE}")),
            (None, Ok(parts)) if keep_text && content.is_true() => {
                parts.chain([Value::from_pairs([("type", "text"), ("text", PROBE)])]).collect::<Vec<_>>().into()
            }
            _ => Value::from(PROBE),
        };
        let fields = message.as_object().and_then(|fields| fields.try_iter_pairs()).into_iter().flatten();
        let mut messages = self.messages.to_vec();
        messages[index] = Value::from_pairs(fields.chain([(Value::from("content"), content)]));
        messages
    }

    fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        Ok(self.renderer.render(messages, add_generation_prompt)?.text)
    }
}

/// The length in bytes of the characters with which both texts start.
fn shared_prefix(one: &str, other: &str) -> usize {
    one.floor_char_boundary(one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count())
}
