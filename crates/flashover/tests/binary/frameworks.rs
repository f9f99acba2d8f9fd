//! What a framework file turns on.

use crate::sandbox::{Ran, Sandbox};

/// The log of a dry run with these `plugins`.
fn log_with(plugins: &str, flags: &str) -> String {
    let sandbox = Sandbox::with_fixture("granite_moe");
    sandbox.write("plugins.yaml", format!("plugins: {plugins}"));
    let ran =
        sandbox.run(&format!("train job.json --dry_run --acceleration_framework_config_file plugins.yaml {flags}"));
    ran.succeeded();
    ran.stderr
}

const ALL_FUSED: &str = "replaces the plain head, norm, rotary";

#[test]
fn a_file_that_names_one_plugin_gets_the_others_unless_it_says_no() {
    let log = log_with("{training: {moe: {scattermoe: {ep_degree: 1}}}}", "");
    assert!(log.contains(ALL_FUSED) && log.contains("padding_free is active (automatic)"), "{log}");
    let log = log_with("{training: {fused_ops_and_kernels: false}}", "");
    assert!(!log.contains("fused_ops_and_kernels is") && log.contains("scattermoe is active"), "{log}");
}

#[test]
fn an_empty_section_turns_all_of_its_plugin_on() {
    let empty = "{training: {fused_ops_and_kernels: {}, moe: {scattermoe: {}}, attention: {padding_free: {}}}, \
                 peft: {quantization: {bitsandbytes: {}}}}";
    let log = log_with(empty, "--acceleration listed --peft_method lora");
    for said in [ALL_FUSED, "the plain experts", "the plain batching", "the plain loader"] {
        assert!(log.contains(said), "{log}");
    }
}

#[test]
fn fused_operations_that_a_section_leaves_out_follow_acceleration() {
    let partial = "{training: {fused_ops_and_kernels: {fast_loss: true, fast_rope_embeddings: false}}}";
    assert!(log_with(partial, "").contains("the plain head, norm\n"));
    assert!(log_with(partial, "--acceleration listed").contains("the plain head\n"));
}

#[test]
fn the_log_credits_no_plugin_with_a_slot_that_the_model_never_calls() {
    let ran = Sandbox::with_fixture("gpt_neox").run("train job.json --dry_run --fast_kernels true true true");
    assert!(ran.stderr.contains("the plain activation, head, norm\n") && ran.stderr.contains("own rotary"), "{ran:?}");
}

#[test]
fn a_key_does_not_displace_the_four_bit_weights_of_the_variables_file() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    sandbox.write("nf4.yaml", "plugins: {peft: {quantization: {bitsandbytes: {}}}}");
    let run = |flags| {
        let mut command = sandbox.command(&format!("train job.json --dry_run --peft_method lora --fast_moe 1 {flags}"));
        Ran::of(command.env("ACCELERATION_FRAMEWORK_CONFIG_FILE", "nf4.yaml"))
    };
    run("").failed(1, "and with it the plugin bitsandbytes");
    run("--bnb_qlora nf4").succeeded();
}
