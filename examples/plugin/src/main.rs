//! Flashover, with this plugin beside the bundled ones.

// Rust links only the crates that some code mentions.
use example_plugin as _;

fn main() -> std::process::ExitCode {
    flashover::main()
}
