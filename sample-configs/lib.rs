//! The files of this folder, embedded. `cargo package` takes no file from outside a crate, so the folder is one.

/// A sample file.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// Its file name without the extension.
    pub name: &'static str,
    /// Its path from the repository's root.
    pub path: &'static str,
    /// Its contents. A YAML file's first line is a comment that describes it.
    pub text: &'static str,
}

macro_rules! samples {
    ($folder:literal: $($name:literal),+ $(,)?) => {
        &[$(Sample {
            name: $name,
            path: concat!("sample-configs/", $folder, "/", $name, ".yaml"),
            text: include_str!(concat!($folder, "/", $name, ".yaml")),
        }),+]
    };
}

/// Whole jobs.
pub const JOBS: &[Sample] =
    samples!("jobs": "granite-quick-start", "smollm2-quick-start", "smollm2-dpo", "smollm2-grpo");

/// The rows that those jobs train on.
pub const DATA: &[Sample] = &[
    Sample { name: "pirate", path: "sample-configs/data/pirate.jsonl", text: include_str!("data/pirate.jsonl") },
    Sample { name: "inviting", path: "sample-configs/data/inviting.jsonl", text: include_str!("data/inviting.jsonl") },
];

/// Plans for `flashover experts`.
pub const STUDIES: &[Sample] = samples!("studies": "pythia");

/// A framework file for each combination of the bundled plugins.
pub const FRAMEWORKS: &[Sample] = samples!("frameworks":
    "scattermoe",
    "padding-free",
    "fused-ops",
    "scattermoe-padding-free",
    "scattermoe-fused-ops",
    "padding-free-fused-ops",
    "scattermoe-padding-free-fused-ops",
    "padding-free-multipack",
    "expert-parallel",
    "expert-parallel-padding-free",
    "expert-parallel-fused-ops",
    "expert-parallel-padding-free-fused-ops",
    "nf4",
    "nf4-padding-free",
    "nf4-fused-ops",
    "nf4-padding-free-fused-ops",
    "gptq",
    "gptq-padding-free",
    "gptq-fused-ops",
    "gptq-padding-free-fused-ops",
);
