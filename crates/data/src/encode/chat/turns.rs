//! Turns a chat into texts with targets, so that each answer is learned whole, after all of its prompt.
//!
//! Mostly that is one text, as transformers renders it. But a template may drop the reasoning of earlier turns, or move
//! the system prompt to the last question, or start a past turn otherwise than the one to be generated. Such a turn
//! gets a text of its own: the chat as far as it.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::closing::{Closing, Closings, Stop, shared_start};
use super::dialect::END_THINK;
use super::script::{Layout, Script, left_out};
use crate::encode::masking::{Targets, responses};
use crate::forms::{Markers, Message, Role};
use crate::unusable::Cause;

/// The texts of one chat may grow with the square of its turns; this bounds the work.
const MAX_RENDERED_BYTES: usize = 256 << 20;

pub(super) struct Turns<'a> {
    pub script: &'a Script<'a>,
    pub closings: &'a Closings,
    /// The tokenizer's and the model's own stop tokens. The first is EOS.
    pub eos: &'a [Stop],
    pub markers: Option<&'a Markers>,
    /// Whether only those will stop the tuned model, as servers read an adapter's stop tokens from its base.
    pub keeps_eos: bool,
}

/// What is known of the prompts that the model is served with, so that few need to be rendered.
#[derive(Default)]
struct Served {
    /// For each stretch of the template's own text before a turn, what the prompt has in its place.
    openings: HashMap<String, String>,
    /// For a turn, the earlier messages that its prompt does not have whole.
    incomplete: HashMap<usize, Vec<usize>>,
}

impl Turns<'_> {
    /// In the order of their last turns.
    pub fn texts(&self) -> Result<Vec<Targets>> {
        let (script, mut pending) = (self.script, self.learned()?);
        let (mut texts, mut rendered_bytes, mut served) = (Vec::new(), 0, Served::default());
        // Where no token ends a turn, EOS does, so the text must end with one.
        let stop = self.closings.answer.as_ref().and_then(|closing| closing.stop.as_ref());
        let mut keeps_rest = stop.map_or(self.markers.is_some(), |stop| !self.keeps_eos || self.eos.contains(stop));
        while let Some(&last) = pending.last() {
            let count = if std::mem::take(&mut keeps_rest) { script.messages.len() } else { last + 1 };
            let layout = script.lay_out(count, false)?;
            rendered_bytes += layout.text.len();
            if rendered_bytes > MAX_RENDERED_BYTES {
                let detail = "the chat template needs a text for each answer, and they come to over 256 MiB";
                return Err(Cause::LongerThanModel.because(detail));
            }
            let mut turns = Vec::new();
            for &number in &pending {
                if let Ok(extent) = script.whole_in(&layout, number)
                    && self.follows_its_prompt(&layout, number, extent.start, &mut served)?
                {
                    turns.push((number, extent));
                }
            }
            if turns.last().is_some_and(|(number, _)| *number == last) {
                pending.retain(|number| turns.binary_search_by_key(number, |turn| turn.0).is_err());
                texts.push(self.together(layout, &turns, count, &mut served)?);
            } else if count == last + 1 {
                pending.pop();
                texts.push(self.after_its_prompt(layout, last)?);
            }
        }
        texts.reverse();
        Ok(texts)
    }

    fn learned(&self) -> Result<Vec<usize>> {
        let messages = self.script.messages;
        let mut learned: Vec<_> = (0..messages.len()).filter(|&number| messages[number].is_learned).collect();
        if self.markers.is_some_and(|markers| markers.instruction.is_none()) {
            learned.drain(..learned.len().saturating_sub(1));
        }
        if let Some(number) = learned.iter().find(|&&number| !self.script.says_anything(number)) {
            return Err(Cause::EmptyAnswer.because(format!("the answer in message {} is empty", number + 1)));
        } else if let Some(number) = learned.iter().find(|&&number| holds_results(&messages[number])) {
            return Err(Cause::ResultInAnswer.because(format!("message {} has `tool_responses`", number + 1)));
        } else if learned.is_empty() {
            let roles: Vec<_> = messages.iter().take(6).map(|it| format!("`{:.40}`", it.role.name())).collect();
            let detail = format!("no message of the assistant is to be learned; the roles are [{}]", roles.join(", "));
            return Err(Cause::NoTargets.because(detail));
        }
        Ok(learned)
    }

    /// Whether what `layout` has before byte `at`, where message `number` starts, is the prompt for that message.
    fn follows_its_prompt(&self, layout: &Layout, number: usize, at: usize, served: &mut Served) -> Result<bool> {
        if self.script.missing_from_prompt(layout, number, at).is_some() {
            return Ok(false);
        }
        // Markers say themselves where a turn starts.
        if self.markers.is_none() {
            let gap = layout.end_before(at)..at;
            let opening = self.opening_for(&layout.text, gap.clone(), number, served)?;
            if self.closings.reasoning.bridge(opening, &layout.text[gap], self.script.has_reasoning(number)).is_some() {
                return Ok(false);
            }
        }
        // gpt-oss drops the reasoning before a call once the answer is there, but writes that answer with it in view.
        let incomplete = layout.incomplete(number);
        if !incomplete.is_empty() && !served.incomplete.contains_key(&number) {
            served.incomplete.insert(number, self.script.lay_out(number, true)?.incomplete(number));
        }
        Ok(incomplete.iter().all(|earlier| served.incomplete[&number].binary_search(earlier).is_ok()))
    }

    /// `turns` are messages that `layout`, which is of `count` messages, has whole, and where their texts lie.
    fn together(
        &self,
        layout: Layout,
        turns: &[(usize, Range<usize>)],
        count: usize,
        prompts: &mut Served,
    ) -> Result<Targets> {
        let marked = self.markers.map(|markers| responses(markers, &layout.text, &[])).transpose()?;
        let given = marked.as_deref().unwrap_or(&layout.generations);
        let mut targets = Targets::default();
        for (number, extent) in turns {
            let (before, next) = (layout.end_before(extent.start), layout.start_after(extent.end));
            let after = &layout.text[extent.end..next];
            let end = extent.end
                + if number + 1 == count {
                    after.len()
                } else {
                    self.closing_in(&layout.text, extent.end..next, *number)?
                };
            let stop = self.stop_in(&layout.text[extent.end..end]).map(|length| extent.end + length);

            let is_before_question = self.script.messages.get(number + 1).is_some_and(|next| next.role == Role::User);
            let limit = if is_before_question { next } else { end };
            let own = &given[given.partition_point(|span| span.end <= extent.start)..];
            let own = &own[..own.partition_point(|span| span.start < extent.end)];
            // A span that is given may run on from the turn before, or into the next, or leave out the reasoning or
            // the stop token.
            let start = match own
                .first()
                .filter(|span| span.start >= before && (marked.is_some() || span.start <= extent.start))
            {
                Some(span) => span.start,
                None => {
                    let opening = self.opening_for(&layout.text, before..extent.start, *number, prompts)?;
                    before + shared_start(&layout.text[before..extent.start], opening)
                }
            };
            let given_end = own.last().map(|span| span.end).filter(|&given_end| given_end <= limit);
            let learned_end = given_end.map_or(end, |given_end| given_end.max(stop.unwrap_or(end)));
            targets.ranges.push(start..learned_end);
            // gpt-oss ends its last turn, the one that it generates, with another token than the turns before.
            let served = self.closing_of(*number).and_then(|it| it.stop.as_ref()).filter(|_| stop.is_none());
            if number + 1 < count {
                targets.replaced.extend(served.filter(|_| end > extent.end).map(|served| (end, served.id)));
                let closing = served.map_or(&layout.text[extent.end..end], |served| &served.text);
                targets.stops.extend(self.eos_after(closing).map(|eos| (learned_end, eos.id)));
            }
        }
        targets.text = layout.text;
        if let Some((number, extent)) = turns.last().filter(|(number, _)| number + 1 == count) {
            self.end_with_stop(&mut targets, *number, extent.end);
        }
        Ok(targets)
    }

    /// The prompt that the model is served with, and then message `number` as `layout`, which ends with it, has it.
    fn after_its_prompt(&self, layout: Layout, number: usize) -> Result<Targets> {
        let script = self.script;
        let (layout, extent, was_cut) = match script.whole_in(&layout, number) {
            Ok(extent) => (layout, extent, None),
            Err(what) => {
                let layout = script.lay_out_with_reasoning(number)?;
                let extent = script.whole_in(&layout, number).map_err(left_out)?;
                (layout, extent, Some(what))
            }
        };
        if number == 0 {
            return Err(left_out(script.missing_from_prompt(&layout, 0, extent.start).or(was_cut).unwrap_or_default()));
        }
        let prompt = script.lay_out(number, true)?;
        if let Some(what) = script.missing_from_prompt(&prompt, number, prompt.text.len()) {
            return Err(left_out(what));
        }

        let (tail_start, before) = (prompt.end_before(prompt.text.len()), layout.end_before(extent.start));
        let (opening, gap) = (&prompt.text[tail_start..], &layout.text[before..extent.start]);
        let shared = shared_start(opening, gap);
        let bridge = self.closings.reasoning.bridge(opening, gap, script.has_reasoning(number));
        let (mut text, mut answer) = (prompt.text.clone(), &layout.text[before + shared..]);
        if bridge.is_some() {
            answer = &layout.text[extent.start..];
        } else if opening[shared..].trim().is_empty() {
            answer = if text.ends_with('\n') { answer.trim_start() } else { answer };
        } else {
            text.truncate(tail_start + shared);
        }
        let start = text.len();
        text.extend([bridge.as_deref().unwrap_or_default(), answer]);
        // A template that closes the reasoning itself has no place for the row's.
        if let Some(what) = was_cut.filter(|_| text[tail_start..].matches(END_THINK).count() != 1) {
            return Err(left_out(what));
        }
        let last_text_end = text.len() - (layout.text.len() - extent.end);
        let mut targets = Targets::from(start, text);
        self.end_with_stop(&mut targets, number, last_text_end);
        Ok(targets)
    }

    /// What the prompt has in place of `gap`, the template's own text before message `number`.
    fn opening_for<'t>(
        &self,
        text: &'t str,
        gap: Range<usize>,
        number: usize,
        served: &'t mut Served,
    ) -> Result<&'t str> {
        let (head, gap) = (&text[..gap.start], &text[gap]);
        // Templates cannot render an empty chat, so a first message starts where its text does.
        if number == 0 || (!self.script.has_options && self.closings.opening.as_deref() == Some(gap)) {
            return Ok(gap);
        } else if !served.openings.contains_key(gap) {
            served.openings.insert(gap.into(), self.script.tail(number, true, head)?);
        }
        Ok(&served.openings[gap])
    }

    /// How much of `gap`, the template's own text after message `number`, belongs to that message.
    fn closing_in(&self, text: &str, gap: Range<usize>, number: usize) -> Result<usize> {
        let (head, gap) = (&text[..gap.start], &text[gap]);
        let known = self.closing_of(number).and_then(|Closing { text, .. }| Some(gap.find(text)? + text.len()));
        known.map_or_else(|| Ok(shared_start(gap, &self.script.tail(number + 1, false, head)?)), Ok)
    }

    fn closing_of(&self, number: usize) -> Option<&Closing> {
        if self.script.messages[number].calls.is_empty() { &self.closings.answer } else { &self.closings.call }.as_ref()
    }

    /// Where the first stop token in `text` ends.
    fn stop_in(&self, text: &str) -> Option<usize> {
        self.closings.stops().chain(self.eos).filter_map(|stop| Some(text.find(&stop.text)? + stop.text.len())).min()
    }

    /// EOS, if nothing in a turn's `closing` will stop the tuned model.
    fn eos_after(&self, closing: &str) -> Option<&Stop> {
        let has_eos = self.eos.iter().any(|eos| closing.contains(&eos.text));
        self.eos.first().filter(|_| !has_eos && (self.keeps_eos || self.stop_in(closing).is_none()))
    }

    /// For a text that ends with message `number`, whose own words end at byte `at`.
    fn end_with_stop(&self, targets: &mut Targets, number: usize, at: usize) {
        let (own, length) = (self.closing_of(number).and_then(|closing| closing.stop.as_ref()), targets.text.len());
        if let Some(stop) = own.filter(|_| self.stop_in(&targets.text[at..]).is_none()) {
            targets.text += &stop.text;
        }
        if let Some(eos) = self.eos_after(&targets.text[at..]) {
            targets.text += &eos.text;
        }
        if let Some(range) = targets.ranges.last_mut().filter(|_| targets.text.len() > length) {
            range.end = targets.text.len();
        }
    }
}

/// Gemma's own form has a tool's results in the message that calls it, where they would be learned.
fn holds_results(message: &Message) -> bool {
    message
        .others
        .get("tool_responses")
        .and_then(|results| results.as_array())
        .is_some_and(|results| !results.is_empty())
}
