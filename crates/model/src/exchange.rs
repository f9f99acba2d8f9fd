//! Expert parallelism: tokens travel to the ranks that hold their experts, and the outputs travel back.
//!
//! A token goes to a rank once, however many of its experts are there, and takes its router's logits along. That rank
//! weighs and adds up its own experts' outputs, so one row comes back. The router's gradient is linear in each
//! expert's part, so the ranks' parts of it simply add up too.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_distributed::{Collective, Group};
use flashover_slots::{Admitted, Traced};

use crate::ops::{NO_ROW, RowTable};

/// Each token's experts among all of a layer's `experts`.
pub(crate) struct Choices {
    /// `[tokens * top_k]`, best first and distinct within a token; [`Admitted::NONE`] where a choice is dropped.
    pub(crate) chosen: Vec<i32>,
    pub(crate) top_k: usize,
    pub(crate) experts: usize,
}

/// Computes a layer's experts among `peers`. `local` runs this rank's on the hidden states and logits that it receives.
pub(crate) fn run_experts(
    peers: &Group,
    [hidden, logits]: [Tensor; 2],
    choices: &Choices,
    local: impl FnOnce(Tensor, Tensor, Admitted) -> Result<Traced<2, 1>>,
) -> Result<Traced<2, 1>> {
    let (route, admitted) = Route::plan(peers, &hidden, choices)?;
    let [hidden, logits] = route.out([hidden, logits])?;
    let Traced { outputs, backward } = local(hidden, logits, admitted)?;
    Ok(Traced::new(route.back(outputs)?, move |upstream| route.back(backward(route.out(upstream)?)?)))
}

/// The way of one layer's tokens.
struct Route {
    peers: Group,
    /// From tokens to the rows that are sent, which are in the order of their ranks, and back.
    to_rows: RowTable,
    to_tokens: RowTable,
    /// How many rows go to each rank, and come from each.
    sent: Vec<usize>,
    received: Vec<usize>,
}

impl Route {
    fn plan(peers: &Group, hidden: &Tensor, choices: &Choices) -> Result<(Self, Admitted)> {
        let (Choices { chosen, top_k, experts }, [tokens, _], device) = (choices, hidden.dims(), hidden.device());
        let (ranks, each) = (peers.size(), (experts / peers.size()) as i32);
        let (mut row_tokens, mut token_rows) = (Vec::new(), vec![NO_ROW; tokens * ranks]);
        // For each row its choices among its rank's experts, and for each rank its rows and their choices in all.
        let (mut row_choices, mut sizes) = (Vec::new(), vec![[0; 2]; ranks]);
        for (rank, [rows, admitted]) in sizes.iter_mut().enumerate() {
            let held = rank as i32 * each..(rank as i32 + 1) * each;
            for (token, chosen) in chosen.chunks(*top_k).enumerate() {
                let count = chosen.iter().filter(|expert| held.contains(expert)).count();
                if count > 0 {
                    token_rows[token * ranks + rank] = row_tokens.len() as i32;
                    row_tokens.push(token as i32);
                    let index = |expert: &i32| if held.contains(expert) { expert - held.start } else { Admitted::NONE };
                    row_choices.extend(chosen.iter().map(index));
                    (*rows, *admitted) = (*rows + 1, *admitted + count);
                }
            }
        }

        let arriving: Vec<[usize; 2]> = peers.gather(&sizes)?.iter().map(|sizes| sizes[peers.rank()]).collect();
        let route = Self {
            peers: peers.clone(),
            to_rows: RowTable::new(device, &row_tokens, 1, tokens)?,
            to_tokens: RowTable::new(device, &token_rows, ranks, row_tokens.len())?,
            sent: sizes.iter().map(|[rows, _]| *rows).collect(),
            received: arriving.iter().map(|[rows, _]| *rows).collect(),
        };
        let row_choices = Tensor::from_slice(device, &[row_tokens.len(), *top_k], &row_choices)?;
        let [experts] = route.exchange([row_choices], &route.sent, &route.received)?;
        // SAFETY: every sender made its indices and its count in the loop above, from distinct choices.
        Ok((route, unsafe { Admitted::new(experts, arriving.iter().map(|[_, admitted]| admitted).sum()) }))
    }

    /// From a row for each of this rank's tokens, to one for each token that it receives.
    fn out<const N: usize>(&self, tensors: [Tensor; N]) -> Result<[Tensor; N]> {
        self.exchange(try_map(tensors, |tensor| self.to_rows.apply(&tensor))?, &self.sent, &self.received)
    }

    /// The other way, adding up what comes back for one token.
    fn back<const N: usize>(&self, tensors: [Tensor; N]) -> Result<[Tensor; N]> {
        try_map(self.exchange(tensors, &self.received, &self.sent)?, |rows| self.to_tokens.apply(&rows))
    }

    fn exchange<const N: usize>(&self, tensors: [Tensor; N], going: &[usize], coming: &[usize]) -> Result<[Tensor; N]> {
        if self.peers.size() == 1 {
            return Ok(tensors);
        }
        let by_rank = |tensor: &Tensor, counts: &[usize]| {
            let next = |end: &mut usize, count: &usize| Some(tensor.rows(std::mem::replace(end, *end + count)..*end));
            counts.iter().scan(0, next).collect()
        };
        let mut exchanges = Vec::new();
        let arrived = try_map(tensors, |tensor| {
            let arrived = Tensor::empty(tensor.device(), &[coming.iter().sum(), tensor.shape()[1]], tensor.dtype())?;
            exchanges
                .push(Collective::Exchange { sends: by_rank(&tensor, going), receives: by_rank(&arrived, coming) });
            Ok(arrived)
        })?;
        self.peers.start(exchanges)?.finish()?;
        Ok(arrived)
    }
}

fn try_map<const N: usize>(tensors: [Tensor; N], change: impl FnMut(Tensor) -> Result<Tensor>) -> Result<[Tensor; N]> {
    Ok(tensors.into_iter().map(change).collect::<Result<Vec<_>>>()?.try_into().expect("there are as many as before"))
}
