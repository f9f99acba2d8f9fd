//! Chats through a tokenizer's template, with the assistant's turns as targets and nothing of the row lost.
//!
//! `probe` finds the `dialect` that a template reads, `closing` how it ends a turn and `opening` how it starts one. A
//! `script` renders a chat with `marks` around its texts, and from where they land `turns` tells the targets.

mod closing;
mod dialect;
mod marks;
mod opening;
mod probe;
mod render;
mod script;
mod surroundings;
mod turns;

use std::sync::OnceLock;

use anyhow::Result;
use flashover_files::{Blame, refuse};
use minijinja::Value;
use minijinja::value::Serde;

use self::closing::Closings;
pub(crate) use self::closing::Stop;
use self::dialect::{CallLimit, Dialect};
use self::probe::{Probe, exchanges};
use self::render::Template;
#[cfg(test)]
pub(crate) use self::render::renderings_on_this_thread;
use self::script::{Layout, Script, left_out};
use self::turns::Turns;
use super::masking::Targets;
use super::tokenizer::Tokenizer;
use crate::forms::{Content, Conversation, Markers, Message, Role};
use crate::jinja::Globals;
use crate::settings::TemplateDate;
use crate::source::row::Row;
use crate::unusable::{Cause, Unusable};

/// A tokenizer's chat templates, compiled.
pub(crate) struct ChatTemplate {
    default: Studied,
    /// For chats with tools, if the tokenizer has a template apart for them.
    tool_use: Option<Studied>,
    tokenizer: Tokenizer,
    eos: Vec<Stop>,
}

/// A template, and what probing it showed, once there is a chat for it.
struct Studied {
    template: Template,
    habits: OnceLock<(Dialect, Closings)>,
}

impl ChatTemplate {
    pub fn new(tokenizer: &Tokenizer, date: TemplateDate) -> Result<Self> {
        let globals = Globals { tokens: tokenizer.named_tokens().clone(), date };
        let compile = |key, name| {
            let template = tokenizer.chat_templates().get(key).map(|source| Template::new(name, source, &globals));
            anyhow::Ok(template.transpose()?.map(|template| Studied { template, habits: OnceLock::new() }))
        };
        let Some(default) = compile("default", "the chat template")? else {
            refuse!(
                "the tokenizer has no chat template; give one in `chat_template`, name a model that has one in \
                 `chat_template_path`, or use an instruction-tuned model"
            );
        };
        let eos = tokenizer.eos_ids().into_iter().filter_map(|id| Some(Stop { id, text: tokenizer.token_of(id)? }));
        let tool_use = compile("tool_use", "the tool_use chat template")?;
        Ok(Self { default, tool_use, tokenizer: tokenizer.clone(), eos: eos.collect() })
    }

    /// As transformers renders it, with no check.
    pub fn render(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let (template, (dialect, _)) = self.for_chat(conversation);
        Script::new(template, dialect, conversation, false).text(add_generation_prompt).users_mistake()
    }

    /// The same, for a chat that one text must hold all of.
    pub fn render_whole(&self, conversation: &Conversation) -> Result<String> {
        let (template, (dialect, _)) = self.for_chat(conversation);
        let (script, count) = (Script::new(template, dialect, conversation, false), conversation.messages.len());
        if count == 0 {
            return Ok(String::new());
        }
        let whole = |layout: Layout| script.missing_from(&layout).map_or(Ok(layout.text), |what| Err(left_out(what)));
        script.lay_out(count, false).and_then(whole).map_err(|error| blame_calls(error, dialect, conversation))
    }

    /// For a template that reads a row's columns itself.
    pub fn render_columns(&self, row: &Row) -> Result<String> {
        let renderer = self.default.template.renderer(&serde_json::Map::new(), None);
        let hint = |error: anyhow::Error| error.context(format!("no column holds a chat ({})", row.describe_columns()));
        Ok(renderer.render_value(Value::from(Serde(&row.0)), false).users_mistake().map_err(hint)?.text)
    }

    /// The texts that teach `conversation`. With `markers`, they say where the turns start and end. With
    /// `keeps_eos`, the tuned model will stop only at the tokens that it stops at now, so each turn ends with one.
    pub fn targets(
        &self,
        mut conversation: Conversation,
        markers: Option<&Markers>,
        keeps_eos: bool,
    ) -> Result<Vec<Targets>> {
        let (template, (dialect, closings)) = self.for_chat(&conversation);
        let stops: Vec<_> = closings.stops().chain(&self.eos).collect();
        conversation.messages.iter_mut().filter(|it| it.role == Role::Assistant).for_each(|it| drop_stop(it, &stops));
        let texts = |wraps_tools| {
            let script = Script::new(template, dialect, &conversation, wraps_tools);
            Turns { script: &script, closings, eos: &self.eos, markers, keeps_eos }.texts()
        };
        // Some templates read a tool's schema only in OpenAI's form.
        let has_bare_tools = conversation.tools.iter().any(|tool| tool.get("function").is_none());
        let texts = texts(false).or_else(|error| if has_bare_tools { texts(true) } else { Err(error) });
        texts.map_err(|error| blame_calls(error, dialect, &conversation))
    }

    /// The tokens that end the assistant's turns in the chats that it has been given.
    pub fn stops_in_use(&self) -> impl Iterator<Item = &Stop> {
        let studied = [&self.default].into_iter().chain(&self.tool_use);
        studied.filter_map(|studied| studied.habits.get()).flat_map(|(_, closings)| closings.stops())
    }

    /// Those that would end them.
    pub fn stops(&self) -> Vec<Stop> {
        let probe = Probe::new(&self.default.template, None);
        Closings::new(&probe, &self.tokenizer).stops().cloned().collect()
    }

    /// What ends an answer, if a chat was given and that is no single token.
    pub fn closing_without_stop(&self) -> Option<&str> {
        let closing = self.default.habits.get()?.1.answer.as_ref()?;
        closing.stop.is_none().then_some(closing.text.trim())
    }

    /// Whether it runs on a plain chat and prints none of it.
    pub fn prints_no_message(&self) -> bool {
        let probe = Probe::new(&self.default.template, None);
        let is_silent = probe.lay_out(&exchanges(1)).is_some_and(|layout| layout.start_after(0) == layout.text.len());
        is_silent && !["messages[", "messages."].iter().any(|lookup| self.default.template.source.contains(lookup))
    }

    fn for_chat(&self, conversation: &Conversation) -> (&Template, &(Dialect, Closings)) {
        let for_tools = self.tool_use.as_ref().filter(|_| !conversation.tools.is_empty());
        let Studied { template, habits } = for_tools.unwrap_or(&self.default);
        let study = || {
            let probe = Probe::new(template, conversation.column.as_deref());
            let closings = Closings::new(&probe, &self.tokenizer);
            (probe.dialect, closings)
        };
        (template, habits.get_or_init(study))
    }
}

/// `error` with its cause, if that is a chat with more calls than the template has a place for.
fn blame_calls(error: anyhow::Error, dialect: &Dialect, Conversation { messages, .. }: &Conversation) -> anyhow::Error {
    let uses_tools = messages.iter().any(|message| message.role == Role::Tool || !message.calls.is_empty());
    let several = messages.iter().position(|message| message.calls.len() > 1);
    match (error.downcast_ref::<Unusable>().map(|unusable| unusable.cause), dialect.call_limit, several) {
        (Some(Cause::RejectedByTemplate), CallLimit::Zero, _) if uses_tools => {
            Cause::LostInTemplate.because(format!("{error}; the template has no place for a tool's call"))
        }
        (Some(Cause::LostInTemplate | Cause::RejectedByTemplate), CallLimit::One, Some(number)) => {
            let (count, number) = (messages[number].calls.len(), number + 1);
            let detail =
                format!("the chat template prints only one call of a message, and message {number} has {count}");
            Cause::SeveralCalls.because(detail)
        }
        _ => error,
    }
}

/// The template ends the turn, so an answer that ends in a stop token already would have two.
fn drop_stop(message: &mut Message, stops: &[&Stop]) {
    if let Some(text) = stops.iter().find_map(|stop| message.text().trim_end().strip_suffix(&stop.text)) {
        message.content = Content::Text(text.into());
    }
}

impl Tokenizer {
    /// Whether it has a chat template.
    pub fn can_chat(&self) -> bool {
        !self.chat_templates().is_empty()
    }

    /// The ids of a chat whose `turns` are the user's and the assistant's by turns, ending where the next answer starts.
    pub fn encode_chat_prompt(&self, system_prompt: Option<&str>, turns: &[impl AsRef<str>]) -> Result<Vec<u32>> {
        let roles = [Role::User, Role::Assistant].into_iter().cycle();
        let mut conversation =
            Conversation::of(roles.zip(turns).map(|(role, it)| Message::new(role, it.as_ref())).collect());
        system_prompt.iter().for_each(|text| conversation.open_with(text));
        self.encode(&ChatTemplate::new(self, TemplateDate::now())?.render(&conversation, true)?, false)
    }

    /// The ids that end the assistant's turn: [`eos_ids`](Self::eos_ids), and those that its chat template ends one with.
    pub fn chat_stop_ids(&self) -> Result<Vec<u32>> {
        let stops = ChatTemplate::new(self, TemplateDate::now())?.stops();
        Ok(self.eos_ids().into_iter().chain(stops.into_iter().map(|stop| stop.id)).collect())
    }
}
