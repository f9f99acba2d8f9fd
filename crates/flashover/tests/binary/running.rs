//! A process that a test watches and signals while it runs.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use sysinfo::{Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

use crate::sandbox::Sandbox;

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// It is killed when dropped, so that a test that fails leaves nothing behind.
pub struct Running {
    pub child: Child,
    log: Option<Lines<BufReader<ChildStderr>>>,
}

impl Running {
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        Self::of(sandbox.command(arguments).stderr(Stdio::piped()))
    }

    /// Its log can be awaited if standard error is piped.
    pub fn of(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { log: child.stderr.take().map(|log| BufReader::new(log).lines()), child }
    }

    #[track_caller]
    pub fn await_line(&mut self, phrase: &str) {
        let log = self.log.as_mut().unwrap();
        assert!(log.any(|line| line.unwrap().contains(phrase)), "the run ended without `{phrase}`");
    }

    /// Discards the rest of its log, so that it stops for neither a full nor a closed pipe.
    pub fn read_on(&mut self) {
        std::thread::spawn(self.log.take().map(|log| move || log.for_each(drop)).unwrap());
    }

    /// Closes the pipe of its log, as `head` does.
    pub fn stop_reading(&mut self) {
        self.log = None;
    }

    /// Waits until it has logged `count` more steps in `out`.
    #[track_caller]
    pub fn await_steps(&mut self, sandbox: &Sandbox, count: usize) {
        let logged = || std::fs::read_to_string(sandbox.path("out/training_logs.jsonl")).unwrap_or_default();
        let wanted = logged().lines().count() + count;
        await_that("more steps are logged", || {
            assert_eq!(self.child.try_wait().unwrap(), None, "the run has ended");
            logged().lines().count() >= wanted
        });
    }

    pub fn signal(&self, name: &str) {
        signal(self.child.id(), name);
    }

    /// The processes that it started, then those that they started, and so on.
    pub fn descendants(&self) -> Vec<u32> {
        let (system, mut found, mut next) = (processes(), vec![self.child.id()], 0);
        while let Some(parent) = found.get(next).copied().map(Pid::from_u32) {
            let children = system.processes().values().filter(|process| process.parent() == Some(parent));
            let mut children: Vec<_> = children.map(|child| child.pid().as_u32()).collect();
            children.sort();
            found.extend(children);
            next += 1;
        }
        found.split_off(1)
    }

    /// Kills it, and waits for the `count` processes under it to end by themselves.
    #[track_caller]
    pub fn kill_and_outlast(mut self, count: usize) {
        let descendants = self.descendants();
        assert_eq!(descendants.len(), count);
        self.child.kill().unwrap();
        self.read_on();
        await_that("they have ended", || {
            let system = processes();
            let mut left = descendants.iter().filter_map(|&id| system.process(Pid::from_u32(id)));
            left.all(|process| process.status() == ProcessStatus::Zombie)
        });
    }

    pub fn status(mut self) -> Option<i32> {
        self.log.take().into_iter().flatten().for_each(drop);
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn processes() -> System {
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    system
}

#[track_caller]
pub fn await_that(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn signal(process: u32, name: &str) {
    send(&process.to_string(), name);
}

/// As a terminal does, to the group that `leader` leads.
pub fn signal_group(leader: u32, name: &str) {
    send(&format!("-{leader}"), name);
}

fn send(target: &str, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -s {name} -- {target}")]).status().unwrap().success());
}
