//! Runs other processes of this program, and ends them together.

use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flashover_files::Blame;
use flashover_trainer::Signals;
use signal_hook::consts::SIGTERM;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, Signal, System};

/// How long the other ranks get to end by themselves after one has.
const GRACE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

pub(crate) fn this_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this program, to start it again")
}

/// Processes that do not outlive their supervisor's failure.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Ends as the first process that fails did, and no later than [`GRACE`] after it.
pub(crate) fn supervise(commands: impl IntoIterator<Item = Command>) -> Result<ExitCode> {
    let (signals, mut has_forwarded) = (Signals::listen()?, false);
    let mut children = Children(Vec::new());
    for mut command in commands {
        children.0.push(command.spawn().context("cannot start a process").users_mistake()?);
    }

    let mut failure: Option<(usize, ExitStatus, Instant)> = None;
    loop {
        let statuses = children.0.iter_mut().map(Child::try_wait).collect::<Result<Vec<_>, _>>()?;
        let failed =
            statuses.iter().enumerate().find_map(|(rank, status)| Some((rank, status.filter(|it| !it.success())?)));
        failure = failure.or(failed.map(|(rank, status)| (rank, status, Instant::now())));
        if statuses.iter().all(Option::is_some) || failure.is_some_and(|(.., since)| since.elapsed() > GRACE) {
            break;
        }
        // Ctrl-C reaches the children by itself.
        if signals.received() == Some(SIGTERM) && !std::mem::replace(&mut has_forwarded, true) {
            terminate(children.0.iter().zip(&statuses).filter(|(_, status)| status.is_none()).map(|(child, _)| child));
        }
        std::thread::sleep(POLL);
    }
    match failure.map(|(rank, status, _)| (rank, status, status.code())) {
        None => Ok(ExitCode::SUCCESS),
        // It has reported its own cause.
        Some((.., Some(code))) => Ok(ExitCode::from(code as u8)),
        Some((rank, status, None)) => {
            bail!("rank {rank} died ({status}); run the job again to resume from the last checkpoint")
        }
    }
}

fn terminate<'a>(children: impl Iterator<Item = &'a Child>) {
    let (pids, mut system): (Vec<_>, _) = (children.map(|child| Pid::from_u32(child.id())).collect(), System::new());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&pids), true, ProcessRefreshKind::nothing());
    pids.iter().filter_map(|&pid| system.process(pid)).for_each(|process| _ = process.kill_with(Signal::Term));
}
