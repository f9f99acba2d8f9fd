//! A folder that one run has to itself, and drafts inside it that appear only when whole.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_distributed::Group;
use flashover_files::{Blame, PARTIAL_PREFIX, create_folder_of, mistake, refuse};
use tempfile::TempDir;

const LOCK_FILE: &str = ".flashover-lock";

/// A folder that no other run can hold. Rank 0 holds it for all, which must see the same files there.
pub(crate) struct HeldFolder {
    path: PathBuf,
    world: Group,
    _hold: Option<Hold>,
}

/// A hidden folder that all ranks write in. Rank 0 removes it when dropped; after a kill, the next run does.
pub(crate) struct Draft {
    path: PathBuf,
    folder: Option<TempDir>,
}

impl HeldFolder {
    /// Creates the folder that the job's `key` names, locks it, and clears out what a killed run left half written.
    pub(crate) fn take(key: &str, path: &Path, world: &Group) -> Result<Self> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let hold = world.agree(world.leads().then(|| Hold::take(key, path)).transpose())?;
        let folder = Self { path: path.to_owned(), world: world.clone(), _hold: hold };
        if world.size() > 1 {
            let probe = folder.draft()?;
            let unseen = || mistake!("{key} {} is not the folder that rank 0 sees; use a shared one", path.display());
            world.agree(probe.path().is_dir().then_some(()).ok_or_else(unseen))?;
        }
        Ok(folder)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn world(&self) -> &Group {
        &self.world
    }

    pub(crate) fn draft(&self) -> Result<Draft> {
        let mut folder = None;
        let name: PathBuf = self.world.on_leader(|| {
            let draft = tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempdir_in(&self.path);
            let draft = folder.insert(draft.with_context(|| format!("cannot write in {}", self.path.display()))?);
            Ok(draft.path().file_name().unwrap_or_default().into())
        })?;
        Ok(Draft { path: self.path.join(name), folder })
    }
}

impl Draft {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it stays when dropped.
    pub(crate) fn keep(&mut self, keep: bool) {
        self.folder.iter_mut().for_each(|folder| folder.disable_cleanup(keep));
    }
}

/// The system releases it however the process ends.
struct Hold {
    path: PathBuf,
    /// The folders that taking it created, innermost first. They go again if they stay empty.
    created: Vec<PathBuf>,
    _lock: File,
}

impl Hold {
    fn take(key: &str, path: &Path) -> Result<Self> {
        let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
        let created = path.ancestors().take_while(is_missing).map(Path::to_owned).collect();
        let unusable = || format!("cannot write in {key} {}", path.display());
        let lock_path = path.join(LOCK_FILE);
        let lock = loop {
            let opened = fs::create_dir_all(path).and_then(|()| File::create(&lock_path));
            let file = opened.with_context(unusable).users_mistake()?;
            match file.try_lock() {
                // The last holder unlinked this file between the opening and the locking.
                Ok(()) if is_unlinked(&file) => {}
                Ok(()) => break file,
                Err(TryLockError::WouldBlock) => {
                    refuse!("another run is using {}; wait for it to end, or choose another {key}", path.display())
                }
                Err(TryLockError::Error(error)) => {
                    tracing::warn!("{} cannot be locked ({error}), so nothing keeps other runs out", path.display());
                    break file;
                }
            }
        };
        let folder = Self { path: path.to_owned(), created, _lock: lock };
        for name in file_names(path)?.iter().filter(|name| name.starts_with(PARTIAL_PREFIX)) {
            let leftover = path.join(name);
            let removed = if leftover.is_dir() { fs::remove_dir_all(&leftover) } else { fs::remove_file(&leftover) };
            removed.with_context(|| format!("cannot remove {}", leftover.display()))?;
        }
        Ok(folder)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if cfg!(unix) {
            let _ = fs::remove_file(self.path.join(LOCK_FILE));
            let _ = self.created.iter().try_for_each(fs::remove_dir);
        }
    }
}

#[cfg(unix)]
fn is_unlinked(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| std::os::unix::fs::MetadataExt::nlink(&metadata) == 0)
}

#[cfg(not(unix))]
fn is_unlinked(_: &File) -> bool {
    false
}

/// Creates the folder of a file that the job's `key` names and that is written later, and refuses a name that cannot be.
pub(crate) fn prepare_file(key: &str, path: &Path) -> Result<()> {
    create_folder_of(path).with_context(|| key.to_owned())?;
    match path.metadata() {
        Ok(found) if found.is_dir() => refuse!("{key} must name a file, but {} is a folder", path.display()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => refuse!("{key}: {path:?} cannot name a file: {error}"),
        _ => Ok(()),
    }
}

/// The names in a folder, in order. Those that are not Unicode are not ours, and are left out.
pub(crate) fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    let mut names: Vec<_> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

pub(crate) fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot move {} to {}", from.display(), to.display()))
}

/// Removes a file, if it is there.
pub(crate) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Makes a folder's list of names survive a power cut, where the file system can.
pub(crate) fn sync(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error)
            if cfg!(unix) && !matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Err(error).with_context(|| format!("cannot write {} to disk", folder.display()))
        }
        _ => Ok(()),
    }
}

/// Whether two paths lead to one existing place.
pub(crate) fn is_same(one: &Path, other: &Path) -> bool {
    matches!((one.canonicalize(), other.canonicalize()), (Ok(one), Ok(other)) if one == other)
}
