//! Chats, rendered as transformers renders them, with the assistant's turns as targets.

mod conversation;
mod turns;

use std::ops::Range;

use anyhow::Result;
use flashover_files::refuse;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Value};

pub(crate) use self::conversation::Conversation;
use crate::encode::masking::Labelled;
use crate::encode::tokenizer::Tokenizer;
use crate::jinja::{compile, environment, explain, rewrite_tags};
use crate::settings::TemplateDate;
use crate::source::row::Row;

// Unicode sets these characters aside for a program's own use, so no text should hold them.
const GENERATION_START: &str = "\u{FDD0}generation\u{FDD1}";
const GENERATION_END: &str = "\u{FDD0}endgeneration\u{FDD1}";

const DEFAULT: &str = "the chat template";
const TOOL_USE: &str = "the tool_use chat template";

/// A tokenizer's chat templates, compiled.
pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
}

pub(crate) struct Rendered {
    pub text: String,
    /// The bytes of `text` that came from `{% generation %}` blocks.
    generations: Vec<Range<usize>>,
}

/// What the template calls `messages`, and its other variables, converted once for the many renderings of one chat.
struct Renderer<'a> {
    template: minijinja::Template<'a, 'a>,
    variables: Vec<(&'a str, Value)>,
    /// Set for a template that reads `messages['COLUMN']`: fms-hf-tuning gives templates the whole row.
    row_column: Option<&'a str>,
}

impl ChatTemplate {
    pub fn new(tokenizer: &Tokenizer, date: TemplateDate) -> Result<Self> {
        let sources = tokenizer.chat_templates();
        if !sources.contains_key("default") {
            refuse!(
                "the tokenizer has no chat template; give one in `chat_template`, or use an instruction-tuned model"
            );
        }
        let mut environment = environment(date);
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.add_filter("generation", |text: &str| format!("{GENERATION_START}{text}{GENERATION_END}"));
        tokenizer.named_tokens().iter().for_each(|(name, token)| environment.add_global(name.clone(), token.as_str()));
        for (key, name) in [("default", DEFAULT), ("tool_use", TOOL_USE)] {
            let Some(source) = sources.get(key) else { continue };
            let source = rewrite_tags(source, "{%", "%}", |inside| match inside.trim_matches(['-', '+']).trim() {
                "generation" => Some(inside.replace("generation", "filter generation")),
                "endgeneration" => Some(inside.replace("endgeneration", "endfilter")),
                _ => None,
            });
            compile(&mut environment, name, &source)?;
        }
        Ok(Self { environment })
    }

    pub fn render(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<Rendered> {
        self.renderer(conversation)?.render(&convert(&conversation.messages), add_generation_prompt)
    }

    /// The text of the chat in `column`, or in a column of a usual name. Failing both, the template gets the whole row.
    pub fn render_row(&self, row: &Row, column: Option<&str>) -> Result<String> {
        if let Some(column) = column.or_else(|| Conversation::usual_column(row)) {
            let conversation = Conversation::read(row, &[column])?;
            return Ok(if conversation.messages.is_empty() {
                String::new()
            } else {
                self.render(&conversation, false)?.text
            });
        }
        let conversation = Conversation::of_messages(Vec::new());
        let rendered = self.renderer(&conversation)?.render_value(Value::from(Serde(&row.0)), false);
        let hint = |error: anyhow::Error| error.context(format!("no column holds a chat ({})", row.describe_columns()));
        Ok(rendered.map_err(hint)?.text)
    }

    /// At least the first `needed` tokens of the chat, in which the assistant's turns from `first_target` on are targets.
    pub fn encode(
        &self,
        conversation: &Conversation,
        first_target: usize,
        tokenizer: &Tokenizer,
        needed: usize,
    ) -> Result<Labelled> {
        if conversation.messages.is_empty() {
            return Ok(Labelled { ids: Vec::new(), labels: Vec::new() });
        }
        let renderer = self.renderer(conversation)?;
        let messages = convert(&conversation.messages);
        let whole = renderer.render(&messages, false)?;
        // The template writes its own BOS.
        let encoded = tokenizer.encode_with_offsets(&whole.text, false, needed)?;
        if first_target == 0 && !whole.generations.is_empty() {
            return Ok(encoded.label(&whole.generations));
        }

        let last_needed_byte = encoded.spans.get(needed).map_or(usize::MAX, |span| span.start);
        let finder = turns::TurnFinder { renderer: &renderer, messages: &messages, whole: &whole.text };
        let mut targets = Vec::new();
        for index in (first_target..messages.len()).filter(|&index| conversation.messages[index]["role"] == "assistant")
        {
            let turn = finder.turn(index)?;
            if turn.start > last_needed_byte {
                break;
            }
            // Two texts may share the first bytes of different tokens, as `<|user|>` and `<|endoftext|>` do.
            targets.push(turn.start..encoded.boundary_before(turn.end));
        }
        if !whole.generations.is_empty() {
            let start = targets.first().map_or(usize::MAX, |turn| turn.start);
            targets = whole.generations.into_iter().filter(|generation| generation.end > start).collect();
        }
        Ok(encoded.label(&targets))
    }

    fn renderer<'a>(&'a self, conversation: &'a Conversation) -> Result<Renderer<'a>> {
        let for_tools =
            self.environment.get_template(TOOL_USE).ok().filter(|_| !conversation.variables["tools"].is_null());
        let template = for_tools.map_or_else(|| self.environment.get_template(DEFAULT), Ok)?;
        let column = conversation.column.as_str();
        let lookups =
            [format!("messages['{column}']"), format!("messages[\"{column}\"]"), format!("messages.{column}")];
        let row_column = lookups.iter().any(|lookup| template.source().contains(lookup)).then_some(column);
        let variables = conversation.variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        Ok(Renderer { template, variables: variables.collect(), row_column })
    }
}

impl Renderer<'_> {
    fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<Rendered> {
        let mut messages = Value::from(messages.to_vec());
        if let Some(column) = self.row_column {
            messages = Value::from_pairs(self.variables.iter().cloned().chain([(column, messages)]));
        }
        self.render_value(messages, add_generation_prompt)
    }

    fn render_value(&self, messages: Value, add_generation_prompt: bool) -> Result<Rendered> {
        let own = [("messages", messages), ("add_generation_prompt", add_generation_prompt.into())];
        let context = Value::from_pairs(self.variables.iter().cloned().chain(own));
        let marked = self.template.render(context).map_err(|error| explain(self.template.name(), &error))?;

        let mut pieces = marked.split(GENERATION_START);
        let mut rendered = Rendered { text: pieces.next().unwrap_or_default().into(), generations: Vec::new() };
        for piece in pieces {
            let start = rendered.text.len();
            rendered.generations.push(start..start + piece.find(GENERATION_END).unwrap_or(piece.len()));
            rendered.text.extend(piece.split(GENERATION_END));
        }
        Ok(rendered)
    }
}

fn convert(messages: &[serde_json::Value]) -> Vec<Value> {
    messages.iter().map(|message| Value::from(Serde(message))).collect()
}
