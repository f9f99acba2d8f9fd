//! The `flashover` program.

fn main() -> std::process::ExitCode {
    flashover::main()
}
