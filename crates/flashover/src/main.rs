//! The `flashover` program.

fn main() {}
