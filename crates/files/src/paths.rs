//! Paths as users write them and as messages show them.

use std::path::Path;

use crate::printable;

/// Replaces a leading `~` with the home folder, as a shell would have if the path were not in a file or in quotes.
pub fn expand_home(path: &str) -> String {
    shellexpand::tilde(path).into_owned()
}

/// A path for a message, with its control characters spelt out.
pub fn printable_path(path: &Path) -> String {
    printable(&path.to_string_lossy()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leading_tilde_is_the_home_folder() {
        assert_eq!(Path::new(&expand_home("~/out")), std::env::home_dir().unwrap().join("out"));
        for path in ["a/~/b", "~out", "$HOME/out"] {
            assert_eq!(expand_home(path), path);
        }
    }
}
