//! Keeps the generated parts of the manual equal to the declarations. `UPDATE_DOCS=1 cargo test` rewrites them.

use std::path::Path;

use super::Job;
use super::upstream::{
    ADAMW_NAMES, ALIASES, CONDITIONAL, CPU_SWITCHES, EIGHT_BIT_NAMES, HARMLESS, UNSUPPORTED, UNSUPPORTED_VALUES,
};
use crate::framework::sections::UNSUPPORTED_PATHS;

const MARKER: &str = "<!-- Generated from here on: edit crates/core/src/job and run `UPDATE_DOCS=1 cargo test`. -->\n";

fn assert_page_ends_with(page: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page);
    let text = flashover_files::read_text(&path).unwrap();
    let (written, found) = text.split_once(MARKER).expect("the page has the marker");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return flashover_files::write_atomically(&path, [written, MARKER, generated].concat()).unwrap();
    }
    assert!(found == generated, "docs/{page} is out of date; run `UPDATE_DOCS=1 cargo test -p flashover-core`");
}

fn code<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

fn table<const N: usize>(heading: &str, columns: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: String = rows.map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("\n{heading}\n\n| {} |\n|{}\n{rows}", columns.join(" | "), "---|".repeat(N))
}

#[test]
fn the_key_reference_is_current() {
    let groups = Job::KEYS.chunk_by(|a, b| a.group == b.group).map(|keys| {
        let rows = keys
            .iter()
            .map(|key| [code([key.name]), key.values(), code(key.default_text().as_deref()), key.help().to_owned()]);
        table(&format!("## {}", keys[0].group), ["Key", "Values", "Default", "Meaning"], rows)
    });
    assert_page_ends_with("jobs.md", &groups.collect::<String>());
}

#[test]
fn the_lists_of_upstream_keys_are_current() {
    let keys = UNSUPPORTED.iter().map(|it| [code([it.key]), it.feature.to_owned(), code(it.neutral.iter().copied())]);
    let values = UNSUPPORTED_VALUES.iter().map(|(key, values)| [code([*key]), code(values.iter().copied())]);
    let optimizers = [code(["optim"]), format!("all but {}", code(ADAMW_NAMES.iter().chain(EIGHT_BIT_NAMES).copied()))];
    let paths = UNSUPPORTED_PATHS.iter().map(|(path, feature)| [code([*path]), (*feature).to_owned()]);
    let aliases = ALIASES.iter().copied().chain(CPU_SWITCHES.iter().map(|switch| (*switch, "device: cpu")));
    let harmless = HARMLESS.iter().map(|(reason, names)| [(*reason).to_owned(), code(names.split(' '))]);
    let conditional = CONDITIONAL.iter().map(|(key, accepted)| [code([*key]), (*accepted).to_owned()]);
    let tables = [
        table("## Refused keys", ["Key", "Asks for", "Accepted if null or"], keys),
        table("## Keys that are checked against the job", ["Key", "Accepted"], conditional),
        table("## Refused values", ["Key", "Values"], values.chain([optimizers])),
        table("## Refused plugin paths", ["Path", "Asks for"], paths),
        table("## Other names", ["Key", "Read as"], aliases.map(|(alias, key)| [code([alias]), code([key])])),
        table("## Keys that are ignored, with one notice", ["Why", "Keys"], harmless),
    ];
    assert_page_ends_with("migrating.md", &tables.concat());
}
