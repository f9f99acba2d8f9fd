//! Runs other processes of this program, which stop when this one is asked to and never outlive it.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flashover_files::Blame;
use flashover_trainer::Signals;
use signal_hook::consts::{SIGINT, SIGTERM};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{console, exit};

/// How long the other ranks get to end by themselves after one has.
const GRACE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

pub(crate) fn this_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this program, to start it again")
}

/// Ends as the first process that fails did, and no later than [`GRACE`] after it.
pub(crate) fn supervise(commands: impl IntoIterator<Item = Command>) -> Result<ExitCode> {
    let (signals, mut children) = (Signals::listen()?, Children(Vec::new()));
    for command in commands {
        children.start(command)?;
    }
    children.wait(&signals, <[u32]>::to_vec)
}

/// The same for an `mpirun` that starts `count` ranks. It kills them a second after it gets a signal, and crashes when
/// its reader goes, so it is kept from both: the ranks are signalled directly, and its output passes through here.
pub(crate) fn supervise_mpirun(mut mpirun: Command, count: usize) -> Result<ExitCode> {
    mpirun.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    block_stopping_signals(&mut mpirun);
    let (signals, mut children) = (Signals::listen()?, Children(Vec::new()));
    let child = children.start(mpirun)?;
    let (output, log) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
    std::thread::scope(|scope| {
        scope.spawn(|| relay(log, |line| Ok(io::stderr().write_all(line)?)));
        let printing = scope.spawn(|| relay(output, |line| console::print(String::from_utf8_lossy(line))));
        let mut ranks = Vec::new();
        let status = children.wait(&signals, |mpirun| {
            if ranks.len() < count {
                ranks = children_of(mpirun);
            }
            ranks.clone()
        })?;
        printing.join().expect("printing does not panic").map(|()| status)
    })
}

/// Reads to the end even after `write` has failed, and returns that first failure.
fn relay(from: impl Read, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let (mut from, mut line, mut outcome) = (BufReader::new(from), Vec::new(), Ok(()));
    while from.read_until(b'\n', &mut line)? > 0 {
        outcome = outcome.and(write(&std::mem::take(&mut line)));
    }
    outcome
}

/// Processes that do not outlive their supervisor.
struct Children(Vec<Child>);

impl Children {
    fn start(&mut self, mut command: Command) -> Result<&mut Child> {
        #[cfg(target_os = "linux")]
        die_with_this_thread(&mut command);
        self.0.push(command.spawn().context("cannot start a process").users_mistake()?);
        Ok(self.0.last_mut().expect("one was just added"))
    }

    /// A signal is passed on to the processes that `workers_of` finds for the children that are still running.
    fn wait(mut self, signals: &Signals, mut workers_of: impl FnMut(&[u32]) -> Vec<u32>) -> Result<ExitCode> {
        let (mut failure, mut signalled): (Option<(usize, ExitStatus, Instant)>, _) = (None, BTreeSet::new());
        loop {
            let statuses = self.0.iter_mut().map(Child::try_wait).collect::<Result<Vec<_>, _>>()?;
            let failed =
                statuses.iter().enumerate().find_map(|(rank, status)| Some((rank, status.filter(|it| !it.success())?)));
            failure = failure.or(failed.map(|(rank, status)| (rank, status, Instant::now())));
            if statuses.iter().all(Option::is_some) || failure.is_some_and(|(.., since)| since.elapsed() > GRACE) {
                break;
            }
            if let Some(signal) = signals.received() {
                let running = self.0.iter().zip(&statuses).filter(|(_, status)| status.is_none());
                let workers = workers_of(&running.map(|(child, _)| child.id()).collect::<Vec<_>>());
                for worker in workers.into_iter().filter(|&worker| signalled.insert(worker)) {
                    // SAFETY: the call touches no memory.
                    unsafe { libc::kill(worker as libc::pid_t, passed_on_for(signal)) };
                }
            }
            std::thread::sleep(POLL);
        }

        let Some((rank, status, _)) = failure else { return Ok(ExitCode::SUCCESS) };
        let ended_by = |signal: i32| status.signal() == Some(signal) || status.code() == Some(128 + signal);
        match (signals.received(), status.code()) {
            (Some(signal), _) if ended_by(signal) || ended_by(passed_on_for(signal)) => {
                Ok(exit::status_of_signal(signal))
            }
            // It has reported its own cause.
            (_, Some(code)) => Ok(ExitCode::from(code as u8)),
            (_, None) => bail!("rank {rank} died ({status}); run the job again to resume from the last checkpoint"),
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// A terminal sends Ctrl-C to the children too, and a second one would end them unsaved.
fn passed_on_for(signal: i32) -> i32 {
    if signal == SIGINT { SIGTERM } else { signal }
}

fn children_of(parents: &[u32]) -> Vec<u32> {
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    let is_ours = |parent: Pid| parents.contains(&parent.as_u32());
    let children = system.processes().values().filter(|process| process.parent().is_some_and(is_ours));
    children.map(|child| child.pid().as_u32()).collect()
}

/// Has the kernel kill the process when its starter ends, even by SIGKILL. The starter waits for it until then.
#[cfg(target_os = "linux")]
fn die_with_this_thread(command: &mut Command) {
    let parent = std::process::id();
    // SAFETY: between the fork and the exec, the closure makes only system calls.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            // The starter may have ended just before that call.
            if std::os::unix::process::parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
        });
    }
}

/// Open MPI unblocks them again in the ranks.
fn block_stopping_signals(command: &mut Command) {
    // SAFETY: between the fork and the exec, the closure only fills a set on its stack and makes a system call.
    unsafe {
        command.pre_exec(|| {
            let mut blocked = std::mem::zeroed();
            libc::sigemptyset(&mut blocked);
            Signals::STOPPING.iter().for_each(|&signal| _ = libc::sigaddset(&mut blocked, signal));
            libc::sigprocmask(libc::SIG_BLOCK, &blocked, std::ptr::null_mut());
            Ok(())
        });
    }
}
