//! The job's keys that say where a row's text is, checked and compiled.

use anyhow::Result;
use flashover_files::refuse;

use super::escapes::unescape;
use super::formatter::Formatter;
use crate::jinja::Globals;
use crate::settings::{Answers, DataSettings};

pub(crate) struct Keys {
    pub text_field: Option<String>,
    pub default_text_field: Option<String>,
    pub conversation_field: Option<String>,
    pub formatter: Option<Formatter>,
    pub markers: Option<Markers>,
    /// The first of them that the job sets.
    pub first: Option<&'static str>,
    /// Under a `data_config`, handlers may have made the text or the tokens already.
    pub after_handlers: bool,
    pub template: TemplateOrigin,
    pub answers: Option<Answers>,
    pub reads_prompts: bool,
    pub system_prompt: Option<String>,
}

/// The markers that divide a text into prompts and responses.
#[derive(Clone)]
pub(crate) struct Markers {
    pub response: String,
    pub instruction: Option<String>,
}

/// Whose chat template there is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TemplateOrigin {
    None,
    Model,
    Job,
    /// Either, and the job asks that all rows go through it.
    Required,
}

impl Keys {
    pub fn new(settings: &DataSettings, globals: &Globals, template: TemplateOrigin) -> Result<Self> {
        let keys = [
            ("dataset_text_field", &settings.dataset_text_field),
            ("dataset_conversation_field", &settings.dataset_conversation_field),
            ("data_formatter_template", &settings.data_formatter_template),
            ("response_template", &settings.response_template),
            ("instruction_template", &settings.instruction_template),
        ];
        let keys = keys.map(|(key, value)| value.clone().filter(|text| !text.is_empty()).map(|text| (key, text)));
        let first = keys.iter().flatten().map(|(key, _)| *key).next();
        let [text_field, conversation_field, formatter, response, instruction] = keys.map(|key| Some(key?.1));
        if let Some(key) = first.filter(|_| settings.answers.is_some()) {
            refuse!(
                "`{key}` is for supervised tuning; this objective finds the answers by their columns, so remove the key"
            );
        }
        let learns_prompts = [settings.assistant_only_loss, settings.completion_only_loss].contains(&Some(false));
        if learns_prompts && settings.answers.is_some() {
            refuse!("this objective judges only answers; remove `assistant_only_loss` and `completion_only_loss`");
        }
        if formatter.is_some() && (text_field.is_some() || conversation_field.is_some()) {
            let other = first.unwrap_or_default();
            refuse!("`{other}` and `data_formatter_template` both say where the text comes from; keep one");
        }
        if instruction.is_some() && response.is_none() {
            refuse!("`instruction_template` needs a `response_template` too; a chat needs neither");
        }
        let compile = |source: String| Formatter::new("data_formatter_template", &unescape(&source), globals);
        let instruction = instruction.as_deref().map(unescape);
        Ok(Self {
            formatter: formatter.map(compile).transpose()?,
            markers: response.map(|response| Markers { response: unescape(&response), instruction }),
            after_handlers: settings.data_config_path.is_some(),
            text_field,
            default_text_field: settings
                .default_text_field
                .clone()
                .filter(|_| settings.prompting.is_none() && settings.answers.is_none()),
            conversation_field,
            first,
            template,
            answers: settings.answers,
            reads_prompts: settings.prompting.is_some(),
            system_prompt: settings.system_prompt.clone(),
        })
    }

    /// Whether the markers divide a text into many turns.
    pub fn marks_turns(&self) -> bool {
        self.markers.as_ref().is_some_and(|markers| markers.instruction.is_some())
    }

    /// Whether each text is learned whole, where plain text would join them into full rows.
    pub fn learns_whole_texts(&self) -> bool {
        self.markers.is_none() && (self.text_field.is_some() || self.formatter.is_some())
    }
}
