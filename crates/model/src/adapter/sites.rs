//! The matrices that can take factors, under the names that transformers 5 has in memory, which are PEFT's.

use std::ops::Range;

use anyhow::Result;
use fancy_regex::Regex;
use flashover_files::{from_value, mistake};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::PREFIX;
use crate::spec::{Kind, ParameterSpec, Spelling, module_of};

pub(super) struct Site<'a> {
    pub(super) spec: &'a ParameterSpec,
    /// A module, or a bare parameter, from the model's root.
    pub(super) path: String,
    /// The modules that hold it in the published checkpoint, of the first expert.
    pub(super) published: Vec<String>,
    /// The same in a layout that has a module for each expert, which jobs written for other tools name.
    pub(super) of_one_expert: Vec<String>,
    pub(super) rows: Range<usize>,
}

impl Site<'_> {
    /// Routers and experts are bare parameters to PEFT, and not modules.
    pub(super) fn is_module(&self) -> bool {
        matches!(self.spec.kind, Kind::Attention | Kind::Projection)
    }

    /// The module that it is, or that has it.
    pub(super) fn module(&self) -> &str {
        if self.is_module() { &self.path } else { self.path.rsplit_once('.').expect("a parameter has a module").0 }
    }

    /// The same within the block that the published checkpoint has, which is where vLLM looks. They differ in Mixtral.
    pub(super) fn served_module(&self) -> String {
        let block = |path: &str| format!(".{}.", within_layer(path, self.spec).split('.').next().unwrap_or_default());
        match self.published.first() {
            Some(published) => self.module().replacen(&block(&self.path), &block(published), 1),
            None => self.module().to_owned(),
        }
    }

    /// What one of its `published` modules would be called in transformers 5.
    pub(super) fn beside(&self, published: &str) -> String {
        match self.spec.kind {
            Kind::Experts => format!("{}.{}", self.module(), last_parts(published, 1)),
            _ => self.module().to_owned(),
        }
    }

    /// In the published checkpoint, and so in transformers 4.
    pub(super) fn has_a_module_per_expert(&self) -> bool {
        self.spec.spellings[0].tensors[0].0.contains('*')
    }

    /// All that a job may call its module.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.path, self.module()]
            .into_iter()
            .chain(self.published.iter().chain(&self.of_one_expert).map(String::as_str))
    }
}

pub(super) fn within_layer<'a>(path: &'a str, spec: &ParameterSpec) -> &'a str {
    path.split_once(&format!(".{}.", spec.layer.unwrap_or(0))).map_or("", |(_, rest)| rest)
}

pub(super) fn last_parts(path: &str, count: usize) -> &str {
    path.rmatch_indices('.').nth(count - 1).map_or(path, |(dot, _)| &path[dot + 1..])
}

pub(super) fn sites_of(specs: &[ParameterSpec]) -> Vec<Site<'_>> {
    let mut sites = Vec::new();
    for spec in specs {
        let (published, in_memory) = (&spec.spellings[0].tensors, &spec.spellings[spec.spellings.len() - 1].tensors);
        match spec.kind {
            // With one spelling, transformers has no such model.
            Kind::Experts | Kind::Router if spec.spellings.len() > 1 => {
                let module = |(name, _): &(String, _)| module_of(name).replace('*', "0");
                let one_by_one =
                    spec.spellings.iter().flat_map(|it| &it.tensors).filter(|(name, _)| name.contains('*'));
                let (published, of_one_expert) =
                    (published.iter().map(module).collect(), one_by_one.map(module).collect());
                let (path, rows) = (in_memory[0].0.clone(), 0..spec.shape[spec.shape.len() - 2]);
                sites.push(Site { spec, path, published, of_one_expert, rows });
            }
            Kind::Attention | Kind::Projection if spec.layer.is_some() => {
                sites.extend(published.iter().scan(0, |end, (name, shape)| {
                    let rows = std::mem::replace(end, *end + shape[0])..*end;
                    Some(Site {
                        spec,
                        path: module_of(name).to_owned(),
                        published: Vec::new(),
                        of_one_expert: Vec::new(),
                        rows,
                    })
                }));
            }
            _ => {}
        }
    }
    sites
}

/// PEFT's rule for a listed name: whole parts from the end.
pub(super) fn is_named(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// How an adapter holds a parameter that is trained whole. A tied embedding may go by the head's name too.
pub(super) fn saved_whole(spec: &ParameterSpec, spelling: usize) -> Spelling {
    Spelling::of(
        spec.spellings[spelling].tensors.iter().map(|(name, shape)| (format!("{PREFIX}{name}"), shape.clone())),
    )
}

/// `rank_pattern` or `alpha_pattern`: the first regular expression that matches whole parts from a path's end counts.
pub(super) struct Pattern<T>(Vec<(Regex, T)>);

impl<T: DeserializeOwned + Copy> Pattern<T> {
    pub(super) fn new(entries: &Map<String, Value>, origin: &str) -> Result<Self> {
        let read = |(key, value): (&String, &Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({key})$"));
            let regex = regex
                .map_err(|_| mistake!("{origin}: `{key:.100}` is not a regular expression that Flashover reads"))?;
            Ok((regex, from_value(value, &format!("{origin}: {key}"))?))
        };
        entries.iter().map(read).collect::<Result<_>>().map(Self)
    }

    pub(super) fn of(&self, path: &str) -> Option<T> {
        self.0.iter().find(|(regex, _)| regex.is_match(path).unwrap_or(false)).map(|(_, value)| *value)
    }

    /// The position of an entry that matches none of the `paths`.
    pub(super) fn unused<'a>(&self, paths: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
        self.0.iter().position(|(regex, _)| !paths.clone().any(|path| regex.is_match(path).unwrap_or(false)))
    }
}
