//! Checkpoints that are written while training goes on.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use flashover_files::PARTIAL_PREFIX;

use crate::checkpoints::{JOB, checkpoints, ending};
use crate::running::{Running, await_that};
use crate::sandbox::{Ran, Sandbox};
use crate::tensors::Tensors;

const EVERY: usize = 10;

fn long_job(steps: usize) -> String {
    format!("{JOB} --lr_scheduler_type constant --max_steps {steps} --save_steps {EVERY} --save_total_limit 1")
}

/// Keeps a checkpoint from being published. Its draft has a named pipe, which the run is hashing.
struct Held {
    pipe: PathBuf,
    _open: File,
    step: usize,
}

impl Held {
    /// Any of the run's checkpoints after its first.
    fn some_checkpoint(sandbox: &Sandbox, run: &mut Running) -> Self {
        run.await_line("saved out/checkpoint-");
        run.read_on();
        loop {
            assert_eq!(run.child.try_wait().unwrap(), None, "the run has ended");
            let Some(name) = sandbox.names("out").into_iter().find(|name| name.starts_with(PARTIAL_PREFIX)) else {
                continue;
            };
            let (draft, pipe) = (sandbox.path("out").join(&name), sandbox.path("out").join(name).join("pipe"));
            let path = CString::new(pipe.as_os_str().as_bytes()).unwrap();
            // SAFETY: the path is a terminated string.
            unsafe { libc::mkfifo(path.as_ptr(), 0o600) };
            // This succeeds once the pipe has a reader. If the run had listed its files already, none comes.
            while pipe.exists() {
                if let Ok(open) = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&pipe) {
                    let state: serde_json::Value =
                        serde_json::from_slice(&fs::read(draft.join("trainer_state.json")).unwrap()).unwrap();
                    return Self { pipe, _open: open, step: state["global_step"].as_u64().unwrap() as usize };
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Training goes on until the next checkpoint is due.
    fn await_next_save(&self, sandbox: &Sandbox) {
        await_that("training has gone on", || logged_steps(sandbox) == self.step + EVERY);
        assert_eq!(checkpoints(sandbox).last(), Some(&(self.step - EVERY)), "the older one stays");
    }

    /// The run has read an empty file.
    fn release(self) {
        fs::remove_file(&self.pipe).and_then(|()| fs::write(&self.pipe, "")).unwrap();
    }
}

fn logged_steps(sandbox: &Sandbox) -> usize {
    sandbox.read("out/training_logs.jsonl").lines().count()
}

/// The same job, resumed for some more steps, against one that never stopped.
#[track_caller]
fn assert_resumes_from(sandbox: &Sandbox, step: usize) {
    let (reference, job) = (Sandbox::with_fixture("granite_moe"), long_job(step + 3));
    reference.run(&format!("{job} --save_steps 100000")).succeeded();
    let ran = sandbox.run(&job);
    ran.succeeded();
    assert!(ran.stderr.contains(&format!("resuming from out/checkpoint-{step}\n")), "{}", ran.stderr);
    assert!(ending(sandbox) == ending(&reference));
}

#[test]
fn a_kill_during_a_write_leaves_the_checkpoint_before_it() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let mut run = Running::start(&sandbox, &long_job(100_000));
    let held = Held::some_checkpoint(&sandbox, &mut run);
    held.await_next_save(&sandbox);
    run.child.kill().unwrap();
    run.status();
    assert_resumes_from(&sandbox, held.step - EVERY);
}

#[test]
fn a_signal_waits_for_the_write_which_has_the_weights_of_its_own_step() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let mut run = Running::start(&sandbox, &format!("{} --save_total_limit 2", long_job(100_000)));
    let held = Held::some_checkpoint(&sandbox, &mut run);
    held.await_next_save(&sandbox);
    run.signal("TERM");
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(run.child.try_wait().unwrap(), None);
    let step = held.step;
    held.release();
    assert_eq!((run.status(), checkpoints(&sandbox)), (Some(143), vec![step, step + EVERY]));
    fs::remove_dir_all(sandbox.path(&format!("out/checkpoint-{}", step + EVERY))).unwrap();
    assert_resumes_from(&sandbox, step);
}

#[test]
fn a_folder_that_is_removed_during_a_write_gets_a_later_checkpoint() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let mut run = Running::start(&sandbox, &long_job(100_000));
    let held = Held::some_checkpoint(&sandbox, &mut run);
    held.await_next_save(&sandbox);
    fs::remove_dir_all(sandbox.path("out")).unwrap();
    drop(held);
    await_that("it has saved again", || sandbox.path("out").exists() && !checkpoints(&sandbox).is_empty());
    run.signal("TERM");
    assert_eq!(run.status(), Some(143));
}

#[test]
fn a_full_disk_ends_the_run_with_its_cause_and_keeps_the_older_checkpoint() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    sandbox.run(&long_job(EVERY)).succeeded();
    // A limit on the size of files makes writes fail as a full disk does. Only files of tensors are past this one.
    let moments = sandbox.path(&format!("out/checkpoint-{EVERY}/resume/first_moments.safetensors"));
    let limit = format!("trap '' XFSZ; ulimit -f {}; exec \"$@\"", moments.metadata().unwrap().len() / 512 - 1);
    let (unlimited, mut limited) = (sandbox.command(&long_job(100_000)), Command::new("sh"));
    limited.args(["-c", &limit, "sh"]).arg(unlimited.get_program()).args(unlimited.get_args());
    let ran = Ran::of(limited.current_dir(sandbox.path("")).env("CUDA_VISIBLE_DEVICES", ""));
    ["cannot save a checkpoint", ".safetensors: File too large"].iter().for_each(|cause| ran.failed(203, cause));
    assert!(logged_steps(&sandbox) > 2 * EVERY && checkpoints(&sandbox) == [EVERY], "{}", ran.stderr);
    assert_resumes_from(&sandbox, EVERY);
}

#[test]
fn a_run_that_fails_still_finishes_its_last_checkpoint() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let ran = sandbox.run("train job.json --learning_rate 1e30 --warmup_steps 0 --save_strategy steps --save_steps 1");
    ran.failed(203, "step 2 has a loss of");
    assert_eq!(checkpoints(&sandbox), [1]);
}

#[test]
fn without_room_for_a_copy_the_same_files_are_written_in_place() {
    let [copied, in_place] = ["", "--host_memory_limit_gib 0"].map(|flags| {
        let sandbox = Sandbox::with_fixture("granite_moe");
        let ran = sandbox.run(&format!("{JOB} --optim adamw_8bit {flags}"));
        ran.succeeded();
        (["out/checkpoint-4", "out/checkpoint-4/resume"].map(|it| Tensors::read(&sandbox.path(it))), ran.stderr)
    });
    let notice = "training waits while checkpoints are written, since a copy needs";
    assert!(copied.1.contains("checkpoint-4, for which training paused") && !copied.1.contains(notice));
    assert!(in_place.1.matches(notice).count() == 1 && !in_place.1.contains("paused") && copied.0 == in_place.0);
}
