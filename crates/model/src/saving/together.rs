//! Writes files with all ranks at once. Each file has one writer, which is all that a network file system can be trusted
//! with. In each round, every rank is sent the parts of the one parameter that it writes next.

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_distributed::Collective;

use super::TensorWriter;
use super::writer::{Output, sources_of};
use crate::model::{Held, Model};

/// One file, and the rank that writes it.
pub(super) struct Shard {
    pub(super) writer: usize,
    pub(super) outputs: Vec<Output>,
}

/// Deals the outputs of each source to `writers` ranks, and cuts each rank's into shards of at most `max_bytes`.
pub(super) fn plan(mut sources: Vec<Vec<Output>>, writers: usize, max_bytes: usize) -> Vec<Shard> {
    // A round lasts as long as its largest parameter takes, so those of one size go together.
    if writers > 1 {
        sources.sort_by_key(|outputs| Reverse(outputs.iter().map(Output::bytes).sum::<usize>()));
    }
    let mut dealt: Vec<_> = (0..writers).cycle().zip(sources).collect();
    dealt.sort_by_key(|(writer, _)| *writer);
    let (mut shards, mut bytes) = (Vec::<Shard>::new(), 0usize);
    for (writer, outputs) in dealt {
        for output in outputs {
            bytes += output.bytes();
            match shards.last_mut() {
                Some(shard) if shard.writer == writer && bytes <= max_bytes => shard.outputs.push(output),
                _ => {
                    bytes = output.bytes();
                    shards.push(Shard { writer, outputs: vec![output] });
                }
            }
        }
    }
    shards
}

impl Model {
    /// `own_part` gives this rank's flat part of one of the `sources`. If any rank fails to write, all fail.
    pub(super) fn write_shards(
        &self,
        writer: &mut TensorWriter,
        mut shards: Vec<(PathBuf, Shard)>,
        sources: &[&Held],
        own_part: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<()> {
        let world = self.mesh().world();
        let mut queues = vec![Vec::new(); world.size()];
        shards.iter_mut().for_each(|(_, shard)| queues[shard.writer].extend(sources_of(&mut shard.outputs)));
        let mut rounds = (0..queues.iter().map(Vec::len).max().unwrap_or(0)).map(|round| {
            let wanted: Vec<_> = queues.iter().map(|queue| queue.get(round).copied()).collect();
            self.assemble(&wanted, sources, &own_part)
        });
        writer.paths.extend(shards.iter().map(|(path, _)| path.clone()));
        let mut own = shards.into_iter().filter(|(_, shard)| shard.writer == world.rank());
        let written = own.try_for_each(|(path, shard)| {
            writer.write(&path, shard.outputs, || rounds.next().expect("there is a round for each source"))
        });
        // The others still need this rank's parts, even if its own disk is full.
        if world.size() > 1 {
            rounds.try_for_each(|round| round.map(drop))?;
        }
        world.agree(written)
    }

    /// Gives each rank the whole of the source that it wants, or an empty tensor.
    fn assemble(
        &self,
        wanted: &[Option<usize>],
        sources: &[&Held],
        own_part: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (world, device) = (self.mesh().world(), self.device());
        if let [Some(source)] = wanted {
            return own_part(*source);
        }
        let nothing = Tensor::empty(device, &[0], device.compute_dtype())?;
        let part =
            |source: &Option<usize>| source.map_or(Ok(nothing.clone()), |source| own_part(source)?.to_device(device));
        let sends = wanted.iter().map(part).collect::<Result<Vec<_>>>()?;
        let held = wanted[world.rank()].map(|source| sources[source]);
        let length = held.map_or(0, |held| held.spec.padded_count());
        let whole = Tensor::empty(device, &[length], sends[world.rank()].dtype())?;
        let receives = (0..world.size()).map(|rank| whole.rows(held.map_or(0..0, |held| self.owned_by(held, rank))));
        world.run(Collective::Exchange { sends, receives: receives.collect() })?;
        Ok(whole)
    }
}
