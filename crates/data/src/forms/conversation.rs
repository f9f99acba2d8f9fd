//! The one type that every form of chat is read into.

use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    /// The schemas of the functions that the assistant may call.
    pub tools: Vec<Value>,
    pub documents: Vec<Value>,
    /// The row's `chat_template_kwargs`.
    pub variables: Map<String, Value>,
    /// Where the messages came from, for templates that look them up in the row.
    pub column: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Message {
    pub role: Role,
    pub content: Content,
    /// Reasoning that the row gives apart from the content. What stands in `<think>` tags stays in the content.
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// Only the assistant's messages can be.
    pub is_learned: bool,
    /// Its other keys, such as `tool_call_id`, for the template.
    pub others: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
    /// One that only some templates know.
    Other(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    Text(String),
    /// A tool's result that is a list or an object.
    Data(Value),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub name: String,
    pub arguments: Map<String, Value>,
    /// The call as OpenAI writes it, with its keys in the row's order, since a template may print it whole.
    pub written: Map<String, Value>,
}

impl Conversation {
    pub fn of(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Gives it that system prompt, unless it has one.
    pub fn open_with(&mut self, system_prompt: &str) {
        if !self.messages.first().is_some_and(|first| matches!(first.role, Role::System | Role::Developer)) {
            self.messages.insert(0, Message::new(Role::System, system_prompt));
        }
    }
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        let (content, is_learned) = (Content::Text(text.into()), role == Role::Assistant);
        Self { role, content, reasoning: None, calls: Vec::new(), is_learned, others: Map::new() }
    }

    /// Empty if the content is data.
    pub fn text(&self) -> &str {
        match &self.content {
            Content::Text(text) => text,
            Content::Data(_) => "",
        }
    }
}

impl Role {
    pub fn named(name: &str) -> Self {
        match name.trim().to_lowercase().as_str() {
            "system" => Self::System,
            "developer" => Self::Developer,
            "user" | "human" | "prompter" => Self::User,
            "assistant" | "gpt" | "chatgpt" | "bot" | "chatbot" | "model" | "ai" => Self::Assistant,
            "tool" | "observation" | "function" | "function_response" | "tool_response" | "ipython" => Self::Tool,
            _ => Self::Other(name.into()),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Other(name) => name,
        }
    }
}
