//! The lock that keeps other runs out of a folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_files::{Blame, PARTIAL_PREFIX, refuse};
use tracing::{debug, info, warn};

use super::{COMPLETE_FILE, first_free, swap, unique_name};
use crate::listing::{file_names, is_checkpoint_name};
use crate::model_files::is_model_file;

const LOCK_FILE: &str = ".flashover-lock";

/// The system releases it however the process ends.
pub(super) struct Hold {
    path: PathBuf,
    /// What the lock file says for as long as the folder is ours. Unlike the lock, it shows that the folder was removed,
    /// and it works on any file system.
    token: String,
    /// The folders that taking it created, innermost first. They go again if they stay empty.
    created: Vec<PathBuf>,
    /// Open, so that no later folder can be taken for it.
    folder: Option<File>,
    _lock: File,
}

impl Hold {
    pub(super) fn take(key: &str, path: &Path) -> Result<Self> {
        let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
        let created = path.ancestors().take_while(is_missing).map(Path::to_owned).collect();
        let unusable = || format!("cannot write in {key} {}", path.display());
        let (lock_path, token) = (path.join(LOCK_FILE), unique_name());
        let mut lock = loop {
            let open = |()| File::options().create(true).append(true).open(&lock_path);
            let file = fs::create_dir_all(path).and_then(open).with_context(unusable).users_mistake()?;
            match file.try_lock() {
                // The last holder unlinked this file between the opening and the locking.
                Ok(()) if !is_at(&file, &lock_path) => {}
                Ok(()) => break file,
                Err(TryLockError::WouldBlock) => {
                    refuse!("another run is using {}; wait for it to end, or choose another {key}", path.display())
                }
                Err(TryLockError::Error(error)) => {
                    debug!("{} cannot be locked ({error}); if another run comes, this one moves", path.display());
                    break file;
                }
            }
        };
        lock.set_len(0).and_then(|()| lock.write_all(token.as_bytes())).with_context(unusable)?;
        let hold = Self { path: path.to_owned(), token, created, folder: File::open(path).ok(), _lock: lock };
        for name in file_names(path)?.iter().filter(|name| name.starts_with(PARTIAL_PREFIX)) {
            clear(path, &path.join(name))?;
        }
        Ok(hold)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn token(&self) -> &str {
        &self.token
    }

    /// Takes the folder again if it is no longer ours, or one beside it if it is another's. Says whether it had to.
    pub(super) fn reclaim(&mut self, key: &str) -> Result<bool> {
        if self.is_ours() {
            return Ok(false);
        }
        let again = if self.is_anothers() { None } else { Self::take(key, &self.path).ok() };
        *self = match again {
            Some(hold) => {
                info!("{key} {} was removed, and has been made again", self.path.display());
                hold
            }
            None => {
                let named = std::path::absolute(&self.path)?.components().collect::<PathBuf>();
                let beside = first_free(&named.with_added_extension("rescued"));
                warn!("{key} {} is another job's now, so this run goes on in {}", named.display(), beside.display());
                Self::take(key, &beside)?
            }
        };
        Ok(true)
    }

    fn is_ours(&self) -> bool {
        match fs::read(self.path.join(LOCK_FILE)) {
            Ok(token) => token == self.token.as_bytes(),
            Err(error) => !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory),
        }
    }

    /// A folder that is still being emptied holds our own files.
    fn is_anothers(&self) -> bool {
        let is_new = !self.folder.as_ref().is_some_and(|folder| is_at(folder, &self.path));
        let is_theirs = |name: &String| {
            [LOCK_FILE, COMPLETE_FILE].contains(&name.as_str())
                || (is_new && (is_model_file(name) || is_checkpoint_name(name)))
        };
        file_names(&self.path).is_ok_and(|names| names.iter().any(is_theirs))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if cfg!(unix) && self.is_ours() {
            let _ = fs::remove_file(self.path.join(LOCK_FILE));
            let _ = self.created.iter().try_for_each(fs::remove_dir);
        }
    }
}

/// Removes what a killed run was writing in `folder`, once any model in it has reached its place.
fn clear(folder: &Path, leftover: &Path) -> Result<()> {
    let removed = if leftover.is_dir() {
        swap::finish_interrupted(folder, leftover)?;
        fs::remove_dir_all(leftover)
    } else {
        fs::remove_file(leftover)
    };
    removed.with_context(|| format!("cannot remove {}", leftover.display()))
}

/// Whether `path` still leads to the open `file`.
#[cfg(unix)]
fn is_at(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    matches!((file.metadata(), path.metadata()), (Ok(a), Ok(b)) if (a.dev(), a.ino()) == (b.dev(), b.ino()))
}

/// Elsewhere an open file cannot be removed.
#[cfg(not(unix))]
fn is_at(_: &File, _: &Path) -> bool {
    true
}
