//! Saves a run's checkpoints, one at a time. Training pauses for the small files and for a copy of the tensors, and a
//! [`Writing`] does the rest.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use flashover_backend::{AdamW, Device, HostMemory};
use flashover_core::Job;
use flashover_model::{Model, SaveOptions, TensorWriter};
use tracing::info;

use super::writing::{Publish, Writing};
use super::{RunRecord, Shelf, contents};
use crate::folder::HeldFolder;
use crate::listing::checkpoint_folder;
use crate::memory::GIB;
use crate::state::RunState;

/// What goes into a checkpoint. Without an optimizer it cannot be resumed.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    pub(crate) model: &'a Model,
    /// Writes it, with its tokenizer and card, in a folder.
    pub(crate) export: &'a dyn Fn(&mut TensorWriter, &Path) -> Result<()>,
    pub(crate) options: &'a SaveOptions,
    pub(crate) optimizer: Option<&'a AdamW>,
    pub(crate) run: &'a RunRecord,
    pub(crate) state: &'a RunState,
    pub(crate) is_only_as_best: bool,
}

/// Where a checkpoint's tensors wait to be written.
pub(crate) enum Staging {
    Host(HostMemory),
    /// Nowhere, for this reason. It is logged at the first save that it holds up.
    InPlace(Option<String>),
}

impl Staging {
    /// In the host's memory, if each rank's copy fits its `spare` bytes there. With `pins_ahead`, a GPU's copy has its
    /// memory pinned before the first save, which would otherwise pause for that.
    pub(crate) fn within(
        spare: usize,
        model: &Model,
        options: &SaveOptions,
        job: &Job,
        pins_ahead: bool,
    ) -> Result<Self> {
        let needed = model.deferred_bytes(options, if job.save_only_model { 0 } else { contents::MOMENTS_FILES.len() });
        if needed > spare {
            let [needed, spare] = [needed, spare].map(|bytes| bytes as f64 / GIB);
            return Ok(Self::InPlace(Some(format!(
                "a copy needs {needed:.1} GiB and the host has {spare:.1} GiB to spare"
            ))));
        }
        let memory = HostMemory::new(model.device());
        if pins_ahead && model.device() != Device::Cpu {
            memory.reserve(needed, |_| ())?;
        }
        Ok(Self::Host(memory))
    }
}

pub(crate) struct Saver {
    /// A writing has it while it publishes.
    shelf: Arc<Mutex<Shelf>>,
    staging: Staging,
}

impl Saver {
    pub(crate) fn new(shelf: Shelf, staging: Staging) -> Self {
        Self { shelf: Arc::new(Mutex::new(shelf)), staging }
    }

    /// It lacks a checkpoint whose writing has not ended.
    pub(crate) fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().expect("publishing does not panic")
    }

    /// Starts a checkpoint on all ranks, after the last one's writing has ended. If training goes on, it has been
    /// `paused_since` then.
    pub(crate) fn start(
        &mut self,
        job: &Job,
        output: &HeldFolder,
        snapshot: Snapshot,
        paused_since: Option<Instant>,
    ) -> Result<Writing> {
        let Snapshot { model, export, options, optimizer, run, state, is_only_as_best } = snapshot;
        let mut writer = match (&mut self.staging, paused_since) {
            (Staging::Host(memory), Some(_)) => TensorWriter::deferring(memory),
            (Staging::InPlace(reason), Some(_)) => {
                reason
                    .take()
                    .into_iter()
                    .for_each(|it| info!("training waits while checkpoints are written, since {it}"));
                TensorWriter::default()
            }
            (_, None) => TensorWriter::default(),
        };
        let (world, draft) = (output.world(), output.draft()?);
        export(&mut writer, draft.path())?;
        let write_tensors = |optimizer| contents::write_tensors(&mut writer, draft.path(), model, options, optimizer);
        let exact_weights = optimizer.map(write_tensors).transpose()?;
        world.on_leader(|| self.shelf().write_state([&output.path(), draft.path()], state, exact_weights))?;

        let (step, best) = (state.trainer.global_step, state.trainer.best_global_step);
        let (shelf, job, run, target) =
            (self.shelf.clone(), job.clone(), run.clone(), checkpoint_folder(&output.path(), step));
        let pause = paused_since.filter(|_| self.is_in_background()).map(|since| since.elapsed());
        let patience = Duration::from_secs(job.ddp_timeout);
        let publish: Publish = Box::new(move |draft| {
            let mut shelf = shelf.lock().expect("publishing does not panic");
            shelf.publish([draft, &target], step, is_only_as_best, &run)?;
            let pause = pause.map(|pause| format!(", for which training paused {:.2} s", pause.as_secs_f64()));
            info!("saved {}{}", target.display(), pause.unwrap_or_default());
            shelf.drop_surplus(&job, best)
        });
        world.agree(Writing::start(world, draft, writer, publish, patience))
    }

    /// Whether training can go on while a checkpoint is written.
    pub(crate) fn is_in_background(&self) -> bool {
        matches!(self.staging, Staging::Host(_))
    }
}
