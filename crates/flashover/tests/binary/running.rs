//! A process that a test watches and signals while it runs.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};

use crate::sandbox::Sandbox;

pub struct Running {
    pub child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Running {
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        let mut child = sandbox.command(arguments).stderr(Stdio::piped()).spawn().unwrap();
        Self { log: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    #[track_caller]
    pub fn await_line(&mut self, phrase: &str) {
        assert!(self.log.any(|line| line.unwrap().contains(phrase)), "the run ended without `{phrase}`");
    }

    pub fn signal(&self, name: &str) {
        signal(self.child.id(), name);
    }

    pub fn status(mut self) -> Option<i32> {
        self.log.for_each(drop);
        self.child.wait().unwrap().code()
    }
}

pub fn signal(process: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -s {name} {process}")]).status().unwrap().success());
}
