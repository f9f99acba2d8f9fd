//! A conversation made ready for one template, and where its renderings put each message.

use std::ops::Range;

use anyhow::Result;
use minijinja::Value;
use minijinja::value::Serde;

use super::dialect::{Dialect, END_THINK, Part};
use super::marks::{Unmarked, disguised, marked};
use super::render::{Renderer, Template};
use super::surroundings::mark_surroundings;
use crate::forms::{Conversation, Message, Role, as_function};
use crate::unusable::Cause;

pub(super) struct Script<'a> {
    pub messages: &'a [Message],
    /// Whether the template gets any variable beside the chat, its tools and its documents.
    pub has_options: bool,
    dialect: &'a Dialect,
    renderer: Renderer<'a>,
    /// With marks in the tools and documents, if there are any.
    marked_renderer: Option<Renderer<'a>>,
    plain: Vec<Value>,
    marked: Vec<Value>,
    /// Each marked text's message and kind, in the order of the messages.
    pieces: Vec<Piece>,
    /// What to call each marked text of the tools and documents. Their marks are numbered before the messages'.
    surroundings: Vec<&'static str>,
}

#[derive(Clone, Copy)]
struct Piece {
    message: usize,
    part: Part,
}

/// The first messages of a script, rendered.
pub(super) struct Layout {
    pub text: String,
    pub generations: Vec<Range<usize>>,
    /// For each message, from its first printed text to its last.
    extents: Vec<Option<Range<usize>>>,
    /// For each message, a kind of its text that was not printed.
    losses: Vec<Option<Part>>,
    /// For each message and then the end, the last to be printed of what a prompt before it must hold.
    prompts: Vec<Need>,
    /// Of all printed texts, ascending.
    starts: Vec<usize>,
    ends: Vec<usize>,
}

/// Something that a prompt must hold, and where it ends: nowhere, if it was not printed.
#[derive(Clone, Copy)]
struct Need {
    end: usize,
    what: Result<Piece, &'static str>,
}

const NOWHERE: usize = usize::MAX;

impl<'a> Script<'a> {
    pub fn new(
        template: &'a Template,
        dialect: &'a Dialect,
        conversation: &'a Conversation,
        wraps_tools: bool,
    ) -> Self {
        let Conversation { messages, tools, documents, .. } = conversation;
        let mut variables = serde_json::Map::new();
        if !tools.is_empty() {
            let tools = tools.iter().map(|tool| if wraps_tools { as_function(tool) } else { tool.clone() });
            variables.insert("tools".into(), tools.collect());
        }
        if !documents.is_empty() {
            variables.insert("documents".into(), documents.clone().into());
        }
        let has_reasoning = |message: &Message| message.reasoning.is_some() || message.text().contains(END_THINK);
        if let Some(switch) = dialect.reasoning.switch.filter(|_| messages.iter().any(has_reasoning)) {
            variables.insert(switch.into(), true.into());
        }
        variables.extend(conversation.variables.clone());
        let has_options = variables.keys().any(|key| key != "tools" && key != "documents");

        let renderer_of = |variables: &_| template.renderer(variables, dialect.row_column.as_deref());
        let (renderer, surroundings) = (renderer_of(&variables), mark_surroundings(&mut variables, messages));
        let mut script = Self {
            messages,
            has_options,
            dialect,
            renderer,
            marked_renderer: (!surroundings.is_empty()).then(|| renderer_of(&variables)),
            plain: Vec::new(),
            marked: Vec::new(),
            pieces: Vec::new(),
            surroundings,
        };
        for number in 0..messages.len() {
            let (plain, marked, pieces) = script.write(number, END_THINK);
            script.plain.push(plain);
            script.marked.push(marked);
            script.pieces.extend(pieces);
        }
        script
    }

    /// Message `number` without and with marks, and the pieces that they stand for.
    fn write(&self, number: usize, end_think: &str) -> (Value, Value, Vec<Piece>) {
        let (message, first, mut pieces) = (&self.messages[number], self.pieces_before(number), Vec::new());
        let plain = self.dialect.write(message, number, end_think, &mut |_, text| text.into());
        let marked = self.dialect.write(message, number, end_think, &mut |part, text| {
            pieces.push(Piece { message: number, part });
            marked(text, self.surroundings.len() + first + pieces.len() - 1)
        });
        (Value::from(Serde(plain)), Value::from(Serde(marked)), pieces)
    }

    fn pieces_before(&self, message: usize) -> usize {
        self.pieces.partition_point(|piece| piece.message < message)
    }

    fn pieces_of(&self, message: usize) -> &[Piece] {
        &self.pieces[self.pieces_before(message)..self.pieces_before(message + 1)]
    }

    /// Whether message `number` has any text or call.
    pub fn says_anything(&self, number: usize) -> bool {
        self.pieces_of(number).iter().any(|piece| piece.part != Part::Reasoning)
    }

    pub fn has_reasoning(&self, number: usize) -> bool {
        self.pieces_of(number).iter().any(|piece| piece.part == Part::Reasoning)
    }

    pub fn text(&self, add_generation_prompt: bool) -> Result<String> {
        Ok(self.renderer.render(&self.plain, add_generation_prompt)?.text)
    }

    /// What follows the last text of the first `count` messages. `head` is what comes before, if another rendering has
    /// shown that, which mostly saves one with marks.
    pub fn tail(&self, count: usize, add_generation_prompt: bool, head: &str) -> Result<String> {
        let mut text = self.renderer.render(&self.plain[..count], add_generation_prompt)?.text;
        if !head.is_empty() && text.starts_with(head) {
            return Ok(text.split_off(head.len()));
        }
        let mut layout = self.layout(text, Vec::new(), &self.marked[..count], add_generation_prompt)?;
        Ok(layout.text.split_off(layout.end_before(layout.text.len())))
    }

    pub fn lay_out(&self, count: usize, add_generation_prompt: bool) -> Result<Layout> {
        let plain = self.renderer.render(&self.plain[..count], add_generation_prompt)?;
        self.layout(plain.text, plain.generations, &self.marked[..count], add_generation_prompt)
    }

    /// The messages through `last`, whose reasoning is hidden from a template that would cut it at the closing tag.
    pub fn lay_out_with_reasoning(&self, last: usize) -> Result<Layout> {
        let (own_plain, own_marked, _) = self.write(last, &disguised(END_THINK));
        let plain = self.renderer.render(&[&self.plain[..last], &[own_plain]].concat(), false)?;
        self.layout(
            Unmarked::new(&plain.text, 0).text,
            Vec::new(),
            &[&self.marked[..last], &[own_marked]].concat(),
            false,
        )
    }

    fn layout(&self, text: String, generations: Vec<Range<usize>>, marked: &[Value], prompts: bool) -> Result<Layout> {
        let count = marked.len();
        let rendering = self.marked_renderer.as_ref().unwrap_or(&self.renderer).render(marked, prompts)?;
        let unmarked = Unmarked::new(&rendering.text, self.surroundings.len() + self.pieces_before(count));
        let lost = || Cause::LostInTemplate.because("the chat template rewrites the messages beyond recognition");
        let places = unmarked.onto(&text).ok_or_else(lost)?.places();
        let (of_surroundings, places) = places.split_at(self.surroundings.len());

        let (mut extents, mut losses): (Vec<Option<Range<usize>>>, _) = (vec![None; count], vec![None; count]);
        let end_of = |place: &Option<Range<usize>>| place.as_ref().map_or(NOWHERE, |place| place.end);
        let needs = of_surroundings.iter().zip(&self.surroundings);
        let latest = needs.map(|(place, &what)| Need { end: end_of(place), what: Err(what) }).max_by_key(|it| it.end);
        let mut prompts = vec![latest.unwrap_or(Need { end: 0, what: Err("nothing") }); count + 1];
        for (&piece @ Piece { message, part }, place) in self.pieces.iter().zip(places) {
            match (place, &mut extents[message]) {
                (None, _) => losses[message] = losses[message].or(Some(part)),
                (Some(place), Some(extent)) => *extent = extent.start.min(place.start)..extent.end.max(place.end),
                (Some(place), extent) => *extent = Some(place.clone()),
            }
            let end = end_of(place);
            if self.is_in_later_prompts(piece) && end > prompts[message + 1].end {
                prompts[message + 1] = Need { end, what: Ok(piece) };
            }
        }
        for message in 0..count {
            if prompts[message].end >= prompts[message + 1].end {
                prompts[message + 1] = prompts[message];
            }
        }
        let mut starts: Vec<_> = places.iter().flatten().map(|place| place.start).collect();
        let mut ends: Vec<_> = places.iter().flatten().map(|place| place.end).collect();
        starts.sort_unstable();
        ends.sort_unstable();
        Ok(Layout { text, generations, extents, losses, prompts, starts, ends })
    }

    /// Models may be served without the reasoning of their earlier turns, of which a remark beside a call may be part.
    fn is_in_later_prompts(&self, Piece { message, part }: Piece) -> bool {
        let Message { role, calls, .. } = &self.messages[message];
        *role != Role::Assistant || part == Part::Call || (part == Part::Content && calls.is_empty())
    }

    /// What `layout` lacks, before byte `at`, of the prompt for message `number`.
    pub fn missing_from_prompt(&self, layout: &Layout, number: usize, at: usize) -> Option<String> {
        let Need { end, what } = layout.prompts[number];
        (end > at).then(|| what.map_or_else(Into::into, |piece| self.describe(piece)))
    }

    /// What `layout` lacks of any message, or of the tools and documents.
    pub fn missing_from(&self, layout: &Layout) -> Option<String> {
        let lost = (0..).zip(&layout.losses).find_map(|(message, part)| Some(Piece { message, part: (*part)? }));
        lost.map(|piece| self.describe(piece)).or_else(|| self.missing_from_prompt(layout, 0, layout.text.len()))
    }

    /// Where `layout` has all of message `number`, with no other's text inside it, or else what it lacks.
    pub fn whole_in(&self, layout: &Layout, number: usize) -> Result<Range<usize>, String> {
        let lacking = |part| self.describe(Piece { message: number, part });
        let extent = match (layout.losses[number], &layout.extents[number]) {
            (None, Some(extent)) => extent.clone(),
            (part, _) => return Err(lacking(part.unwrap_or(Part::Content))),
        };
        // Gemma 4 prints a tool's result between the call and the text beside it.
        let texts_before = |at| layout.starts.partition_point(|&start| start < at);
        if texts_before(extent.end) - texts_before(extent.start) > self.pieces_of(number).len() {
            return Err(format!("a turn of its own for message {}, inside which it prints another", number + 1));
        }
        // Only text can be marked, so an argument that is a number is known by its name.
        let around = &layout.text[layout.end_before(extent.start)..layout.start_after(extent.end)];
        let mut names = self.messages[number].calls.iter().flat_map(|call| call.arguments.keys());
        if names.all(|name| around.contains(unescapable(name))) { Ok(extent) } else { Err(lacking(Part::Call)) }
    }

    fn describe(&self, Piece { message, part }: Piece) -> String {
        let what = match part {
            Part::Content => "text",
            Part::Reasoning => "reasoning",
            Part::Call => "`tool_calls`",
        };
        format!("the {what} of message {} (`{}`)", message + 1, self.messages[message].role.name())
    }
}

impl Layout {
    /// The end of the last printed text that lies before byte `at`.
    pub fn end_before(&self, at: usize) -> usize {
        self.ends[..self.ends.partition_point(|&end| end <= at)].last().copied().unwrap_or(0)
    }

    /// The start of the first that lies after it.
    pub fn start_after(&self, at: usize) -> usize {
        self.starts.get(self.starts.partition_point(|&start| start < at)).copied().unwrap_or(self.text.len())
    }

    /// Whether every text of every message was printed.
    pub fn is_complete(&self) -> bool {
        self.losses.iter().all(Option::is_none) && self.prompts.iter().all(|need| need.end != NOWHERE)
    }

    /// Those of the first `count` messages of which some text was not printed.
    pub fn incomplete(&self, count: usize) -> Vec<usize> {
        (0..count).filter(|&number| self.losses[number].is_some()).collect()
    }

    /// The template's own text between the texts of message `number` and the next.
    pub fn gap_after(&self, number: usize) -> Option<&str> {
        let end = self.extents[number].as_ref()?.end;
        Some(&self.text[end..self.start_after(end)])
    }
}

pub(super) fn left_out(what: String) -> anyhow::Error {
    Cause::LostInTemplate.because(format!("the chat template leaves out {what}"))
}

/// The first word of `text` that no template would escape or respell.
fn unescapable(text: &str) -> &str {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').find(|it| !it.is_empty()).unwrap_or("")
}
