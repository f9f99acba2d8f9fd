//! The Python process that runs `relay.py`. Threads tend its pipes, so nothing here waits longer than it is told to.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flashover_files::{expand_home, printable, printable_path};
use serde::Deserialize;
use serde_json::Value;

use crate::variable;

/// Takes the working folder off the path before any import, since W&B itself leaves a `wandb` folder there. The script
/// comes in a variable, which keeps it out of lists of processes.
const BOOTSTRAP: &str = "import os, sys; sys.path[:] = [it for it in sys.path if os.path.realpath(it) != os.getcwd()]; \
                         exec(os.environ.pop('FLASHOVER_RELAY'))";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Opened {
        /// Where a person finds the run.
        place: String,
        identity: Value,
    },
    /// Only the first failure is told.
    Failed(String),
    /// The process has ended.
    Gone,
}

/// It is killed when dropped.
pub(crate) struct Relay {
    process: Child,
    requests: Option<Sender<String>>,
    replies: Receiver<Reply>,
    /// What the client prints. Unlike a pipe, a file still takes that after the trainer has been killed.
    printed: File,
}

impl Relay {
    pub(crate) fn start(package: &str) -> Result<Self> {
        let (python, printed) = (python(), tempfile::tempfile().context("cannot create a temporary file")?);
        let mut command = Command::new(&python);
        command.args(["-c", BOOTSTRAP, package]).env("FLASHOVER_RELAY", include_str!("relay.py"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(printed.try_clone()?);
        let mut process = command.spawn().with_context(|| {
            let python = printable_path(&python);
            format!("cannot start {python}; set FLASHOVER_PYTHON to a Python that has the package {package}")
        })?;

        let mut input = process.stdin.take().expect("it is piped");
        let (requests, queued) = channel::<String>();
        std::thread::spawn(move || queued.iter().try_for_each(|line| input.write_all(line.as_bytes())));

        let output = BufReader::new(process.stdout.take().expect("it is piped"));
        let (received, replies) = channel::<Reply>();
        std::thread::spawn(move || {
            // A wrapper around Python may print lines of its own.
            for line in output.split(b'\n').map_while(Result::ok) {
                if let Ok(reply) = serde_json::from_slice::<Reply>(&line) {
                    let _ = received.send(reply);
                }
            }
        });
        Ok(Self { process, requests: Some(requests), replies, printed })
    }

    pub(crate) fn send(&self, request: &Value) {
        if let Some(requests) = &self.requests {
            // If the process has ended, its replies say so.
            let _ = requests.send(format!("{request}\n"));
        }
    }

    pub(crate) fn reply_within(&mut self, timeout: Duration) -> Option<Reply> {
        match self.replies.recv_timeout(timeout) {
            Ok(reply) => Some(reply),
            Err(RecvTimeoutError::Disconnected) => Some(Reply::Gone),
            // A process that the client has forked may keep the pipe open.
            Err(RecvTimeoutError::Timeout) => self.status().map(|_| Reply::Gone),
        }
    }

    /// Sends no more, and waits for the process to end.
    pub(crate) fn finish_within(&mut self, timeout: Duration) -> Option<ExitStatus> {
        self.requests = None;
        let started = Instant::now();
        while self.status().is_none() && started.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.status()
    }

    /// The last line that it printed, as the end of a message.
    pub(crate) fn last_words(&self) -> String {
        let mut tail = [0u8; 1024];
        let start = self.printed.metadata().map_or(0, |file| file.len()).saturating_sub(tail.len() as u64);
        let length = self.printed.read_at(&mut tail, start).unwrap_or(0);
        let text = String::from_utf8_lossy(&tail[..length]);
        let last = text.lines().map(str::trim).rfind(|line| !line.is_empty());
        last.map(|line| format!(" (it last printed: {})", printable(line))).unwrap_or_default()
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.process.try_wait().ok().flatten()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.status().is_none() {
            // SAFETY: the call takes no memory. The process has not been reaped, so a group of that number is the one
            // that it made for itself and the client's helpers.
            unsafe { libc::killpg(self.process.id() as libc::pid_t, libc::SIGKILL) };
            let _ = self.process.kill();
            self.finish_within(Duration::from_secs(1));
        }
    }
}

/// pip puts this program beside the Python of its environment, which need not be on the path.
fn python() -> PathBuf {
    let beside = || Some(std::env::current_exe().ok()?.with_file_name("python3")).filter(|path| path.is_file());
    let named = variable("FLASHOVER_PYTHON").map(|path| PathBuf::from(expand_home(&path)));
    named.or_else(beside).unwrap_or_else(|| PathBuf::from("python3"))
}
