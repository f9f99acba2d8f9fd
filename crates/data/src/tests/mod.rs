//! Tests through [`prepare`], on tiny tokenizers. `fixtures/make.py` records what transformers does with them.

mod chats;
mod config;
mod forms;
mod mixing;
mod plain_text;
mod preferences;
mod real_templates;
mod rows;
mod steps;
mod tiktoken;
mod transformers;
mod unusable;

pub(crate) use std::fs;
pub(crate) use std::path::{Path, PathBuf};

pub(crate) use anyhow::Result;
use proptest::test_runner::{Config, RngSeed};
pub(crate) use serde_json::{Value, json};
use tempfile::TempDir;

use crate::corpus::preview::marked;
pub(crate) use crate::{DataSettings, Example, PreparedData, Purpose, Tokenizer, TrainingData, prepare};

pub(crate) const VOCABULARY: usize = 1000;

/// The same quick cases on every run.
pub(crate) fn seeded() -> Config {
    Config { cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

pub(crate) fn template(name: &str) -> String {
    fs::read_to_string(fixture("templates").join(name)).unwrap()
}

pub(crate) fn tokenizer(name: &str) -> Tokenizer {
    let mut tokenizer = Tokenizer::load(&fixture(name)).unwrap().unwrap();
    tokenizer.set_chat_template(template("turns.jinja"));
    tokenizer
}

pub(crate) fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

pub(crate) fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Pretokenized rows that can be told apart by their first id.
pub(crate) fn numbered(ids: std::ops::Range<u32>) -> String {
    lines(ids.map(|id| json!({"input_ids": [id, 1], "labels": [-100, 1]})))
}

pub(crate) fn first_ids<'a>(examples: impl IntoIterator<Item = &'a Example>) -> Vec<u32> {
    examples.into_iter().map(|example| example.ids()[0]).collect()
}

pub(crate) struct Job {
    pub folder: TempDir,
    pub settings: DataSettings,
    pub tokenizer: Option<Tokenizer>,
}

impl Job {
    pub fn new() -> Self {
        let template_date = String::from("2026-01-31T12:00:00").try_into().unwrap();
        let settings = DataSettings { template_date, show_progress: false, ..DataSettings::default() };
        Self { folder: TempDir::new().unwrap(), settings, tokenizer: Some(tokenizer("bytes")) }
    }

    pub fn on_file(name: &str, contents: impl AsRef<[u8]>) -> Self {
        let mut job = Self::new();
        job.settings.training_data_path = Some(job.write(name, contents));
        job
    }

    pub fn on_rows(rows: impl IntoIterator<Item = Value>) -> Self {
        Self::on_file("rows.jsonl", lines(rows))
    }

    /// `DIR` in the YAML stands for the folder that holds `files`.
    pub fn on_config(yaml: &str, files: &[(&str, String)]) -> Self {
        let mut job = Self::new();
        files.iter().for_each(|(name, contents)| _ = job.write(name, contents));
        let yaml = yaml.replace("DIR", job.folder.path().to_str().unwrap());
        job.settings.data_config_path = Some(job.write("config.yaml", yaml).into());
        job
    }

    pub fn with(mut self, change: impl FnOnce(&mut DataSettings)) -> Self {
        change(&mut self.settings);
        self
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().into()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn prepare(&mut self) -> Result<PreparedData> {
        prepare(&self.settings, self.tokenizer.as_mut(), VOCABULARY, Purpose::Training)
    }

    pub fn training(&mut self) -> TrainingData {
        self.prepare().unwrap().training.unwrap()
    }

    pub fn examples(&mut self) -> Vec<Example> {
        self.training().in_order().collect::<Result<_>>().unwrap()
    }

    /// Each sequence's text, with its targets between `⟦` and `⟧`.
    pub fn shown(&mut self) -> Vec<String> {
        let examples = self.examples();
        let sequences = examples.iter().flat_map(Example::sequences);
        sequences.map(|sequence| marked(sequence, self.tokenizer.as_ref(), usize::MAX).unwrap()).collect()
    }

    #[track_caller]
    pub fn is_refused(&mut self, with: &str) {
        let Err(error) = self.prepare() else { panic!("accepted, and should have said {with:?}") };
        assert!(format!("{error:#}").contains(with), "said {error:#}, and not {with:?}");
        assert!(flashover_files::is_mistake(&error), "not the user's mistake: {error:#}");
    }
}
