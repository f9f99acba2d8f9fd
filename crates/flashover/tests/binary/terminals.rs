//! What a run prints, and what it does when nobody is left to read it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;

use crate::running::Running;
use crate::sandbox::{Ran, Sandbox};

const ENDLESS: &str = "train job.json --max_steps 1000000";

/// A new terminal: the end that its window holds, and the end for a program, which it does not control.
fn terminal() -> (File, File) {
    let window = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx").unwrap();
    let size = libc::winsize { ws_row: 40, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the calls get an open terminal and a live size, and nothing else owns the descriptor that the last opens.
    unsafe {
        assert!(
            libc::unlockpt(window.as_raw_fd()) == 0 && libc::ioctl(window.as_raw_fd(), libc::TIOCSWINSZ, &size) == 0
        );
        let program =
            libc::ioctl(window.as_raw_fd(), libc::TIOCGPTPEER, libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
        assert!(program >= 0);
        (window, File::from_raw_fd(program))
    }
}

/// With the window, once that has shown `phrase`.
fn run_on_a_terminal(sandbox: &Sandbox, arguments: &str, phrase: &str) -> (Running, File) {
    let (mut window, program) = terminal();
    let stream = || program.try_clone().unwrap();
    let run =
        Running::of(sandbox.command(arguments).env("TERM", "xterm").stdin(stream()).stdout(stream()).stderr(stream()));
    drop(program);
    let (mut shown, mut bytes) = (Vec::new(), [0; 4096]);
    while !String::from_utf8_lossy(&shown).contains(phrase) {
        let count = window.read(&mut bytes).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&shown)));
        shown.extend(&bytes[..count]);
    }
    (run, window)
}

#[track_caller]
fn assert_saved(sandbox: &Sandbox) {
    assert!(sandbox.names("out").iter().any(|name| name.starts_with("checkpoint-")));
}

#[test]
fn a_run_trains_on_when_its_terminal_closes() {
    for (flags, phrase) in [("", "/1000000"), ("--dashboard", "Controls")] {
        let sandbox = Sandbox::with_fixture("llama");
        let (mut run, window) = run_on_a_terminal(&sandbox, &format!("{ENDLESS} {flags}"), phrase);
        drop(window);
        run.await_steps(&sandbox, 40);
        run.signal("TERM");
        assert_eq!(run.status(), Some(143), "{flags}");
        assert_saved(&sandbox);
    }
}

#[test]
fn the_dashboards_kill_key_saves_and_stops() {
    let sandbox = Sandbox::with_fixture("llama");
    let (mut run, mut window) = run_on_a_terminal(&sandbox, &format!("{ENDLESS} --dashboard"), "Controls");
    run.await_steps(&sandbox, 1);
    window.write_all(b"qk").unwrap();
    let mut shown = Vec::new();
    // Reading fails once the run has ended.
    let _ = window.read_to_end(&mut shown);
    assert!(run.status() == Some(130) && !String::from_utf8_lossy(&shown).contains("panicked"));
    assert_saved(&sandbox);
}

#[test]
fn a_run_trains_on_when_its_pipe_closes() {
    let sandbox = Sandbox::with_fixture("llama");
    let mut run = Running::start(&sandbox, ENDLESS);
    run.await_line("{'loss': ");
    run.stop_reading();
    run.await_steps(&sandbox, 5);
    run.signal("TERM");
    assert_eq!(run.status(), Some(143));
    assert_saved(&sandbox);
}

#[test]
fn a_result_that_nobody_reads_is_no_failure_but_one_that_cannot_be_stored_is() {
    let sandbox = Sandbox::new();
    let printed_to = |output: Stdio| Ran::of(sandbox.command("configs").stdout(output));
    let (closed_terminal, closed_pipe) = (terminal().1, std::io::pipe().unwrap().1);
    printed_to(closed_terminal.into()).succeeded();
    printed_to(closed_pipe.into()).succeeded();
    printed_to(File::options().write(true).open("/dev/full").unwrap().into()).failed(203, "standard output");
}

#[test]
fn control_characters_in_names_are_shown_as_text() {
    let (sandbox, name) = (Sandbox::with_fixture("llama"), "a\u{1b}[2J\r\u{9b}\nforged");
    let is_text = |text: &str| {
        let is_raw = |letter: char| letter.is_control() && letter != '\n';
        text.contains("[2J") && text.contains("\\nforged") && !text.contains(is_raw) && !text.contains("\nforged")
    };
    let logged = Ran::of(sandbox.command("train job.json --max_steps 1 --save_model_dir").arg(name));
    assert!(logged.status == Some(0) && is_text(&logged.stderr), "{logged:?}");
    for _ in 0..2 {
        let refused = Ran::of(sandbox.command("train").arg(format!("{name}.yaml")));
        assert!(refused.status == Some(1) && is_text(&refused.stderr), "{refused:?}");
    }
    let log = sandbox.read("error.log");
    assert!(is_text(&log) && log.lines().count() == 2 && log.ends_with('\n'), "{log}");
}
