//! Tells from its first bytes that a file does not hold what its name says.

use infer::MatcherType;
use serde_json::Value;

use super::file::extension;
use super::{DataFile, Format, csv};

const AS_IT_IS: &str = "to learn it as it stands, give it `builder: text` in a data_config";
pub(super) const NUL_CAUSES: &str =
    "so it is not text: it is damaged, binary, or UTF-16 without a byte-order mark; save it again as UTF-8";

/// What is wrong and how to cure it, worded to follow the file's name. `is_meant` says that the user named the format.
pub(super) fn objection(head: &[u8], file: &DataFile, is_meant: bool) -> Option<String> {
    if head.starts_with(b"version https://git-lfs") {
        return Some("is a Git LFS pointer and holds no data; run `git lfs pull` in its repository".into());
    }
    let is_textual = !matches!(file.format, Format::Parquet | Format::Arrow);
    for (format, magic, name) in [(Format::Parquet, &b"PAR1\x15"[..], "parquet"), (Format::Arrow, b"ARROW1\0", "arrow")]
    {
        if head.starts_with(magic) {
            return (format != file.format).then(|| format!("holds {name} data; rename it to end in .{name}"));
        }
    }
    // Text may start with the few letters that mark a binary format. The head may end inside a character.
    let is_binary = head.contains(&0) || std::str::from_utf8(head).is_err_and(|error| error.error_len().is_some());
    if let Some(kind) = infer::get(head).filter(|_| is_binary || head.starts_with(b"%PDF-")) {
        match (kind.matcher_type(), kind.extension()) {
            (MatcherType::Doc, _) => return Some("is a spreadsheet or document; export it as CSV or text".into()),
            (MatcherType::Archive | MatcherType::Book, name) => {
                return Some(format!("is a {name} file under another name; unpack it or export its text"));
            }
            _ => {}
        }
    }
    if is_textual && memchr::memchr_iter(0, head).count() > (head.len() / 10).max(3) {
        return Some(format!("is full of NUL bytes, {NUL_CAUSES}"));
    }
    if is_meant && file.format == Format::Text {
        return None;
    }
    let text = head.trim_ascii_start();
    let otherwise = if file.format == Format::Text { format!("; or, {AS_IT_IS}") } else { String::new() };
    let opens_with = |tag: &str| text.get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag.as_bytes()));
    if opens_with("<!doctype html") || opens_with("<html") {
        Some(format!("is a web page, as a failed download leaves; fetch the raw file{otherwise}"))
    } else if file.format != Format::Json && holds_json(text) {
        Some(format!("holds JSON; rename it to end in .jsonl{otherwise}"))
    } else if !is_textual && head.is_empty() {
        Some("is empty; save or download it again".into())
    } else if file.format != Format::Csv && !text.starts_with(b"[") && !text.starts_with(b"{") && !is_binary {
        // Markdown has tables of its own.
        let is_table = extension(&file.path).as_deref() != Some("md") && csv::is_table(head);
        is_table.then(|| format!("holds a table; rename it to end in .csv, or in .tsv for tabs{otherwise}"))
    } else {
        None
    }
}

/// Whether `head` starts with a row or a list of rows, which may go on past its end.
fn holds_json(head: &[u8]) -> bool {
    let first_row = head.strip_prefix(b"[").unwrap_or(head).trim_ascii_start();
    let has_key = first_row.strip_prefix(b"{").is_some_and(|rest| rest.trim_ascii_start().starts_with(b"\""));
    let parsed = || serde_json::Deserializer::from_slice(first_row).into_iter::<Value>().next();
    has_key && parsed().is_some_and(|row| row.map_or_else(|error| error.is_eof(), |_| true))
}
