//! `init` and `new-plugin`: files to start from. Neither replaces anything.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_files::{create_folder_of, did_you_mean, read_text, refuse, write_atomically};
use flashover_samples::{DATA, JOBS};
use serde_json::json;

use crate::console::print_line;

/// The manifest has another name here, since `cargo package` leaves out any folder that holds one.
const PLUGIN_TEMPLATE: [(&str, &str); 4] = [
    ("Cargo.toml", concat!(include_str!("../template/manifest.toml"), "\n", include_str!("../template/profile.toml"))),
    ("framework.yaml", include_str!("../template/framework.yaml")),
    ("src/lib.rs", include_str!("../template/lib.rs")),
    ("src/main.rs", include_str!("../template/main.rs")),
];
/// Each crate that a plugin with a kernel, a callback or an objective depends on, and its folder in Flashover's sources.
const CRATES: [(&str, &str); 7] = [
    ("flashover", "crates/flashover"),
    ("flashover-backend", "crates/backend"),
    ("flashover-core", "crates/core"),
    ("flashover-cuda", "crates/cuda"),
    ("flashover-data", "crates/data"),
    ("flashover-model", "crates/model"),
    ("flashover-slots", "crates/slots"),
];
/// Names that Cargo, Rust or the template's dependencies have taken.
const TAKEN_NAMES: &str = "abstract alloc anyhow as async await become box break build const continue core crate deps \
    do dyn else enum examples extern false final fn for gen if impl in incremental let loop macro match mod move mut \
    override priv proc_macro pub ref return self serde serde_json static std struct super test trait true try type \
    typeof unsafe unsized use virtual where while yield";

pub(crate) fn init(sample: &str) -> Result<()> {
    let Some(job) = JOBS.iter().find(|job| job.name == sample) else {
        refuse!("no sample job is named `{sample}`{}", did_you_mean(sample, JOBS.iter().map(|job| job.name)));
    };
    let data = DATA.iter().find(|data| job.text.contains(data.path)).expect("each sample job has sample data");
    let data_file = format!("{}.jsonl", data.name);
    let job = job.text.replace(data.path, &data_file);
    write_new(&[("job.yaml".into(), job), (data_file.as_str().into(), data.text.to_owned())])?;
    print_line(format_args!("wrote job.yaml and {data_file}; now run `flashover train job.yaml`"))
}

#[derive(clap::Args)]
pub(crate) struct PluginArguments {
    /// The name of the crate and of its new folder, such as fast-swiglu
    name: String,
    /// A clone of Flashover for the crate to depend on [default: the sources that this program was built from]
    #[arg(long, value_name = "FOLDER")]
    source: Option<PathBuf>,
}

pub(crate) fn new_plugin(PluginArguments { name, source }: &PluginArguments) -> Result<()> {
    let identifier = name.replace('-', "_");
    check_name(name, &identifier)?;
    let source = sources(source.as_deref())?;
    let dependency = |(name, folder): (&str, &str)| match &source {
        Some(root) => format!("{name} = {{ path = {} }}", json!(root.join(folder).to_string_lossy())),
        None => format!("{name} = \"{}\"", env!("CARGO_PKG_VERSION")),
    };
    let dependencies = CRATES.map(dependency).join("\n");
    let fill = |text: &str| {
        text.replace("plugin-name", name).replace("plugin_name", &identifier).replace("# flashover", &dependencies)
    };
    let mut files = PLUGIN_TEMPLATE.map(|(file, text)| (Path::new(name).join(file), fill(text))).to_vec();
    if let Some(root) = &source {
        // The versions that Flashover is tested with. Cargo drops those that the crate does not need.
        files.push((Path::new(name).join("Cargo.lock"), read_text(&root.join("Cargo.lock"))?));
    }
    write_new(&files)?;
    print_line(format_args!(
        "wrote the crate {name}; `cargo test --release` there checks its slot against the plain one"
    ))
}

fn check_name(name: &str, identifier: &str) -> Result<()> {
    let is_allowed = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '_';
    if !identifier.starts_with(|first: char| first.is_ascii_lowercase()) || !identifier.chars().all(is_allowed) {
        refuse!("`{name}` cannot name a crate; use lower-case letters, digits, - and _, starting with a letter");
    }
    let plugins = flashover_core::Registration::all()?;
    let mut taken = TAKEN_NAMES.split(' ').chain(plugins.iter().map(|plugin| plugin.name()));
    if taken.any(|taken| taken == identifier) || CRATES.iter().any(|(own, _)| own.replace('-', "_") == identifier) {
        refuse!("the name `{name}` is taken by Rust, a dependency or a bundled plugin; choose another");
    }
    Ok(())
}

/// `None` if this program came from packaged crates, or its sources are gone.
fn sources(given: Option<&Path>) -> Result<Option<PathBuf>> {
    let is_clone = |root: &&Path| CRATES.iter().all(|(_, folder)| root.join(folder).join("Cargo.toml").is_file());
    match given {
        Some(root) if is_clone(&root) => Ok(Some(std::path::absolute(root)?)),
        Some(root) => refuse!("--source {} is not the root of a clone of Flashover", root.display()),
        None => Ok(Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).filter(is_clone).map(Path::to_owned)),
    }
}

fn write_new(files: &[(PathBuf, String)]) -> Result<()> {
    if let Some((path, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        refuse!("{} exists already, so nothing was written; move it, or work in another folder", path.display());
    }
    files.iter().try_for_each(|(path, text)| {
        create_folder_of(path)?;
        write_atomically(path, text)
    })
}
