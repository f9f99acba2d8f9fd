//! The files under a folder, through links, without those that are hidden or that a run wrote.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_files::{Blame, mistake, printable, printable_path};
use glob::{MatchOptions, Pattern};
use walkdir::WalkDir;

use super::names::{is_data, is_hidden};
use super::outputs::Outputs;

/// As in a shell and in `datasets`, `*` stays within one name and passes over hidden ones.
pub(super) const MATCHING: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// Each with its name below `folder`, in the order of a glob. A folder that two ways lead to is entered once.
pub(super) fn files_under(folder: &Path, glob: Option<&Glob>, outputs: &Outputs) -> Result<Vec<(String, PathBuf)>> {
    let root = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let real = |path: &Path| path.canonicalize().map_err(|error| unreadable(path, &error));
    let real_root = real(root)?;
    let is_output = outputs.include(&real_root);
    let (mut files, mut entered) = (Vec::new(), HashSet::new());
    let mut entries = WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let path = entry.as_ref().map_or_else(|error| error.path().unwrap_or(root), walkdir::DirEntry::path);
        let relative = path.strip_prefix(root)?.to_owned();
        let parts: Vec<_> = relative.iter().map(name_of).collect();
        let name = parts.join("/");
        let is_shown = glob.map_or_else(|| !parts.iter().any(|part| is_hidden(part)), |glob| glob.may_reach(&parts));
        let is_wanted = is_shown && !(is_output && outputs.wrote(&real_root, &name));
        match &entry {
            Ok(entry) if entry.file_type().is_dir() => {
                let inner = is_wanted.then(|| real(path)).transpose()?;
                // A link to a folder above would take in everything beside the data.
                let inner = inner.filter(|inner| !real_root.starts_with(inner) && entered.insert(inner.clone()));
                if inner.as_ref().is_none_or(|inner| outputs.include(inner)) {
                    entries.skip_current_dir();
                    if inner.is_some() {
                        tracing::info!("Leaving out {}, which holds a run's output", printable_path(path));
                    }
                }
            }
            Ok(_) if is_wanted && !outputs.include(&real(path)?) => files.push((name, folder.join(relative))),
            // A loop leads to files that are read anyway, and a broken link named as a picture to none.
            Err(error) if is_wanted && (path.is_dir() || path.extension().is_none() || is_data(&name, None)) => {
                error.io_error().map_or(Ok(()), |error| Err(unreadable(path, error)))?;
            }
            _ => {}
        }
    }
    Ok(files)
}

/// Different names stay different, even if they are not UTF-8.
fn name_of(part: &std::ffi::OsStr) -> String {
    part.to_str().map_or_else(|| part.as_encoded_bytes().escape_ascii().to_string(), Into::into)
}

fn unreadable(path: &Path, error: &std::io::Error) -> anyhow::Error {
    mistake!("cannot read {}: {error}; make it readable, or move it out of the data", printable_path(path))
}

pub(super) fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

pub(super) struct Glob {
    /// The folders that it starts with, which exist under those very names.
    pub base: PathBuf,
    /// What follows them, as a whole and name by name.
    whole: Pattern,
    parts: Vec<Pattern>,
}

impl Glob {
    pub fn new(text: &str) -> Result<Self> {
        let base = Path::new(text).ancestors().find(|base| base.is_dir()).unwrap_or(Path::new(""));
        let parts: Vec<_> = Path::new(text).strip_prefix(base)?.iter().map(name_of).collect();
        let pattern = |part: &String| {
            Pattern::new(part).with_context(|| format!("{} is not a glob", printable(text))).users_mistake()
        };
        let whole = pattern(&parts.join("/"))?;
        Ok(Self { base: base.into(), whole, parts: parts.iter().map(pattern).collect::<Result<_>>()? })
    }

    pub fn matches(&self, name: &str) -> bool {
        self.whole.matches_with(name, MATCHING)
    }

    /// The outermost folder of the file `name` that matches.
    pub fn matching_folder<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.match_indices('/').map(|(at, _)| &name[..at]).find(|folder| self.matches(folder))
    }

    /// Whether the path with these `names` could match, lead to a match, or lie in a folder that matches.
    fn may_reach(&self, names: &[String]) -> bool {
        let fixed = self.parts.iter().take_while(|part| part.as_str() != "**");
        let is_spelt_out = |name: &str| self.parts.iter().any(|part| is_hidden(part.as_str()) && part.matches(name));
        fixed.zip(names).all(|(part, name)| part.matches(name))
            && names.iter().all(|name| !is_hidden(name) || is_spelt_out(name))
    }
}
