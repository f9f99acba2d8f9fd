//! The parts of the manual that are generated from the declarations.

use super::Job;
use super::upstream::{
    ADAMW_NAMES, ALIASES, CONDITIONAL, CPU_SWITCHES, EIGHT_BIT_NAMES, HARMLESS, UNSUPPORTED, UNSUPPORTED_VALUES,
};

/// The file name and generated end of each such page, with the keys of the plugins that are linked in.
pub fn reference_pages() -> [(&'static str, String); 2] {
    [("jobs.md", keys()), ("migrating.md", upstream_keys())]
}

fn code<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

fn table<const N: usize>(heading: &str, columns: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: String = rows.map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("\n{heading}\n\n| {} |\n|{}\n{rows}", columns.join(" | "), "---|".repeat(N))
}

fn keys() -> String {
    let groups = Job::keys().chunk_by(|a, b| a.group == b.group).map(|keys| {
        let rows = keys
            .iter()
            .map(|key| [code([key.name]), key.values(), code(key.default_text().as_deref()), key.help().to_owned()]);
        table(&format!("## {}", keys[0].group), ["Key", "Values", "Default", "Meaning"], rows)
    });
    groups.collect()
}

fn upstream_keys() -> String {
    let keys = UNSUPPORTED.iter().map(|it| [code([it.key]), it.feature.to_owned(), code(it.neutral.iter().copied())]);
    let values = UNSUPPORTED_VALUES.iter().map(|(key, values)| [code([*key]), code(values.iter().copied())]);
    let optimizers = [code(["optim"]), format!("all but {}", code(ADAMW_NAMES.iter().chain(EIGHT_BIT_NAMES).copied()))];
    let aliases = ALIASES.iter().copied().chain(CPU_SWITCHES.iter().map(|switch| (*switch, "device: cpu")));
    let harmless = HARMLESS.iter().map(|(reason, names)| [(*reason).to_owned(), code(names.split(' '))]);
    let conditional = CONDITIONAL.iter().map(|(key, accepted)| [code([*key]), (*accepted).to_owned()]);
    let tables = [
        table("## Refused keys", ["Key", "Asks for", "Accepted if null or"], keys),
        table("## Keys that are checked against the job", ["Key", "Accepted"], conditional),
        table("## Refused values", ["Key", "Values"], values.chain([optimizers])),
        table("## Other names", ["Key", "Read as"], aliases.map(|(alias, key)| [code([alias]), code([key])])),
        table(
            "## TRL's keys",
            ["Key", "Becomes"],
            super::trl::KEYS.iter().map(|(key, it)| [code([*key]), (*it).to_owned()]),
        ),
        table("## Keys that are ignored, with one notice", ["Why", "Keys"], harmless),
    ];
    tables.concat()
}
