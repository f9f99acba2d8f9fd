//! Runs that are killed, signalled, starved of disk or started twice.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::checkpoints::{JOB, ending};
use crate::running::{Running, signal_group};
use crate::sandbox::{Ran, Sandbox};

#[test]
fn a_run_killed_at_any_moment_resumes_to_the_same_end() {
    // With a save after every step, most moments fall inside one.
    let job =
        format!("{JOB} --save_steps 1 --save_total_limit 2 --validation_data_path rows.jsonl --eval_strategy epoch");
    let reference = Sandbox::with_fixture("granite_moe");
    let mut run = Running::start(&reference, &job);
    run.await_line("memory:");
    let started = Instant::now();
    assert_eq!(run.status(), Some(0));
    let step_time = started.elapsed() / 12;

    let (mut random, mut inside_a_save) = (StdRng::seed_from_u64(50), 0);
    for _ in 0..50 {
        let (steps, share) = (random.random_range(0..=12), random.random_range(0.0..1.0));
        let sandbox = Sandbox::with_fixture("granite_moe");
        let mut run = Running::start(&sandbox, &job);
        run.await_line("memory:");
        (0..steps).for_each(|_| run.await_line("{'loss': "));
        std::thread::sleep(step_time.mul_f64(share));
        run.child.kill().unwrap();
        run.status();
        let has_draft = || sandbox.names("out").iter().any(|name| name.starts_with(flashover_files::PARTIAL_PREFIX));
        inside_a_save += usize::from(has_draft());

        sandbox.run(&job).succeeded();
        assert!(ending(&sandbox) == ending(&reference) && !has_draft(), "killed {share} of a step after step {steps}");
    }
    assert!(inside_a_save > 0, "no kill fell inside a save");
}

/// In a process group of its own, and whether or not the tests themselves run under `nohup`.
fn start_with_hangups(action: libc::sighandler_t, sandbox: &Sandbox, job: &str) -> Running {
    let mut command = sandbox.command(job);
    let set_action = move || {
        // SAFETY: the action is no function.
        unsafe { libc::signal(libc::SIGHUP, action) };
        Ok(())
    };
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(set_action) };
    Running::of(command.process_group(0).stderr(Stdio::piped()))
}

#[test]
fn a_hangup_stays_ignored_under_nohup() {
    let sandbox = Sandbox::with_fixture("llama");
    let mut run = start_with_hangups(libc::SIG_IGN, &sandbox, "train job.json --max_steps 1000000");
    run.await_line("{'loss': ");
    signal_group(run.child.id(), "HUP");
    run.signal("TERM");
    // A run reports the first signal that it noted.
    assert_eq!(run.status(), Some(143));
}

#[test]
fn a_signal_finishes_the_step_and_saves() {
    let job =
        format!("{JOB} --max_steps 400 --save_strategy no --validation_data_path rows.jsonl --eval_strategy epoch");
    let reference = Sandbox::with_fixture("granite_moe");
    reference.run(&job).succeeded();
    let sandbox = Sandbox::with_fixture("granite_moe");
    for (signal, number) in [
        ("TERM", libc::SIGTERM),
        ("INT", libc::SIGINT),
        ("HUP", libc::SIGHUP),
        ("USR1", libc::SIGUSR1),
        ("USR2", libc::SIGUSR2),
        ("XCPU", libc::SIGXCPU),
        ("ALRM", libc::SIGALRM),
    ] {
        let mut run = start_with_hangups(libc::SIG_DFL, &sandbox, &job);
        run.await_line("{'loss': ");
        run.signal(signal);
        run.await_line("saved out/checkpoint-");
        assert_eq!(run.status(), Some(128 + number), "{signal}");
        assert!(!sandbox.path("out/.complete").exists() && !sandbox.path("tuned").exists());
    }
    let ran = sandbox.run(&job);
    ran.succeeded();
    assert!(ran.stderr.contains("resuming from") && ending(&sandbox) == ending(&reference));
}

#[test]
fn two_runs_cannot_share_a_folder() {
    let sandbox = Sandbox::with_fixture("llama");
    let mut first = Running::start(&sandbox, "train job.json --max_steps 1000000 --save_model_dir tuned");
    first.await_line("{'loss': ");
    let others =
        [sandbox.run("train job.json"), sandbox.run("train job.json --output_dir other --save_model_dir tuned")];
    first.child.kill().unwrap();
    first.status();
    others.iter().for_each(|other| other.failed(1, "another run is using"));
    sandbox.run("train job.json").succeeded();
}

#[test]
fn a_write_that_fails_leaves_the_last_checkpoint_whole() {
    let (reference, sandbox) = (Sandbox::with_fixture("granite_moe"), Sandbox::with_fixture("granite_moe"));
    let job = format!("{JOB} --lr_scheduler_type constant --save_total_limit 1");
    reference.run(&job).succeeded();
    sandbox.run(&format!("{job} --max_steps 4")).succeeded();

    // A limit on the size of files makes writes fail as a full disk does.
    let unlimited = sandbox.command(&job);
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 20; exec \"$@\"", "sh"]).arg(unlimited.get_program());
    limited.args(unlimited.get_args()).current_dir(sandbox.path("")).env("CUDA_VISIBLE_DEVICES", "");
    Ran::of(&mut limited).failed(203, "cannot save a checkpoint");

    let ran = sandbox.run(&job);
    ran.succeeded();
    assert!(ran.stderr.contains("resuming from out/checkpoint-4") && ending(&sandbox) == ending(&reference));
}
