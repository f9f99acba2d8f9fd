//! Real MPI processes against one process, and against transformers.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::offloading::rehearsing;
use crate::parity::assert_matches_transformers;
use crate::running::{Running, signal, signal_group};
use crate::sandbox::{Ran, Sandbox};
use crate::tensors::{Tensors, assert_numbers_close, edit_weights};

const OUTPUTS: &str = "--dump_gradients gradients.safetensors --save_model_dir tuned --torch_dtype float32";
/// Shuffled steps of four micro-batches, once `--gradient_accumulation_steps` is set for the ranks.
pub const LONG_JOB: &str = "train job.json --per_device_train_batch_size 1 --train_sampling_strategy random --save_steps 2 \
                        --save_strategy steps --lr_scheduler_type constant";

/// Flags for steps of four micro-batches of one row.
pub fn on(ranks: usize) -> String {
    format!("--num_processes {ranks} --per_device_train_batch_size 1 --gradient_accumulation_steps {}", 4 / ranks)
}

pub fn trained(fixture: &str, prepare: impl Fn(&Sandbox), flags: &str) -> Sandbox {
    let sandbox = Sandbox::with_fixture(fixture);
    prepare(&sandbox);
    sandbox.run(&format!("train job.json {OUTPUTS} {flags}")).succeeded();
    sandbox
}

#[track_caller]
pub fn assert_same_training(actual: &Sandbox, expected: &Sandbox, label: &str) {
    for key in ["loss", "grad_norm", "num_tokens", "eval_loss", "expert_imbalance"] {
        assert_numbers_close(
            &actual.logged("out", key),
            &expected.logged("out", key),
            1e-4,
            &format!("{label}: {key}"),
        );
    }
    let change = |run: &Sandbox| Tensors::read(&run.path("tuned")).minus(&Tensors::read(&run.path("model")));
    change(actual).assert_close(&change(expected), 1e-3, label);
}

#[track_caller]
pub fn assert_same_gradients(actual: &Sandbox, expected: &Sandbox, label: &str) {
    let [actual, expected] = [actual, expected].map(|run| Tensors::read(&run.path("gradients.safetensors")));
    actual.assert_close(&expected, 1e-4, label);
}

/// With the balance loss, and with clipping at work: so neither grows with the ranks, experts' and routers' gradients
/// have the right scale, and the norm counts each value once.
#[test]
fn every_degree_and_stage_trains_as_one_process_does() {
    for fixture in ["mixtral_balanced", "granite_moe_shared"] {
        let alone = trained(fixture, |_| {}, &on(1));
        assert!(alone.logged("out", "grad_norm").iter().all(|&norm| norm > 1.0));
        for (ranks, degree) in [(2, 1), (2, 2), (4, 1), (4, 2), (4, 4)] {
            for stage in 0..=2 {
                let flags = format!("{} --fast_moe {degree} --zero_stage {stage}", on(ranks));
                let together = trained(fixture, |_| {}, &flags);
                assert_same_gradients(&together, &alone, &format!("{fixture} {flags}"));
                assert_same_training(&together, &alone, &format!("{fixture} {flags}"));
            }
        }
    }
}

#[test]
fn other_families_and_settings_match_their_oracle_on_several_ranks() {
    let halves = "--num_processes 2 --per_device_train_batch_size 2 --gradient_accumulation_steps 1";
    for (fixture, flags) in [
        ("gpt_neox", "--token_budget 1"),
        ("llama", "--acceleration none"),
        ("olmoe", "--fast_moe 2 --gradient_checkpointing true"),
        ("qwen3_moe_balanced", "--padding_free huggingface --multipack true"),
        ("granite_moe", "--fast_moe 2 --padding_free huggingface --multipack 16 --token_budget 20"),
        ("qwen3_5_moe", "--fast_moe 2 --zero_stage 2"),
        ("qwen3_next_moe", "--zero_stage 1"),
        ("granite_hybrid_moe", "--fast_moe 2 --zero_stage 0"),
        ("nemotron_h_moe", "--fast_moe 2 --gradient_checkpointing true"),
        ("nemotron_h_moe", "--fast_moe 2 --acceleration listed"),
        ("lfm2_moe", "--fast_moe 2"),
        ("gpt_oss_moe", "--fast_moe 2 --zero_stage 2"),
        ("gpt_oss_moe", "--fast_moe 2 --acceleration listed --zero_stage 0"),
        ("gemma4_moe", "--fast_moe 2 --gradient_checkpointing true"),
        ("gemma4_edge", "--zero_stage 2 --gradient_checkpointing true"),
        ("deepseek_v2_moe", "--zero_stage 2"),
        ("moonlight_moe", "--fast_moe 2 --zero_stage 1"),
        ("glm4_moe", "--fast_moe 2"),
        ("mistral4_moe", "--fast_moe 2"),
        ("minimax_m2_moe", "--fast_moe 2"),
        ("../openmoe/top_1", ""),
        ("../openmoe/top_2", ""),
        ("../openmoe/top_1", "--fast_moe 2"),
        ("../openmoe/top_2", "--fast_moe 2 --gradient_checkpointing true"),
    ] {
        assert_matches_transformers(fixture, &format!("{halves} {flags}"));
    }
}

#[test]
fn offloaded_ranks_train_and_save_as_one_resident_process_does() {
    let job = "--validation_data_path rows.jsonl --save_strategy steps --save_steps 2";
    for (fixture, choice) in [
        ("mixtral_balanced", ""),
        ("qwen3_5_moe", "--trainable_parameters layers.0.*.experts.(1|2) k_proj"),
        ("gemma4_edge", "--trainable_layers 2-5"),
    ] {
        let alone = trained(fixture, |_| {}, &format!("{} {job} {choice}", on(1)));
        let degree = if fixture == "gemma4_edge" { "" } else { "--fast_moe 2" };
        for (ranks, layout) in [(2, "--zero_stage 0"), (2, "--zero_stage 1"), (2, "--zero_stage 2"), (4, degree)] {
            let flags = format!("{} {job} {choice} {layout} {}", on(ranks), rehearsing("all"));
            let together = trained(fixture, |_| {}, &flags);
            assert_same_gradients(&together, &alone, &flags);
            assert_same_training(&together, &alone, &flags);
            let saved = |run: &Sandbox| Tensors::read(&run.path("out/checkpoint-2"));
            saved(&together).assert_close(&saved(&alone), 1e-4, &flags);
        }
    }
}

#[test]
fn ranks_that_fail_still_finish_their_last_checkpoint() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let job = "train job.json --learning_rate 1e30 --warmup_steps 0 --save_strategy steps --save_steps 1";
    sandbox.run(&format!("{job} {}", on(2))).failed(203, "step 2 has a loss of");
    assert!(sandbox.path("out/checkpoint-1/flashover_checkpoint.json").exists());
}

#[test]
fn a_write_that_fails_on_any_rank_ends_the_run_with_its_own_cause() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    // One rank of the two may write only small files, as if its disk were full.
    sandbox.write("limited.sh", "trap '' XFSZ; [ $OMPI_COMM_WORLD_RANK != $1 ] || ulimit -f 40; shift; exec \"$@\"");
    for rank in ["0", "1"] {
        let (model, mut mpirun) = (sandbox.command(&format!("{LONG_JOB} --max_steps 1000")), Command::new("mpirun"));
        mpirun.envs(model.get_envs().filter_map(|(name, value)| Some((name, value?)))).current_dir(sandbox.path(""));
        // The ranks' shared memory would be a large file too.
        mpirun.args(["--oversubscribe", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo", "-n", "2"]);
        let ran = Ran::of(mpirun.args(["sh", "limited.sh", rank]).arg(model.get_program()).args(model.get_args()));
        assert!(ran.status == Some(203) && ran.stderr.contains(".safetensors: File too large"), "{ran:?}");
        assert!(!ran.stderr.contains("No such file") && !sandbox.path("out/checkpoint-2").exists(), "{ran:?}");
    }
}

/// One expert of each rank, none of the second rank's, and a third of a joined matrix.
#[test]
fn chosen_experts_train_as_in_one_process() {
    let chosen = "--trainable_parameters layers.0.*.experts.(1|2) layers.2.*.experts.0 k_proj";
    let alone = trained("qwen3_5_moe", |_| {}, &format!("{} {chosen}", on(1)));
    for flags in ["--fast_moe 2 --zero_stage 0", "--fast_moe 2 --zero_stage 2", "--fast_moe 1 --zero_stage 1"] {
        let together = trained("qwen3_5_moe", |_| {}, &format!("{} {chosen} {flags}", on(2)));
        assert_same_gradients(&together, &alone, flags);
        assert_same_training(&together, &alone, flags);
    }
}

#[test]
fn a_rank_whose_experts_get_no_token_has_zero_gradients() {
    // With all scores equal, every token goes to experts 0 and 1.
    let level = |sandbox: &Sandbox| {
        edit_weights(&sandbox.path("model/model.safetensors"), |name, values| {
            values.iter_mut().filter(|_| name.ends_with("gate.weight")).for_each(|value| *value = 0.0);
        });
    };
    let together = trained("mixtral", level, &format!("{} --fast_moe 2 --max_steps 1", on(2)));
    assert_same_gradients(&together, &trained("mixtral", level, "--max_steps 1"), "idle experts");
    for (name, gradient) in Tensors::read(&together.path("gradients.safetensors")).0 {
        let is_idle = name.contains("experts.2") || name.contains("experts.3");
        assert_eq!(gradient.iter().all(|&value| value == 0.0), is_idle, "{name}");
    }
}

#[test]
fn uneven_rows_are_each_trained_on_and_scored_once() {
    let three_rows = |sandbox: &Sandbox| {
        sandbox.write_first_rows("rows.jsonl", 3);
    };
    let job = "--per_device_train_batch_size 1 --validation_data_path rows.jsonl --eval_strategy epoch --max_steps 4";
    let alone = trained("granite_moe", three_rows, &format!("{job} --gradient_accumulation_steps 2"));
    let together = trained("granite_moe", three_rows, &format!("{job} --num_processes 2 --fast_moe 2"));
    assert_same_training(&together, &alone, "three rows");
    assert_eq!(together.logged("out", "num_tokens"), [39.0, 50.0, 89.0, 100.0]);

    let eval = "eval --model_name_or_path tuned --validation_data_path rows.jsonl --per_device_eval_batch_size 1";
    let scored = together.run(&format!("{eval} --num_processes 4 --fast_moe 2")).json()["eval_loss"].as_f64().unwrap();
    assert_numbers_close(&[scored], &alone.logged("out", "eval_loss")[1..], 1e-4, "eval");
}

#[test]
fn a_checkpoint_resumes_on_other_ranks_and_another_degree() {
    let job = format!("{LONG_JOB} --save_model_dir tuned --torch_dtype float32");
    let (alone, moved) = (Sandbox::with_fixture("granite_moe"), Sandbox::with_fixture("granite_moe"));
    alone.run(&format!("{job} --max_steps 8 --gradient_accumulation_steps 4")).succeeded();
    for (steps, flags) in [(2, "4 --fast_moe 4"), (4, "2 --zero_stage 1"), (6, "1"), (8, "4 --fast_moe 2")] {
        let ran = moved.run(&format!("{job} --max_steps {steps} --num_processes {flags}"));
        ran.succeeded();
        assert_eq!(ran.stderr.contains("resuming from"), steps > 2);
    }
    assert_same_training(&moved, &alone, "resumed");
    let shards = moved.names("out/checkpoint-8").into_iter().filter(|name| name.ends_with("-of-00004.safetensors"));
    assert_eq!(shards.count(), 4);
}

#[test]
fn the_ranks_save_and_stop_when_their_launcher_is_signalled_and_end_when_it_is_killed() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let start = || {
        let mut command = sandbox.command("train job.json --num_processes 2 --max_steps 1000000");
        // An `mpirun` that is killed leaves its files behind.
        command.env("TMPDIR", sandbox.path("")).env("OMPI_MCA_btl_vader_backing_directory", sandbox.path(""));
        let mut run = Running::of(command.process_group(0).stderr(Stdio::piped()));
        run.await_line("{'loss': ");
        run
    };
    let to_launcher: fn(u32, &str) = signal;
    for (send, name, number) in
        [(to_launcher, "INT", libc::SIGINT), (signal_group, "INT", libc::SIGINT), (signal_group, "USR1", libc::SIGUSR1)]
    {
        let mut run = start();
        send(run.child.id(), name);
        run.await_line("saved out/checkpoint-");
        assert_eq!(run.status(), Some(128 + number), "{name}");
    }
    // They are `mpirun` and the two ranks.
    start().kill_and_outlast(3);

    let mut run = start();
    run.stop_reading();
    run.await_steps(&sandbox, 30);
    run.signal("TERM");
    assert_eq!(run.status(), Some(143));
}

#[test]
fn one_rank_that_is_signalled_killed_or_stuck_ends_all_and_the_run_resumes() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let job = format!("{LONG_JOB} --num_processes 2 --fast_moe 2 --max_steps 100000");
    for (name, flags, last_words) in [
        ("TERM", "--save_strategy no", "stopped by signal 15"),
        ("KILL", "", "signal 9"),
        ("STOP", "--ddp_timeout 5", "has not answered for 5 s"),
    ] {
        let mut run = Running::start(&sandbox, &format!("{job} {flags}"));
        run.await_line(if name == "TERM" { "memory:" } else { "resuming from" });
        run.await_line("{'loss': ");
        let started = Instant::now();
        signal(run.descendants().pop().unwrap(), name);
        run.await_line(last_words);
        let status = run.status();
        assert!(status != Some(0) && (name != "TERM" || status == Some(143)), "{name}: {status:?}");
        assert!(started.elapsed() < Duration::from_secs(60), "{name}");
    }
    let mut run = Running::start(&sandbox, &job);
    run.await_line("resuming from");
    run.await_line("{'loss': ");
}

/// One rank for each of `arguments`, in the folder that goes with it.
fn mpirun(sandbox: &Sandbox, ranks: [(&str, &str); 2]) -> Ran {
    let (model, mut mpirun) = (sandbox.command(""), Command::new("mpirun"));
    mpirun.envs(model.get_envs().filter_map(|(name, value)| Some((name, value?)))).arg("--oversubscribe");
    for (number, (folder, arguments)) in ranks.into_iter().enumerate() {
        mpirun.args((number > 0).then_some(":")).args(["-n", "1", "--wdir"]).arg(sandbox.path(folder));
        mpirun.arg(model.get_program()).args(arguments.split(' '));
    }
    Ran::of(&mut mpirun)
}

#[test]
fn ranks_that_disagree_or_meet_bad_data_all_stop_with_the_cause() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    mpirun(&sandbox, [("", "train job.json"), ("", "train job.json --seed 7")]).failed(1, "seed is 42 on rank 0 and 7");
    sandbox.run("train job.json --num_processes 2 --fast_moe 4").failed(1, "does not divide the number of ranks");
    sandbox.run("train job.json --num_processes 3 --fast_moe 3").failed(1, "does not divide the model's 4 experts");

    sandbox.copy_fixture("granite_moe/model", "node/model");
    sandbox.write("node/job.json", sandbox.read("job.json"));
    let job = format!("train job.json --output_dir {}", sandbox.path("out").display());
    for (rows, cause) in
        [("{\"input_ids\": [1, 2\n", "rank 1: rows.jsonl"), ("{\"input_ids\": [1, 2]}\n", "training data")]
    {
        sandbox.write("node/rows.jsonl", sandbox.read("rows.jsonl") + rows);
        let ran = mpirun(&sandbox, [("", &job), ("node", &job)]);
        assert!(ran.status == Some(1) && ran.stderr.contains(cause), "{ran:?}");
    }
}

#[test]
fn a_lone_pod_of_a_cluster_starts_its_own_ranks_even_as_root() {
    let sandbox = Sandbox::with_fixture("llama");
    let mut pod = sandbox.command(&format!("train job.json --max_steps 1 --log_level debug {}", on(2)));
    pod.env("WORLD_SIZE", "1").env("RANK", "0").env_remove("OMPI_ALLOW_RUN_AS_ROOT");
    let ran = Ran::of(&mut pod);
    ran.succeeded();
    assert_eq!(ran.stderr.matches("device: CPU").count(), 2, "{ran:?}");
}
