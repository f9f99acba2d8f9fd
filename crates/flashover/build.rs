//! Records the commit that the program is built from.

use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// `cargo package` notes the commit in this file.
fn commit_of_package() -> Option<String> {
    let notes = std::fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(notes.split('"').skip_while(|&part| part != "sha1").nth(2)?.to_owned())
}

fn commit_of_checkout() -> Option<String> {
    // A copy of the sources may lie inside some other repository.
    git(&["ls-files", "--error-unmatch", "build.rs"])?;
    let moves_of_head = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|log| Path::new(log).exists());
    moves_of_head.inspect(|log| println!("cargo::rerun-if-changed={log}"));
    git(&["rev-parse", "HEAD"])
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let commit = commit_of_package().or_else(commit_of_checkout);
    println!("cargo::rustc-env=FLASHOVER_COMMIT={}", commit.as_deref().unwrap_or("unknown"));
}
