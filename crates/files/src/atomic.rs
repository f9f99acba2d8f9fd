//! Writes a file so that a reader, or a crash, finds the old contents or the new and never a part.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};

use crate::{Blame, printable_path};

/// How the name of a file being written starts. One that outlives its process is safe to delete.
pub const PARTIAL_PREFIX: &str = ".flashover-partial-";

/// Creates the folder that a file at `path` needs. A failure is the user's mistake.
pub fn create_folder_of(path: &Path) -> Result<()> {
    let created = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    created.with_context(|| format!("cannot create the folder of {}", printable_path(path))).users_mistake()
}

/// Replaces the file at `path`, whose folder must exist, with `contents`.
pub fn write_atomically(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_atomically_with(path, |file| Ok(file.write_all(contents.as_ref())?))
}

/// Replaces the file at `path` with what `write` writes, or leaves it as it was if that fails.
pub fn write_atomically_with(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let publish = || -> Result<()> {
        // tempfile's own files are private to their owner; ours follow the umask.
        let partial = tempfile::Builder::new().prefix(PARTIAL_PREFIX).make_in(folder, |path| File::create_new(path))?;
        let mut writer = BufWriter::new(partial.as_file());
        write(&mut writer)?;
        writer.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        partial.persist(path).map_err(|error| error.error)?;
        Ok(())
    };
    publish().with_context(|| format!("cannot write {}", printable_path(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.json");
        write_atomically(&path, "old").unwrap();
        let failed = write_atomically_with(&path, |file| {
            file.write_all(b"half")?;
            anyhow::bail!("disk full")
        });
        assert!(failed.is_err());
        assert_eq!(std::fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    }
}
