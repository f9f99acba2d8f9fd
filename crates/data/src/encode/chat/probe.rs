//! Finds a template's [`Dialect`] by rendering small chats, so that no template needs to be known by name.

use serde_json::{Map, Value, json};

use super::dialect::{CallDialect, CallLimit, Dialect, END_THINK, ReasoningDialect, THINK};
use super::render::Template;
use super::script::{Layout, Script};
use crate::forms::{Call, Content, Conversation, Message, Role};

const RESULT_ROLES: [Option<&str>; 4] = [None, Some("ipython"), Some("tool_response"), Some("observation")];
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const REASONING_SWITCHES: [Option<&str>; 3] = [None, Some("enable_thinking"), Some("thinking")];

pub(super) struct Probe<'a> {
    pub template: &'a Template,
    pub dialect: Dialect,
}

impl<'a> Probe<'a> {
    /// Each choice is the first under which the template prints all of a chat, or else the usual one.
    pub fn new(template: &'a Template, column: Option<&str>) -> Self {
        let column = column.unwrap_or("messages");
        let row_column = template.reads_row_column(column).then(|| column.to_owned());
        let mut probe = Self { template, dialect: Dialect { row_column, ..Dialect::default() } };

        if !probe.settle([false, true], |it| &mut it.content_as_parts, |it| it.prints(&exchanges(1))) {
            return probe;
        }
        let mut developer = exchanges(1);
        developer.messages.insert(0, Message::new(Role::Developer, "Rules"));
        let names_developer = template.source.contains("developer");
        probe.settle([names_developer, false], |it| &mut it.knows_developer, |it| it.prints(&developer));

        let mut calls = Vec::new();
        for result_role in RESULT_ROLES {
            for [short_ids, arguments_as_text, null_content] in (0..8).map(|bits| [4, 2, 1].map(|bit| bits & bit > 0)) {
                calls.push(CallDialect { arguments_as_text, null_content, short_ids, result_role });
            }
        }
        let (call, result) = (tool_chat(1), Conversation::of(tool_chat(1).messages.into_iter().skip(2).collect()));
        let mut result_alone = exchanges(1);
        result_alone.messages.extend(result.messages);
        // A template may know results and no calls, where the assistant's text holds them.
        if !probe.settle(calls.clone(), |it| &mut it.calls, |it| it.prints_call(&call)) {
            probe.settle(calls, |it| &mut it.calls, |it| it.prints(&result_alone));
            probe.dialect.call_limit = CallLimit::Zero;
        } else if !probe.prints(&tool_chat(2)) {
            probe.dialect.call_limit = CallLimit::One;
        }
        let mut data = tool_chat(1);
        data.messages[2].content = Content::Data(json!({"colour": "teal"}));
        let prints_json =
            |it: &Self| it.lay_out(&data).is_some_and(|layout| layout.text.contains(r#""colour": "teal""#));
        probe.settle([true], |it| &mut it.takes_data, prints_json);

        probe.settle_reasoning();
        probe
    }

    fn settle_reasoning(&mut self) {
        let (mut apart, mut tagged) = (exchanges(1), exchanges(1));
        apart.messages[1].reasoning = Some("Thought".into());
        tagged.messages[1] = Message::new(Role::Assistant, format!("{THINK}Thought{END_THINK}Answer"));
        // Some print reasoning only beside a call.
        let mut with_call = tool_chat(1);
        with_call.messages.truncate(2);
        with_call.messages[1].reasoning = Some("Thought".into());
        let keyed = |switch| REASONING_KEYS.map(|key| ReasoningDialect { key: Some(key), reads_tags: false, switch });
        for chat in [apart, with_call] {
            if self.settle(REASONING_SWITCHES.map(keyed).concat(), |it| &mut it.reasoning, |it| it.prints(&chat)) {
                let has_tags = self.template.source.contains(END_THINK);
                let reads_tags = |it: &Self| {
                    it.lay_out(&tagged).is_some_and(|it| it.is_complete() && it.text.matches(END_THINK).count() == 1)
                };
                self.settle([has_tags], |it| &mut it.reasoning.reads_tags, reads_tags);
                if self.dialect.reasoning.switch.is_none() {
                    self.dialect.reasoning.switch = REASONING_SWITCHES.into_iter().flatten().find(|it| self.is_off(it));
                }
                return;
            }
        }
    }

    /// Whether setting the variable `switch` changes the prompt.
    fn is_off(&self, switch: &str) -> bool {
        let mut question = Conversation::of(vec![Message::new(Role::User, "Question")]);
        let usual = self.script(&question).text(true);
        question.variables.insert(switch.into(), true.into());
        matches!((usual, self.script(&question).text(true)), (Ok(usual), Ok(switched)) if usual != switched)
    }

    /// Sets a field to the first of `choices` that `works`, and says whether any does.
    fn settle<T: Copy>(
        &mut self,
        choices: impl IntoIterator<Item = T>,
        field: fn(&mut Dialect) -> &mut T,
        works: impl Fn(&Self) -> bool,
    ) -> bool {
        let usual = *field(&mut self.dialect);
        for choice in choices {
            *field(&mut self.dialect) = choice;
            if works(self) {
                return true;
            }
        }
        *field(&mut self.dialect) = usual;
        false
    }

    pub fn script<'s>(&'s self, chat: &'s Conversation) -> Script<'s> {
        Script::new(self.template, &self.dialect, chat, false)
    }

    pub fn lay_out(&self, chat: &Conversation) -> Option<Layout> {
        self.script(chat).lay_out(chat.messages.len(), false).ok()
    }

    pub fn prints(&self, chat: &Conversation) -> bool {
        self.lay_out(chat).is_some_and(|layout| layout.is_complete())
    }

    /// Python would print an object of arguments with single quotes, and JSON inside JSON has backslashes.
    fn prints_call(&self, chat: &Conversation) -> bool {
        let is_garbled = |text: &str| text.contains("{'place': ") || text.contains(r#"\"place\""#);
        self.lay_out(chat).is_some_and(|layout| layout.is_complete() && !is_garbled(&layout.text))
    }
}

/// A question and its answer, `count` times.
pub(super) fn exchanges(count: usize) -> Conversation {
    let exchange = [Message::new(Role::User, "Question"), Message::new(Role::Assistant, "Answer")];
    Conversation::of(exchange.iter().cycle().take(2 * count).cloned().collect())
}

/// A question, a message with `calls` calls, a result and the answer.
pub(super) fn tool_chat(calls: usize) -> Conversation {
    let object = |value: Value| -> Map<String, Value> { value.as_object().cloned().unwrap_or_default() };
    let call = Call {
        name: "look".into(),
        arguments: object(json!({"place": "Sea"})),
        written: object(json!({"id": "call_1", "type": "function"})),
    };
    let mut chat = exchanges(1);
    let calling = Message { calls: vec![call; calls], ..Message::new(Role::Assistant, "") };
    let result = Message { others: object(json!({"tool_call_id": "call_1"})), ..Message::new(Role::Tool, "Result") };
    chat.messages.splice(1..1, [calling, result]);
    chat
}
