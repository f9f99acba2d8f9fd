//! `selftest`: every kernel against its plain version, or only through the compiler.

use anyhow::{Result, ensure};
use flashover_backend::Device;
use flashover_backend::check::Finding;
use flashover_core::{DeviceChoice, Framework, Job, LogLevel, Registration};
use flashover_cuda::{ARCHITECTURES, Element, Module, Target, registered_modules};
use flashover_files::{did_you_mean, from_value, refuse};
use flashover_model::Config;
use flashover_slots::check::LARGE_OFFSETS_BYTES;
use rayon::prelude::*;
use serde_json::json;

use crate::console::{self, print_line, print_table};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Where to run the checks
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu", "cuda"])]
    device: String,
    /// Only compiles every kernel for each supported GPU; needs NVRTC but no GPU
    #[arg(long = "compile_only", alias = "compile-only", conflicts_with_all = ["device", "only", "kernels", "verbose"])]
    compile_only: bool,
    /// Runs only these checks: backend, plain, model, large_offsets, or a plugin's name
    #[arg(long, value_name = "NAME", num_args = 1..)]
    only: Vec<String>,
    /// Runs only this set of a GPU's kernels
    #[arg(long, value_parser = [HOPPER, PORTABLE, FLOAT32], ignore_case = true)]
    kernels: Option<String>,
    /// Prints every comparison, not only those that fail
    #[arg(long)]
    verbose: bool,
}

/// Compares burn on the GPU with burn on the CPU. It is slow to compile and the same for each set of bf16 kernels.
const PLAIN: &str = "plain";
const MODEL: &str = "model";
/// Runs the default-on plugins on tensors of more than 2^32 values, which only a large GPU holds.
const LARGE_OFFSETS: &str = "large_offsets";

const HOPPER: &str = "Hopper";
const PORTABLE: &str = "portable";
/// The kernels as they are compiled for a model that computes in float32.
const FLOAT32: &str = "float32";
/// What such a model runs on. Another plugin is checked in float32 only if both it and that set are asked for.
const FLOAT32_CHECKS: &[&str] =
    &["backend", PLAIN, MODEL, "auto_gptq", "bitsandbytes", "flash_attention", "fused_ops_and_kernels"];

type Check = Box<dyn Fn(Device) -> Result<Vec<Finding>>>;

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    console::start_log(LogLevel::Passive);
    if arguments.compile_only {
        return compile_everything();
    }
    let mut checks = checks(&arguments.only)?;
    let choice: DeviceChoice = from_value(&arguments.device.as_str().into(), "--device")?;
    let device = flashover_trainer::choose_device(choice, 0)?;
    if checks.iter().any(|(name, _)| *name == LARGE_OFFSETS)
        && (device == Device::Cpu || device.available_bytes()? < LARGE_OFFSETS_BYTES)
    {
        let need = format!("{LARGE_OFFSETS} needs a GPU with {} GiB free", LARGE_OFFSETS_BYTES >> 30);
        if !arguments.only.is_empty() {
            refuse!("{need}");
        }
        tracing::info!("{need}, and is left out");
        checks.retain(|(name, _)| *name != LARGE_OFFSETS);
    }

    let mut sets = kernel_sets(device).to_vec();
    if let Some(wanted) = &arguments.kernels {
        sets.retain(|set| set.eq_ignore_ascii_case(wanted));
        if sets.is_empty() {
            refuse!("{device} has no {wanted} kernels; leave --kernels out");
        }
    }
    let is_all_named = arguments.kernels.is_some() && !arguments.only.is_empty();

    let mut rows = Vec::new();
    let mut failures = 0;
    for (round, &kernels) in sets.iter().enumerate() {
        if let Device::Cuda(gpu) = device {
            gpu.set_portable_only(kernels == PORTABLE);
        }
        let device = if kernels == FLOAT32 { device.in_float32() } else { device };
        let applies = |name: &str| match kernels {
            FLOAT32 => is_all_named || FLOAT32_CHECKS.contains(&name),
            // Both compare a GPU with the CPU.
            _ if device == Device::Cpu => ![PLAIN, MODEL].contains(&name),
            _ => name != PLAIN || round == 0,
        };
        for (name, check) in checks.iter().filter(|(name, _)| applies(name)) {
            tracing::info!("checking {name} on the {kernels} kernels");
            let (findings, verdict) = match check(device) {
                Ok(findings) if findings.is_empty() => (findings, "no checks"),
                Ok(findings) if findings.iter().all(Finding::passed) => (findings, "ok"),
                Ok(findings) => (findings, "FAILED"),
                Err(error) => {
                    print_line(format_args!("{name}, {kernels}: {error:#}"))?;
                    (Vec::new(), "FAILED")
                }
            };
            for finding in findings.iter().filter(|finding| arguments.verbose || !finding.passed()) {
                print_line(format_args!("{name}, {kernels}: {finding}"))?;
            }
            failures += usize::from(verdict == "FAILED");
            let worst = findings.iter().map(|finding| finding.error.abs()).max_by(f64::total_cmp);
            let worst = worst.map(|error| format!("{error:.1e}")).unwrap_or_default();
            rows.push([*name, kernels, &findings.len().to_string(), &worst, verdict].map(str::to_owned));
        }
    }
    if rows.is_empty() {
        refuse!("{} cannot be checked on {device} with these kernels", arguments.only.join(" and "));
    }
    print_table(["CHECK", "KERNELS", "COMPARISONS", "LARGEST ERROR", "RESULT"], rows)?;
    ensure!(failures == 0, "{failures} of the checks failed on {device}");
    Ok(())
}

fn checks(only: &[String]) -> Result<Vec<(&'static str, Check)>> {
    let mut checks: Vec<(_, Check)> = vec![
        ("backend", Box::new(flashover_backend::check::backend)),
        (PLAIN, Box::new(flashover_slots::check::plain)),
        (MODEL, Box::new(flashover_model::check_kernels)),
    ];
    for plugin in Registration::all()? {
        checks.push((plugin.name(), Box::new(move |device| plugin.self_test(device))));
    }
    checks.push((LARGE_OFFSETS, Box::new(large_offsets)));
    if let Some(unknown) = only.iter().find(|wanted| checks.iter().all(|(name, _)| name != wanted)) {
        refuse!("no check is named `{unknown}`{}", did_you_mean(unknown, checks.iter().map(|(name, _)| *name)));
    }
    checks.retain(|(name, _)| only.is_empty() || only.iter().any(|wanted| wanted == name));
    Ok(checks)
}

fn large_offsets(device: Device) -> Result<Vec<Finding>> {
    // Any mixture of experts turns every default-on plugin on.
    let model = json!({
        "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "vocab_size": 128, "hidden_size": 1024,
        "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8,
    });
    let framework = Framework::new(&Job::default(), &Config::from_json(model, LARGE_OFFSETS)?, device, 1)?;
    flashover_slots::check::large_offsets(&framework.setup().slots, device)
}

fn kernel_sets(device: Device) -> &'static [&'static str] {
    match device {
        Device::Cpu => &["CPU"],
        Device::Cuda(gpu) if gpu.use_hopper_kernels() => &[HOPPER, PORTABLE, FLOAT32],
        Device::Cuda(_) => &[PORTABLE, FLOAT32],
    }
}

fn compile_everything() -> Result<()> {
    let in_each_format = |module: &'static Module| module.formats().iter().map(move |&format| (module, format));
    let modules: Vec<_> = registered_modules().into_iter().flat_map(in_each_format).collect();
    let compiled: Vec<Vec<_>> = modules
        .par_iter()
        .map(|&(module, format)| {
            let supported = ARCHITECTURES.par_iter().filter(|&&capability| module.supports(capability));
            let compile = |capability| module.compile(Target { capability, format });
            supported.map(|&(major, minor)| (format!("sm_{major}{minor}"), compile((major, minor)))).collect()
        })
        .collect();

    let mut rows = Vec::new();
    let mut first_error = None;
    for ((module, format), results) in modules.iter().zip(compiled) {
        let (mut passed, mut failed) = (Vec::new(), Vec::new());
        for (architecture, result) in results {
            if result.is_ok() { &mut passed } else { &mut failed }.push(architecture);
            first_error = first_error.or(result.err());
        }
        let format = if *format == Element::F32 { FLOAT32 } else { "bf16" };
        rows.push([module.name().to_owned(), format.to_owned(), passed.join(" "), failed.join(" ")]);
    }
    print_table(["KERNELS", "FORMAT", "COMPILED FOR", "FAILED FOR"], rows)?;
    first_error.map_or(Ok(()), Err)
}
