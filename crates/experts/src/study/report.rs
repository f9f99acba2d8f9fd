//! A study's results: `results.md`, `results.json` and `results.svg`.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use flashover_files::card::{escape, table};
use flashover_files::{printable, read_document, write_atomically};
use serde_json::{Map, Value, json};

use super::data::write_json;
use super::heat_map;

pub(super) const FILES: [&str; 3] = [JSON_FILE, PICTURE_FILE, TABLE_FILE];
const JSON_FILE: &str = "results.json";
const PICTURE_FILE: &str = "results.svg";
const TABLE_FILE: &str = "results.md";
const FORMAT_VERSION: u64 = 1;

pub(super) struct Row {
    pub(super) model: String,
    /// If it is an expert.
    domain: Option<String>,
    /// One for each domain, or why there are none.
    pub(super) losses: Result<Vec<f64>, String>,
}

impl Row {
    pub(super) fn new(model: String, domain: Option<&str>, losses: Result<Vec<f64>>) -> Self {
        let losses = losses.map_err(|error| printable(&format!("{error:#}")).into_owned());
        Self { model, domain: domain.map(str::to_owned), losses }
    }
}

/// The first row is the base model's.
pub(super) struct Report {
    pub(super) domains: Vec<String>,
    /// The domains that are scored on their own training data.
    pub(super) trained_on: Vec<String>,
    pub(super) rows: Vec<Row>,
}

impl Report {
    pub(super) fn missing(&self) -> Vec<&str> {
        self.rows.iter().filter(|row| row.losses.is_err()).map(|row| row.model.as_str()).collect()
    }

    /// How far a model's loss on a domain is above the base's.
    pub(super) fn change(&self, row: &Row, column: usize) -> Option<f64> {
        Some(row.losses.as_ref().ok()?[column] - self.rows[0].losses.as_ref().ok()?[column])
    }

    /// The column of an expert's own domain, if it is worse there than the base.
    pub(super) fn flagged(&self, row: &Row) -> Option<usize> {
        let column = self.domains.iter().position(|domain| Some(domain) == row.domain.as_ref())?;
        (self.change(row, column)? > 0.0).then_some(column)
    }

    /// Whether the results in `folder` show that the base has changed since: `model` scores as it did, so the held-out
    /// data and the arithmetic are the same, and the base does not.
    pub(super) fn shows_another_base(&self, model: &str, folder: &Path) -> bool {
        let Ok(earlier) = read_document(&folder.join(JSON_FILE)) else { return false };
        let drift = |model: &str, column: usize| {
            let then = &earlier["models"].as_array()?.iter().find(|row| row["model"] == model)?["domains"];
            let now = self.rows.iter().find(|row| row.model == model)?.losses.as_ref().ok()?;
            Some((now[column] - then[&self.domains[column]]["loss"].as_f64()?).abs())
        };
        let mut drifts = (0..self.domains.len()).filter_map(|at| drift(model, at).zip(drift(&self.rows[0].model, at)));
        drifts.any(|(own, base)| own < 1e-6 && base > 1e-3)
    }

    /// Returns the Markdown.
    pub(super) fn write(&self, folder: &Path) -> Result<String> {
        let describe = |row: &Row| match &row.losses {
            Ok(losses) => {
                let scores = losses.iter().map(|loss| json!({"loss": loss, "perplexity": loss.exp()}));
                let domains: Map<_, _> = self.domains.iter().cloned().zip(scores).collect();
                json!({"model": row.model, "domains": domains, "worse_than_base": self.flagged(row).is_some()})
            }
            Err(error) => json!({"model": row.model, "error": error}),
        };
        let models = Value::from_iter(self.rows.iter().map(describe));
        write_json(
            &folder.join(JSON_FILE),
            &json!({"format_version": FORMAT_VERSION, "models": models, "not_held_out": self.trained_on}),
        )?;
        write_atomically(&folder.join(PICTURE_FILE), heat_map::draw(self)?)?;
        let markdown = self.markdown()?;
        write_atomically(&folder.join(TABLE_FILE), &markdown)?;
        Ok(markdown)
    }

    fn markdown(&self) -> Result<String> {
        let domains = self.domains.iter().map(String::as_str);
        let headings: Vec<_> = ["Perplexity"].into_iter().chain(domains).chain(["Geometric mean"]).collect();
        let cells = |row: &Row| {
            let mut cells = vec![row.model.clone()];
            if let Ok(losses) = &row.losses {
                let mean = losses.iter().sum::<f64>() / losses.len() as f64;
                cells.extend(losses.iter().chain([&mean]).map(|loss| format!("{:.2}", loss.exp())));
            }
            self.flagged(row).into_iter().for_each(|column| cells[1 + column] += " (!)");
            cells.resize(headings.len(), "none".to_owned());
            cells
        };
        let mut text = table(&headings, self.rows.iter().map(cells));
        self.trained_on.iter().try_for_each(|domain| writeln!(text, "\n{}", not_held_out(domain)))?;
        for row in &self.rows {
            match (&row.losses, self.flagged(row)) {
                (Err(error), _) => writeln!(text, "\n{} has no result: {}.", escape(&row.model), escape(error))?,
                (_, Some(_)) => {
                    writeln!(text, "\n(!) {} is worse than the base on its own domain.", escape(&row.model))?
                }
                _ => {}
            }
        }
        Ok(text)
    }
}

/// What the table and the cards say of a domain that is scored on its training data.
pub(super) fn not_held_out(domain: &str) -> String {
    format!("The scores on {} are not held-out ones: its validation files are its training files.", escape(domain))
}
