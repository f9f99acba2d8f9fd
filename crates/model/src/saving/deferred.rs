//! Lets the files of a save be written later, on any thread, from copies of their tensors.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_backend::{HostMemory, HostTensor, Tensor};

use super::writer::{Output, sources_of, write_file};

/// Writes this rank's files of tensors. The default does so at once.
#[derive(Default)]
pub struct TensorWriter {
    memory: Option<HostMemory>,
    waiting: Vec<WaitingFile>,
    pub(super) paths: Vec<PathBuf>,
}

struct WaitingFile {
    path: PathBuf,
    outputs: Vec<Output>,
    /// In the order in which the outputs take them.
    sources: Vec<HostTensor>,
}

impl TensorWriter {
    /// One that only copies the tensors into `memory`, and writes them in [`TensorWriter::finish`].
    pub fn deferring(memory: &HostMemory) -> Self {
        Self { memory: Some(memory.clone()), ..Self::default() }
    }

    /// The files of all ranks. Each appears only when it is whole.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Writes what it has deferred. That needs neither the device nor the other ranks.
    pub fn finish(&mut self) -> Result<()> {
        self.waiting.drain(..).try_for_each(|WaitingFile { path, mut outputs, sources }| {
            let mut sources = sources.iter();
            write_file(&path, &mut outputs, |_| sources.next().expect("each source was copied").to_tensor())
        })
    }

    /// `next_source` gives the sources of `outputs`, one after another.
    pub(super) fn write(
        &mut self,
        path: &Path,
        mut outputs: Vec<Output>,
        mut next_source: impl FnMut() -> Result<Tensor>,
    ) -> Result<()> {
        let Some(memory) = &self.memory else { return write_file(path, &mut outputs, |_| next_source()) };
        let sources =
            sources_of(&mut outputs).iter().map(|_| memory.copy_of(&next_source()?)).collect::<Result<_>>()?;
        self.waiting.push(WaitingFile { path: path.to_owned(), outputs, sources });
        Ok(())
    }
}
