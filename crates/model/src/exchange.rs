//! Expert parallelism: tokens travel to the ranks that hold their experts, and the outputs travel back (all-to-all).
//!
//! A token goes to a rank once, however many of its experts are there, and takes its router's logits along. That rank
//! weighs and adds up its own experts' outputs, so one row comes back. The router's gradient is linear in each
//! expert's part, so the ranks' parts of it simply add up too.
//!
//! The host waits for the device once in a layer, to learn how many rows all ranks send.

mod pieces;
mod surplus;

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use flashover_backend::{DType, Tensor};
use flashover_cuda::OutOfMemory;
use flashover_distributed::{Collective, Group, Pending};
use flashover_slots::{Admitted, Backward, Traced};

use self::pieces::{Arrivals, Size};
pub(crate) use self::surplus::Surplus;
use crate::ops::{Choices, HALVES, Rows};

/// Runs this rank's experts on some of the hidden states and logits that it receives.
pub(crate) type Local = Rc<dyn Fn([Tensor; 2], Admitted) -> Result<Traced<2, 1>>>;

/// Computes a layer's experts among `peers`.
pub(crate) fn run_experts(
    peers: &Group,
    surplus: &Surplus,
    inputs: [Tensor; 2],
    choices: &Choices,
    local: Local,
) -> Result<Traced<2, 1>> {
    let route = Route::plan(peers, surplus, choices)?;
    let [hidden, logits] = route.rows_of(inputs)?;
    let mut backwards = Vec::<Backward<2, 1>>::new();
    let outputs =
        route.round_trip([hidden, logits, route.rows.choices.clone()], |piece, [hidden, logits, choices]| {
            // SAFETY: each sender listed distinct choices among this rank's experts, and counted them.
            let (inputs, admitted) = ([hidden, logits], unsafe { Admitted::new(choices, piece.choices) });
            if !route.arrivals.is_crowded {
                let Traced { outputs, backward } = local(inputs, admitted)?;
                backwards.push(backward);
                return Ok(outputs);
            }
            let (outputs, local) = (local(inputs.clone(), admitted.clone())?.outputs, local.clone());
            backwards.push(Box::new(move |upstream| (local(inputs, admitted)?.backward)(upstream)));
            Ok(outputs)
        })?;
    Ok(Traced::new(outputs, move |upstream| {
        let mut backwards = backwards.into_iter();
        route
            .round_trip(route.rows_of(upstream)?, |_, upstream| backwards.next().expect("each piece has one")(upstream))
    }))
}

/// The way of one layer's tokens. What is sent, and what arrives, is a block of rows for each half and each rank.
struct Route {
    peers: Group,
    rows: Rows,
    /// Of each block.
    sent: Vec<Range<usize>>,
    arrivals: Arrivals,
}

impl Route {
    fn plan(peers: &Group, surplus: &Surplus, choices: &Choices) -> Result<Self> {
        // Each rank's numbers are exactly its part of them all.
        let (ranks, numbers) = (peers.size(), 2 * HALVES * peers.size());
        let all =
            Tensor::zeros(choices.chosen.device(), &[ranks, numbers.next_multiple_of(Group::ALIGNMENT)], DType::I32)?;
        let counted = choices.count(&all.entry(peers.rank()).rows(0..numbers).reshape(&[HALVES, ranks, 2]))?;
        peers.run(Collective::ShareParts(all.clone()))?;
        let size = |&[rows, choices]: &[i32; 2]| Size { rows: rows as usize, choices: choices as usize };
        let of_sender = |row: &[i32]| Vec::from_iter(row[..numbers].as_chunks().0.iter().map(size));
        let sizes = Vec::from_iter(all.to_vec::<i32>()?.chunks(all.shape()[1]).map(of_sender));
        let block_rows = Vec::from_iter(sizes[peers.rank()].iter().map(|size| size.rows));
        Ok(Self {
            peers: peers.clone(),
            // SAFETY: those are this rank's own counts.
            rows: unsafe { counted.list(&block_rows) }?,
            sent: pieces::end_to_end(block_rows),
            arrivals: Arrivals::new(&sizes, peers.rank(), choices.experts / ranks, surplus),
        })
    }

    fn rows_of<const N: usize>(&self, of_tokens: [Tensor; N]) -> Result<[Tensor; N]> {
        try_map(of_tokens, |tensor| self.rows.from_tokens.apply(&tensor))
    }

    /// Sends `rows` to their ranks, where each piece of them is `computed`, and adds up what comes back for each token.
    fn round_trip<const N: usize, const M: usize>(
        &self,
        rows: [Tensor; N],
        compute: impl FnMut(Size, [Tensor; N]) -> Result<[Tensor; M]>,
    ) -> Result<[Tensor; M]> {
        let summed = self.travel(rows, compute).and_then(|rows| try_map(rows, |rows| self.rows.to_tokens.apply(&rows)));
        summed.map_err(
            |error| if error.is::<OutOfMemory>() { error.context(self.arrivals.describe_load()) } else { error },
        )
    }

    /// Both halves set out at once. Each returns as soon as it is computed, while the rest is.
    fn travel<const N: usize, const M: usize>(
        &self,
        rows: [Tensor; N],
        mut compute: impl FnMut(Size, [Tensor; N]) -> Result<[Tensor; M]>,
    ) -> Result<[Tensor; M]> {
        let (pieces, ranks) = (&self.arrivals.pieces, self.peers.size());
        let room = |rows: usize, like: &Tensor| Tensor::empty(like.device(), &[rows, like.shape()[1]], like.dtype());
        let arriving = pieces.iter().map(|piece| try_map(rows.clone(), |like| room(piece.size.rows, &like)));
        let arriving = arriving.collect::<Result<Vec<_>>>()?;
        let outward = (0..HALVES).map(|half| self.start(half, &rows, &arriving, true));
        let (mut outward, mut homeward) = (outward.collect::<Result<Vec<_>>>()?, Vec::new());
        drop(rows);
        let (mut results, mut returning) = (Vec::new(), None);
        for (piece, inputs) in pieces.iter().zip(arriving) {
            let still_away = HALVES - piece.blocks.end.div_ceil(ranks);
            outward.drain(..outward.len() - still_away).try_for_each(Pending::finish)?;
            results.push(compute(piece.size, inputs)?);
            if returning.is_none() {
                returning = Some(try_map(results[0].clone(), |like| room(self.rows.choices.shape()[0], &like))?);
            }
            for half in homeward.len()..piece.blocks.end / ranks {
                homeward.push(self.start(half, returning.as_ref().expect("it was just made"), &results, false)?);
            }
        }
        homeward.into_iter().try_for_each(Pending::finish)?;
        Ok(returning.expect("there is a piece"))
    }

    /// Starts moving one half between this rank's own rows and the pieces of those that it computes.
    fn start<const N: usize>(
        &self,
        half: usize,
        own: &[Tensor; N],
        pieces: &[[Tensor; N]],
        is_outward: bool,
    ) -> Result<Pending> {
        let blocks = || half * self.peers.size()..(half + 1) * self.peers.size();
        let exchange = |at: usize| {
            let of_own = blocks().map(|block| own[at].rows(self.sent[block].clone())).collect();
            let in_pieces = blocks().map(|block| self.arrivals.place_of(block));
            let of_pieces = in_pieces.map(|(piece, rows)| pieces[piece][at].rows(rows)).collect();
            let (sends, receives) = if is_outward { (of_own, of_pieces) } else { (of_pieces, of_own) };
            Collective::Exchange { sends, receives }
        };
        self.peers.start((0..N).map(exchange).collect())
    }
}

fn try_map<const N: usize>(tensors: [Tensor; N], change: impl FnMut(Tensor) -> Result<Tensor>) -> Result<[Tensor; N]> {
    Ok(tensors.into_iter().map(change).collect::<Result<Vec<_>>>()?.try_into().expect("there are as many as before"))
}
