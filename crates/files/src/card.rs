//! A model's `README.md`: metadata that the Hub accepts whatever the names in it, and Markdown that shows them as text.

mod names;

mod earlier;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

pub use self::earlier::without_private_details;
use self::names::{hub_dataset, is_on_the_hub};
pub use self::names::{public_data_name, public_name};
use crate::{parse_document, write_atomically};

/// The name of a model's card.
pub const FILE: &str = "README.md";
const SEAL_START: &str = "<!-- Flashover card";
const RESULTS: &str = "\n## Results\n";

/// A model card, built from the top down. Its results come last.
#[derive(Clone, Debug)]
pub struct ModelCard {
    metadata: Map<String, Value>,
    body: String,
}

/// How well a model predicts one data set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// The data set's name.
    pub dataset: String,
    /// The mean loss on it.
    pub loss: f64,
    /// The exponential of that, if it is a cross-entropy.
    pub perplexity: Option<f64>,
    /// False if the model was trained on it.
    pub is_held_out: bool,
}

impl Measurement {
    /// The mean cross-entropy on the held-out data set of this name.
    pub fn new(dataset: &str, loss: f64) -> Self {
        Self { dataset: dataset.to_owned(), loss, perplexity: Some(loss.exp()), is_held_out: true }
    }
}

impl ModelCard {
    /// A card with a title, for a model that `library` loads.
    pub fn new(title: &str, library: &str) -> Self {
        let metadata = [("library_name", library), ("pipeline_tag", "text-generation")];
        let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect();
        let mut card = Self { metadata, body: format!("\n# {}\n", escape(title)) };
        card.tag("flashover");
        card
    }

    /// The card in `folder`, if it is one of ours that nobody has edited.
    pub fn read(folder: &Path) -> Option<Self> {
        Self::parse(unsealed(&fs::read_to_string(folder.join(FILE)).ok()?)?)
    }

    /// The card in `file`, if it began as one of ours, without what has been added at its end.
    pub fn read_edited(file: &Path) -> Option<Self> {
        Self::parse(fs::read_to_string(file).ok()?.rsplit_once(&format!("\n{SEAL_START}"))?.0)
    }

    fn parse(text: &str) -> Option<Self> {
        let (metadata, body) = text.strip_prefix("---\n")?.split_once("\n---\n")?;
        Some(Self { metadata: parse_document(metadata, FILE).ok()?.as_object()?.clone(), body: body.to_owned() })
    }

    /// Takes over the data sets of `other`, and its text from this `heading` on.
    pub fn inherit(&mut self, other: &Self, heading: &str) {
        self.metadata.extend(other.metadata.get("datasets").map(|names| ("datasets".to_owned(), names.clone())));
        self.body.extend(other.body.find(&format!("\n## {heading}\n")).map(|start| &other.body[start..]));
    }

    /// Names another library than the one that it was made with.
    pub fn library(&mut self, library: &str) {
        self.metadata.insert("library_name".into(), library.into());
    }

    /// Adds a tag to the metadata.
    pub fn tag(&mut self, tag: &str) {
        self.add_to_list("tags", tag);
    }

    /// Names the models that this one is a `finetune`, `adapter` or `merge` of. The Hub refuses a path there, so only
    /// Hub names are kept.
    pub fn base_models<'a>(&mut self, relation: &str, models: impl IntoIterator<Item = &'a str>) {
        let models: Vec<_> = models.into_iter().filter(|model| is_on_the_hub(model)).collect();
        if !models.is_empty() {
            self.metadata
                .insert("base_model".into(), if let [only] = models[..] { only.into() } else { json!(models) });
            self.metadata.insert("base_model_relation".into(), relation.into());
        }
    }

    /// The Hub name of the one model that this was made from.
    pub fn base_model(&self) -> Option<&str> {
        self.metadata.get("base_model")?.as_str()
    }

    /// Names training data in the metadata, if it is a data set on the Hub.
    pub fn dataset(&mut self, source: &str) {
        hub_dataset(source).into_iter().for_each(|id| self.add_to_list("datasets", &id));
    }

    /// Starts a section.
    pub fn heading(&mut self, heading: &str) {
        let _ = writeln!(self.body, "\n## {}", escape(heading));
    }

    /// Adds a paragraph of Markdown. Users' text must have gone through [`escape`].
    pub fn paragraph(&mut self, markdown: &str) {
        let _ = writeln!(self.body, "\n{markdown}");
    }

    /// Adds a [`table`].
    pub fn table<const N: usize>(&mut self, headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        let _ = write!(self.body, "\n{}", table(&headings, rows.into_iter().map(Vec::from)));
    }

    /// Sets the results of the model `name`, in the text and in the metadata, in place of any before.
    pub fn results(&mut self, name: &str, measurements: &[Measurement]) {
        self.body.truncate(self.body.find(RESULTS).unwrap_or(self.body.len()));
        self.metadata.shift_remove("model-index");
        let finite: Vec<_> = measurements.iter().filter(|it| it.loss.exp().is_finite()).collect();
        if finite.is_empty() {
            return;
        }
        let perplexity = |it: &Measurement| it.perplexity.map(|it| format!("{it:.2}")).unwrap_or_default();
        let row = |it: &&Measurement| [it.dataset.clone(), format!("{:.4}", it.loss), perplexity(it)];
        self.body.push_str(RESULTS);
        let data = if finite.iter().all(|it| it.is_held_out) { "Held-out data" } else { "Data that it was trained on" };
        self.table([data, "Loss", "Perplexity"], finite.iter().map(row));
        let result = |Measurement { dataset, loss, perplexity, is_held_out }: &&Measurement| {
            let metrics = [("loss", Some(*loss)), ("perplexity", *perplexity)].into_iter();
            let metrics = metrics.filter_map(|(name, value)| Some(json!({"type": name, "value": value?})));
            let split = if *is_held_out { "validation" } else { "train" };
            json!({
                "task": {"type": "text-generation"},
                "dataset": {"name": dataset, "type": identifier(dataset), "config": dataset, "split": split},
                "metrics": Vec::from_iter(metrics),
            })
        };
        self.metadata.insert(
            "model-index".into(),
            json!([{"name": name, "results": Value::from_iter(finite.iter().map(result))}]),
        );
    }

    /// Writes it into `folder`, unless the `README.md` there is [the user's](is_users).
    pub fn write(&self, folder: &Path) -> Result<()> {
        if is_users(folder) {
            return Ok(());
        }
        let entries = self.metadata.iter().map(|(key, value)| format!("{key}: {}\n", flow(value)));
        let text = format!("---\n{}---\n{}", entries.collect::<String>(), self.body);
        write_atomically(&folder.join(FILE), format!("{text}\n{}", seal(&text)))
    }

    fn add_to_list(&mut self, key: &str, item: &str) {
        if let Value::Array(list) = self.metadata.entry(key).or_insert(json!([]))
            && !list.contains(&item.into())
        {
            list.push(item.into());
        }
    }
}

/// Whether `folder` has a `README.md` that we did not write, or that has been edited since.
pub fn is_users(folder: &Path) -> bool {
    let path = folder.join(FILE);
    path.symlink_metadata().is_ok() && !fs::read_to_string(path).is_ok_and(|text| is_generated(&text))
}

pub(crate) fn is_generated(text: &str) -> bool {
    unsealed(text).is_some()
}

fn seal(text: &str) -> String {
    format!("{SEAL_START} 1, {:016x}. Once edited, it is never replaced. -->\n", xxh3_64(text.as_bytes()))
}

fn unsealed(sealed: &str) -> Option<&str> {
    let start = sealed.rfind("\n<!-- ")?;
    Some(&sealed[..start]).filter(|text| sealed[start + 1..] == seal(text))
}

/// The Hub takes only an identifier as a data set's `type`.
fn identifier(name: &str) -> String {
    let kept = name.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' });
    if name.is_empty() { "data".to_owned() } else { kept.take(96).collect() }
}

/// YAML in flow style, with every string quoted. A YAML 1.2 writer leaves `no` or `2024-01-01` bare, and the Hub's
/// Python client, which reads YAML 1.1, then finds a boolean or a date.
fn flow(value: &Value) -> String {
    let join = |items: Vec<String>| items.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", join(items.iter().map(flow).collect())),
        Value::Object(map) => {
            format!("{{{}}}", join(map.iter().map(|(key, value)| format!("{key}: {}", flow(value))).collect()))
        }
        Value::String(text) => {
            let quoted = |letter: char| match letter {
                '"' | '\\' => format!("\\{letter}"),
                ' '..='~' => letter.to_string(),
                _ if letter.is_alphanumeric() => letter.to_string(),
                _ => format!("\\U{:08x}", u32::from(letter)),
            };
            format!("\"{}\"", text.chars().map(quoted).collect::<String>())
        }
        // YAML 1.1 takes `1e-7` for a string.
        Value::Number(number) if number.is_f64() => format!("{:.6}", number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

/// Markdown that shows `text` as it is, on one line.
pub fn escape(text: &str) -> String {
    let (letters, mut markdown) = (text.chars().collect::<Vec<_>>(), String::new());
    let is_word = |at: usize| letters.get(at).is_some_and(|letter| letter.is_alphanumeric());
    for (at, &letter) in letters.iter().enumerate() {
        let _ = match letter {
            '_' if is_word(at.wrapping_sub(1)) && is_word(at + 1) => write!(markdown, "_"),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' => write!(markdown, "\\{letter}"),
            '<' | '>' | '&' => write!(markdown, "&#{};", u32::from(letter)),
            _ if letter.is_control() => write!(markdown, "{}", letter.escape_default()),
            _ => write!(markdown, "{letter}"),
        };
    }
    markdown
}

/// A Markdown table of plain text.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let head = line(headings.iter().map(|text| escape(text)).collect()) + &"|---".repeat(headings.len()) + "|\n";
    rows.into_iter().fold(head, |all, row| all + &line(row.iter().map(|text| escape(text)).collect()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn scored(name: &str) -> [Measurement; 1] {
        [Measurement::new(name, 1e-7)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn any_name_stays_a_string_and_one_cell(name in "(?s).{0,12}|[0-9]{1,4}|no|null|a\n---\nb: [|<&\"]{4}") {
            let (folder, mut card) = (tempfile::tempdir().unwrap(), ModelCard::new(&name, "transformers"));
            card.results(&name, &scored(&name));
            card.write(folder.path()).unwrap();
            let read = ModelCard::read(folder.path()).unwrap();
            let dataset = &read.metadata["model-index"][0]["results"][0]["dataset"];
            prop_assert_eq!(&dataset["config"], &json!(name));
            prop_assert!(dataset["type"].as_str().unwrap().chars().all(|it| it.is_ascii_alphanumeric() || it == '_'));
            let row = read.body.lines().last().unwrap().replace("\\\\", "").replace("\\|", "");
            prop_assert_eq!(row.matches('|').count(), 4);
            prop_assert!(!read.body.contains('<'));
        }
    }

    #[test]
    fn only_an_unedited_card_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut card) = (folder.path().join(FILE), ModelCard::new("model", "transformers"));
        for dataset in ["first", "second"] {
            card.results("model", &scored(dataset));
            card.write(folder.path()).unwrap();
        }
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.contains("second") && !text.contains("first"), "{text}");
        let edited = text.replace("# model", "# My model");
        fs::write(&path, &edited).unwrap();
        card.write(folder.path()).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), edited);
    }

    #[test]
    fn only_hub_names_reach_the_metadata() {
        let mut card = ModelCard::new("model", "transformers");
        card.base_models("merge", ["/home/me/model", "./a", "src/hub", "acme/tiny-1.5b"]);
        ["data/rows.jsonl", "data/*", "src/hub", "acme/rows/subset"].iter().for_each(|source| card.dataset(source));
        assert_eq!(card.metadata["base_model"], "acme/tiny-1.5b");
        assert_eq!(card.metadata["datasets"], json!(["acme/rows"]));
    }
}
