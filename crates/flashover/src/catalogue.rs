//! `plugins`, `configs` and `arguments`: what this program has linked in and embedded.

use anyhow::Result;
use flashover_core::Registration;
use flashover_files::{did_you_mean, mistake, parse_document, to_yaml};
use flashover_samples::{FRAMEWORKS, JOBS, STUDIES, Sample};
use serde_json::{Value, json};

use crate::console::{print, print_table};

/// The job key that stands for each section of a framework file, and how many of the section's first values it takes.
const KEYS_OF_SECTIONS: [(&str, &str, usize); 7] = [
    ("fast_moe", "/plugins/training/moe/scattermoe", 1),
    ("padding_free", "/plugins/training/attention/padding_free", 1),
    ("multipack", "/plugins/training/dataloader/multipack", 1),
    ("fast_kernels", "/plugins/training/fused_ops_and_kernels", 3),
    ("fast_kernels", "/plugins/peft/quantization/fused_ops_and_kernels", 3),
    ("bnb_qlora", "/plugins/peft/quantization/bitsandbytes", 1),
    ("auto_gptq", "/plugins/peft/quantization/auto_gptq", 1),
];

pub(crate) fn plugins() -> Result<()> {
    let mut rows = Vec::new();
    for plugin in Registration::all()? {
        let default = if plugin.is_on_by_default() { "on" } else { "off" };
        let objective = plugin.objective().map(|name| format!("objective: {name}"));
        for (index, path) in objective.as_deref().into_iter().chain(plugin.paths().map(|path| path as &str)).enumerate()
        {
            let row =
                if index == 0 { [plugin.name(), default, path, plugin.description()] } else { ["", "", path, ""] };
            rows.push(row.map(str::to_owned));
        }
    }
    print_table(["PLUGIN", "DEFAULT", "PATH", "DESCRIPTION"], rows)
}

pub(crate) fn configs(name: Option<&str>) -> Result<()> {
    if let Some(name) = name {
        return print(find(name)?.text);
    }
    let row = |sample: &Sample| {
        let description = sample.text.lines().next().unwrap_or_default().trim_start_matches("# ");
        [sample.name, sample.path, description].map(str::to_owned)
    };
    print_table(["NAME", "FILE", "DESCRIPTION"], samples().map(row).collect())
}

/// For a framework file, a job with the same plugins that needs no file beside it.
pub(crate) fn arguments(name: &str) -> Result<()> {
    let sample = find(name)?;
    if FRAMEWORKS.iter().all(|framework| framework.name != name) {
        return print(sample.text);
    }
    let framework = parse_document(sample.text, sample.path)?;
    let mut job = json!({
        "output_dir": "out",
        "save_model_dir": "out/model",
        "num_train_epochs": 1,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 16,
        "learning_rate": 5e-5,
    });
    for (key, section, count) in KEYS_OF_SECTIONS {
        if let Some(Value::Object(settings)) = framework.pointer(section) {
            job[key] = settings.values().take(count).cloned().collect();
        }
    }
    if framework.pointer("/plugins/peft").is_some() {
        (job["peft_method"], job["learning_rate"]) = ("lora".into(), 2e-4.into());
    }
    if let Some(degree) = job["fast_moe"][0].as_u64().filter(|&degree| degree > 1) {
        job["num_processes"] = degree.into();
    }
    print(format_args!("# Add model_name_or_path and training_data_path, here or as flags.\n{}", to_yaml(&job)?))
}

fn samples() -> impl Iterator<Item = &'static Sample> {
    JOBS.iter().chain(STUDIES).chain(FRAMEWORKS)
}

fn find(name: &str) -> Result<&'static Sample> {
    let unknown = || mistake!("no sample is named `{name}`{}", did_you_mean(name, samples().map(|sample| sample.name)));
    samples().find(|sample| sample.name == name).ok_or_else(unknown)
}
