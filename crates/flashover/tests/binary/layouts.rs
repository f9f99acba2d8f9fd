//! ZeRO stage 3, context parallelism and their combinations on MPI processes, against one process and transformers.

use crate::checkpoints::checkpoints;
use crate::offloading::{OVERHEAD_MIB, deep_llama, rehearsing};
use crate::parity::assert_matches_transformers;
use crate::ranks::{LONG_JOB, assert_same_gradients, assert_same_training, on, trained};
use crate::running::{Running, signal};
use crate::sandbox::Sandbox;
use crate::tensors::{Tensors, assert_numbers_close, edit_weights};

/// Flags for steps of four micro-batches of one row, with `sharing` of the `ranks` on each.
fn sharing(ranks: usize, sharing: usize) -> String {
    format!("{} --num_processes {ranks} --context_parallel_size {sharing}", on(ranks / sharing))
}

/// A dense family, a mixture with its balance loss, a mixture with windows and sinks, and both scans.
#[test]
fn each_layout_and_their_combinations_train_and_score_as_one_process_does() {
    for (fixture, has_experts) in [
        ("llama_biased", false),
        ("mixtral_balanced", true),
        ("gpt_oss_moe", true),
        ("qwen3_5_moe", true),
        ("granite_hybrid_moe", true),
    ] {
        let scored = "--validation_data_path rows.jsonl --max_steps 3";
        let alone = trained(fixture, |_| {}, &format!("{} {scored}", on(1)));
        let experts = if has_experts { "--fast_moe 2" } else { "" };
        for flags in [
            format!("{} --zero_stage 3", on(2)),
            format!("{} --zero_stage 3 {experts} --gradient_checkpointing true", on(4)),
            sharing(2, 2),
            format!("{} {experts} --gradient_checkpointing true", sharing(4, 4)),
            format!("{} --zero_stage 3 {experts} {}", sharing(4, 2), rehearsing("all")),
        ] {
            let (together, label) =
                (trained(fixture, |_| {}, &format!("{flags} {scored}")), format!("{fixture} {flags}"));
            assert_same_gradients(&together, &alone, &label);
            assert_same_training(&together, &alone, &label);
        }
    }
}

/// The rows of a step are packed into one pass, or padded, and the ranks' parts cut through them.
#[test]
fn other_families_match_their_oracle_with_shared_sequences_and_divided_weights() {
    for (fixture, flags) in [
        ("mistral", "4"),
        ("gemma4_edge", "4"),
        ("gemma4_moe", "2 --fast_moe 2"),
        ("moonlight_moe", "2 --fast_moe 2"),
        ("ministral3_text", "2"),
        ("gpt_neox", "2"),
        ("lfm2_moe", "4"),
        ("nemotron_h_moe", "4 --acceleration none"),
        ("qwen3_next_moe", "2 --acceleration none"),
    ] {
        let ranks = &flags[..1];
        assert_matches_transformers(
            fixture,
            &format!("--zero_stage 3 --num_processes {ranks} --context_parallel_size {flags}"),
        );
    }
}

#[test]
fn adapters_packed_weights_and_chosen_experts_train_on_divided_weights() {
    let lora = "--peft_method lora --target_modules all-linear --lora_dropout 0";
    for (fixture, model, job) in [
        ("granite_moe", None, format!("{lora} --target_parameters gate_up_proj down_proj")),
        ("mixtral", Some("quantized/model"), format!("{lora} --bnb_qlora nf4")),
        ("mixtral", Some("quantized/gptq"), lora.to_owned()),
        ("mixtral", Some("encoded/mxfp4/model"), "--trainable_layers 1".to_owned()),
        ("qwen3_5_moe", None, "--trainable_parameters layers.0.*.experts.(1|2) k_proj".to_owned()),
    ] {
        let prepare = |sandbox: &Sandbox| {
            if let Some(model) = model {
                std::fs::remove_dir_all(sandbox.path("model")).unwrap();
                sandbox.copy_fixture(&format!("../{model}"), "model");
            }
        };
        let job = format!("{job} --validation_data_path rows.jsonl --torch_dtype float16 --max_steps 3");
        let alone = trained(fixture, prepare, &format!("{} {job}", on(1)));
        // The MXFP4 model has three experts.
        let degree = if model.is_some_and(|it| it.contains("mxfp4")) { 1 } else { 2 };
        for layout in [on(2), format!("{} --fast_moe {degree} {}", on(4), rehearsing("all"))] {
            let flags = format!("{layout} --zero_stage 3 {job}");
            let together = trained(fixture, prepare, &flags);
            assert_same_gradients(&together, &alone, &flags);
            for key in ["loss", "eval_loss"] {
                assert_numbers_close(&together.logged("out", key), &alone.logged("out", key), 1e-4, &flags);
            }
            Tensors::read(&together.path("tuned")).assert_close(&Tensors::read(&alone.path("tuned")), 1e-3, &flags);
        }
    }
}

#[test]
fn a_checkpoint_resumes_across_stages_and_layouts() {
    let job = format!("{LONG_JOB} --save_model_dir tuned --torch_dtype float32");
    let (alone, moved) = (Sandbox::with_fixture("granite_moe"), Sandbox::with_fixture("granite_moe"));
    alone.run(&format!("{job} --max_steps 8 --gradient_accumulation_steps 4")).succeeded();
    for (steps, flags) in
        [(2, "4 --zero_stage 3"), (4, "2 --context_parallel_size 2"), (6, "4 --fsdp full_shard --fast_moe 2"), (8, "1")]
    {
        let ran = moved.run(&format!("{job} --max_steps {steps} --num_processes {flags}"));
        ran.succeeded();
        assert_eq!(
            [ran.stderr.contains("resuming from"), ran.stderr.contains("ranks at ZeRO stage 3")],
            [steps > 2, steps % 4 == 2]
        );
    }
    assert_same_training(&moved, &alone, "resumed");
}

#[test]
fn a_rank_that_gets_every_token_drops_none_and_the_log_says_so() {
    // With all scores equal, every token goes to experts 0 and 1.
    let level = |sandbox: &Sandbox| {
        edit_weights(&sandbox.path("model/model.safetensors"), |name, values| {
            values.iter_mut().filter(|_| name.ends_with("gate.weight")).for_each(|value| *value = 0.0);
        });
        sandbox.write("rows.jsonl", sandbox.read("rows.jsonl").repeat(20));
    };
    let alone =
        trained("mixtral", level, "--max_steps 1 --per_device_train_batch_size 200 --gradient_accumulation_steps 1");
    let (together, job) =
        (Sandbox::with_fixture("mixtral"), "train job.json --max_steps 1 --gradient_accumulation_steps 1");
    level(&together);
    let ran = together.run(&format!(
        "{job} --per_device_train_batch_size 100 --num_processes 2 --fast_moe 2 --dump_gradients gradients.safetensors"
    ));
    assert!(ran.status == Some(0) && ran.stderr.contains("the routing is uneven"), "{ran:?}");
    assert_same_gradients(&together, &alone, "one rank");
}

#[test]
fn a_job_that_does_not_fit_at_stage_2_takes_stage_3_and_stays_within_its_limit() {
    let (sandbox, mebibytes) = (deep_llama(), 37.0);
    let job = format!(
        "train job.json --max_steps 2 --save_strategy steps --save_steps 2 --num_processes 4 \
         --per_device_train_batch_size 2 --memory_limit_gib {}",
        (OVERHEAD_MIB + mebibytes) / 1024.0
    );
    sandbox.run(&format!("{job} --zero_stage 2")).failed(1, "raise zero_stage");
    let ran = sandbox.run(&job);
    assert!(ran.status == Some(0) && ran.stderr.contains("layout: ZeRO stage 3"), "{ran:?}");
    let peak = 1024.0 * sandbox.logged("out", "peak_memory_gib").last().unwrap();
    assert!((0.8 * mebibytes..=mebibytes).contains(&peak), "{peak} MiB: {}", ran.stderr);
    let resumed = sandbox.run("train job.json --max_steps 3 --num_processes 4 --per_device_train_batch_size 2");
    assert!(["resuming from", "layout: ZeRO stage 3"].iter().all(|it| resumed.stderr.contains(it)), "{resumed:?}");
}

#[test]
fn a_killed_rank_ends_the_job_and_leaves_its_last_checkpoint_whole() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let job = format!("{LONG_JOB} --num_processes 4 --zero_stage 3 --fast_moe 2 --context_parallel_size 2");
    let mut run = Running::start(&sandbox, &format!("{job} --max_steps 100000"));
    run.await_line("saved out/checkpoint-4");
    signal(run.descendants().pop().unwrap(), "KILL");
    assert_ne!(run.status(), Some(0));
    let last = *checkpoints(&sandbox).last().unwrap();
    let ran = sandbox.run(&format!("{job} --max_steps {}", last + 1));
    assert!(ran.status == Some(0) && ran.stderr.contains(&format!("resuming from out/checkpoint-{last}\n")), "{ran:?}");
}
