//! A checkpoint on its way to the disk, on another thread of each rank.
//!
//! The threads use no collectives, which belong to the training loop. Each writes its rank's files into the draft, and
//! rank 0's publishes that once it sees them all. So a checkpoint appears even if the loop has stopped.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use flashover_distributed::Group;
use flashover_model::TensorWriter;
use rayon::ThreadPoolBuilder;

use crate::folder::Draft;
use crate::listing::file_names;

const BETWEEN_LOOKS: Duration = Duration::from_millis(10);
/// How long a network file system may take to show rank 0 the files that the others have written.
const LONGEST_DELAY: Duration = Duration::from_secs(120);
/// Encoding and hashing have threads of their own, since training would otherwise queue behind whole files.
const THREADS: usize = 4;

/// Takes a draft that has all its files.
pub(super) type Publish = Box<dyn FnOnce(&Path) -> Result<()> + Send>;

/// If it is dropped before [`Writing::finish`], as when a run fails, it still waits for the checkpoint.
pub(crate) struct Writing {
    world: Group,
    /// It outlasts every rank's writing, so that one rank's failure does not become the others'.
    draft: Draft,
    thread: Option<JoinHandle<Result<()>>>,
    /// Once it is set, rank 0's thread waits for files only until then.
    deadline: Arc<OnceLock<Instant>>,
    has_failed: Arc<AtomicBool>,
    /// How long a rank of a failed run waits for the others.
    patience: Duration,
}

impl Writing {
    pub(super) fn start(
        world: &Group,
        draft: Draft,
        mut writer: TensorWriter,
        publish: Publish,
        patience: Duration,
    ) -> Result<Self> {
        let (folder, leads) = (draft.path().to_owned(), world.leads());
        let (deadline, has_failed) = (Arc::<OnceLock<Instant>>::default(), Arc::<AtomicBool>::default());
        let (waits_until, reports_failure) = (deadline.clone(), has_failed.clone());
        if world.size() == 1 {
            deadline.get_or_init(Instant::now);
        }
        let write = move || {
            writer.finish().inspect_err(|_| reports_failure.store(true, Ordering::Relaxed))?;
            if !leads {
                return Ok(());
            }
            for path in writer.paths() {
                while !is_listed(path)? {
                    ensure!(waits_until.get().is_none_or(|&end| Instant::now() < end), "{} is missing", path.display());
                    thread::sleep(BETWEEN_LOOKS);
                }
            }
            publish(&folder)
        };
        let pool = ThreadPoolBuilder::new().num_threads(THREADS).build()?;
        let thread = thread::Builder::new().name("checkpoint".into()).spawn(move || pool.install(write))?;
        Ok(Self { world: world.clone(), draft, thread: Some(thread), deadline, has_failed, patience })
    }

    /// Whether [`Writing::finish`] would return soon. All ranks call it.
    pub(crate) fn has_ended(&self) -> Result<bool> {
        // If another rank has failed, rank 0's thread goes on waiting for its files.
        let all = self.world.gather(&(self.is_running(), self.has_failed.load(Ordering::Relaxed)))?;
        Ok(all.iter().all(|(is_running, _)| !is_running) || all.iter().any(|(_, has_failed)| *has_failed))
    }

    /// Waits until the checkpoint is published, or has failed on any rank. All ranks call it.
    pub(crate) fn finish(mut self) -> Result<()> {
        let world = self.world.clone();
        let of_others = world.agree(if world.leads() { Ok(()) } else { self.join() });
        self.deadline.get_or_init(|| Instant::now() + if of_others.is_ok() { LONGEST_DELAY } else { Duration::ZERO });
        of_others.and(world.agree(self.join()))
    }

    fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    fn join(&mut self) -> Result<()> {
        let join = |thread: JoinHandle<_>| thread.join().unwrap_or_else(|_| Err(anyhow!("its thread panicked")));
        self.thread.take().map_or(Ok(()), join)
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if self.thread.is_none() {
            return;
        }
        // The job's processes are ended as soon as one has, so the other ranks stay until rank 0 has published.
        let (started, leads) = (Instant::now(), self.world.leads());
        let is_awaited = || {
            if leads {
                self.is_running()
            } else {
                self.draft.path().exists() && !self.has_failed.load(Ordering::Relaxed)
            }
        };
        while is_awaited() && started.elapsed() < self.patience {
            thread::sleep(BETWEEN_LOOKS);
        }
        self.deadline.get_or_init(Instant::now);
        if let Err(error) = self.join() {
            tracing::warn!("the last checkpoint could not be saved either: {error:#}");
        }
    }
}

/// By listing its folder, since a network file system may remember for a minute that a name was missing.
fn is_listed(path: &Path) -> Result<bool> {
    let (folder, name) = path.parent().zip(path.file_name()).context("a file has a folder and a name")?;
    Ok(file_names(folder)?.iter().any(|listed| name == listed.as_str()))
}
