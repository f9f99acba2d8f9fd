//! The example's own binary.

use std::process::Command;

/// A model that sees only the current token cannot get below ln 2, which is 0.69.
fn assert_learns(arguments: &[&str]) {
    let output = Command::new(env!("CARGO_BIN_EXE_burn-moe")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let losses: Vec<f64> = text.lines().last().unwrap().split(' ').filter_map(|word| word.parse().ok()).collect();
    assert!(matches!(losses[..], [before, after] if before > 3.0 && after < 0.3), "{losses:?}");
}

#[test]
fn it_learns_to_look_back_on_the_cpu() {
    assert_learns(&[]);
}

#[test]
#[ignore = "needs a GPU"]
fn it_learns_to_look_back_on_a_gpu() {
    assert_learns(&["cuda"]);
}
