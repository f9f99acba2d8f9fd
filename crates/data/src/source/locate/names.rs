//! What a file's name says that it is.

use std::collections::HashSet;
use std::path::Path;

use crate::source::read::{Format, extension};

/// Files that `datasets` keeps beside data.
const BOOKKEEPING: [&str; 5] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"];
/// With any extension of text.
const PAPERWORK: [&str; 8] =
    ["readme", "license", "licence", "copying", "notice", "changelog", "citation", "contributing"];
/// Unlike paperwork, these are data among files of their own extension.
const DESCRIPTIONS: [&str; 7] = ["metadata", "dataset-metadata", "meta", "manifest", "schema", "notes", "requirements"];
const ARCHIVES: [&str; 7] = ["zip", "xz", "bz2", "lz4", "7z", "br", "tar"];
const SPREADSHEETS: [&str; 3] = ["xlsx", "xls", "ods"];

pub(super) fn file_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// In lower case, without the extensions of its format and its wrapping.
fn without_extensions(name: &str) -> String {
    let mut name = name.to_lowercase();
    while let Some((rest, last)) = name.rsplit_once('.') {
        let is_wrapping = ARCHIVES.contains(&last) || ["gz", "zst"].contains(&last);
        if !is_wrapping && !is_spreadsheet(&name) && Format::of(Path::new(&name)).is_none() {
            break;
        }
        name = rest.to_owned();
    }
    name
}

/// The same, and without its folder.
fn stem(name: &str) -> String {
    without_extensions(file_name(name))
}

/// The first of `wrapped` that has not been unpacked or exported to a `data` file, or a folder of them, of its own name.
pub(super) fn first_without_twin<'a>(wrapped: impl IntoIterator<Item = &'a str>, data: &[&str]) -> Option<&'a str> {
    let folders = data.iter().flat_map(|name| name.match_indices('/').map(|(end, _)| name[..end].to_lowercase()));
    let twins: HashSet<_> = data.iter().map(|name| without_extensions(name)).chain(folders).collect();
    wrapped.into_iter().find(|name| !twins.contains(&without_extensions(name)))
}

/// Such as `.git`, `__MACOSX`, and the `~$` files that Office keeps beside an open one.
pub(super) fn is_hidden(part: &str) -> bool {
    part.starts_with('.') || part.starts_with("__") || part.starts_with("~$") || part == "lost+found"
}

/// `format` is the one that the user named, which a file without a known extension is taken to have.
pub(super) fn is_data(name: &str, format: Option<Format>) -> bool {
    let (file, own) = (file_name(name).to_lowercase(), Format::of(Path::new(name)));
    let has_format = own.or(format).is_some_and(|own| format.is_none_or(|format| format == own));
    // `datasets` leaves the results of `map` beside the data that it saves.
    let is_cache = file.starts_with("cache-") && file.ends_with(".arrow");
    // A translation is `README.zh.md`, but `notice.2024.txt` may be one of many.
    let is_dated = file.contains(|letter: char| letter.is_ascii_digit()) && !file.starts_with("licen");
    let is_named_so = !is_dated && file.split('.').next().is_some_and(|first| PAPERWORK.contains(&first));
    let is_paperwork = own.is_none_or(|own| own == Format::Text) && is_named_so;
    has_format && !is_cache && !is_paperwork && !BOOKKEEPING.contains(&file.as_str())
}

/// `names` without those, such as `metadata.json` or `notes.txt`, that only describe the others.
pub(super) fn without_descriptions(mut names: Vec<&str>) -> Vec<&str> {
    let may_describe = |name: &str| DESCRIPTIONS.contains(&stem(name).as_str());
    let extensions = names.iter().filter(|name| !may_describe(name)).map(|name| extension(Path::new(name)));
    let extensions: HashSet<_> = extensions.collect();
    let is_like_data = |name: &str| {
        extensions.contains(&extension(Path::new(name))) && !file_name(name).to_lowercase().ends_with("metadata.json")
    };
    names.retain(|name| extensions.is_empty() || !may_describe(name) || is_like_data(name));
    names
}

/// Whether it is data in a wrapping that is not read, such as `rows.jsonl.xz`.
pub(super) fn is_packed(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(inner, outer)| ARCHIVES.contains(&outer) && is_data(inner, None))
}

/// Whether a file may hold data that its name does not show.
pub(super) fn may_hold_data(name: &str) -> bool {
    is_spreadsheet(name) || [".zip", ".7z", ".tar", ".tar.gz", ".tgz"].iter().any(|end| name.ends_with(end))
}

fn is_spreadsheet(name: &str) -> bool {
    extension(Path::new(name)).is_some_and(|extension| SPREADSHEETS.contains(&extension.as_str()))
}

/// `data/train` and 4, for `data/train-00001-of-00004.parquet`.
pub(super) fn shard_series(name: &str) -> Option<(&str, usize)> {
    let (before, after) = name.rsplit_once("-of-")?;
    let ((series, number), total) = (before.rsplit_once('-')?, after.get(..5)?);
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(number) && is_number(total)).then_some((series, total.parse().ok()?))
}
