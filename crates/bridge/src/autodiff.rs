//! Puts our backward passes into burn's graph.

use std::cell::Cell;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{CheckpointStrategy, NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, unary};
use burn::tensor::backend::AutodiffBackend;
use burn::tensor::ops::{FloatTensor, IntTensor};
use burn::tensor::{Tensor as BurnTensor, TensorMetadata, TensorPrimitive};
use flashover_backend::{DType, Device, Tensor};
use fragile::Sticky;

use crate::{Backend, Pullback, or_fail, take_all};

thread_local! {
    /// Whether burn's backward pass is running one of ours. It holds a lock that a second pass would wait for.
    static IS_PULLING_BACK: Cell<bool> = const { Cell::new(false) };
}

impl<B: Backend, C: CheckpointStrategy> Backend for Autodiff<B, C> {
    fn our_device(device: &Self::Device) -> Result<Device> {
        B::our_device(device)
    }

    fn share_floats(tensor: Tensor) -> Result<FloatTensor<Self>> {
        B::share_floats(tensor).map(Self::from_inner)
    }

    fn share_integers(tensor: Tensor) -> Result<IntTensor<Self>> {
        B::share_integers(tensor)
    }

    fn take_floats(tensor: FloatTensor<Self>) -> Result<Tensor> {
        B::take_floats(tensor.primitive)
    }

    fn operation<const N: usize>(
        inputs: [FloatTensor<Self>; N],
        forward: impl FnOnce([Tensor; N], [bool; N]) -> Result<(Tensor, Pullback<N>)>,
    ) -> Result<FloatTensor<Self>> {
        let wanted = inputs.each_ref().map(|input| input.is_tracked());
        // burn forgets the steps of a node that has no tensor left, so these last until the output is their child.
        let (nodes, _holds) = (inputs.each_ref().map(|it| it.node.clone()), inputs.each_ref().map(|it| it.rc.clone()));
        let shapes = inputs.each_ref().map(|input| input.shape().to_vec());
        let (output, pullback) = forward(take_all::<Self, N>(inputs)?, wanted)?;
        let step = Step { pullback: Sticky::new(pullback), shapes };
        let output = B::share_floats(output.cast(DType::F32)?)?;
        Ok(Backward::<B, N>::prepare::<C>(step, nodes).compute_bound().stateless(output))
    }
}

/// burn wants a step that may go to another thread, which a slot's closure may not.
struct Step<const N: usize> {
    pullback: Sticky<Pullback<N>>,
    /// Those of the inputs.
    shapes: [Vec<usize>; N],
}

impl<const N: usize> Step<N> {
    fn pull_back<B: Backend>(self, ops: Ops<(), N>, gradients: &mut Gradients) -> Result<()> {
        let elsewhere = |_| anyhow!("call backward() on the thread that ran Flashover's operations");
        let pullback = self.pullback.try_into_inner().map_err(elsewhere)?;
        let upstream = B::take_floats(gradients.consume::<B>(&ops.node))?;
        let device = upstream.device();
        IS_PULLING_BACK.set(true);
        let found = pullback(upstream);
        IS_PULLING_BACK.set(false);
        for ((parent, gradient), shape) in ops.parents.into_iter().zip(found?).zip(self.shapes) {
            let Some(parent) = parent else { continue };
            let gradient = gradient.map_or_else(|| Tensor::zeros(device, &shape, DType::F32), |it| it.cast(DType::F32));
            gradients.register::<B>(parent.id, B::share_floats(gradient?.reshape(&shape))?);
        }
        Ok(())
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Step<N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        or_fail(self.pull_back::<B>(ops, gradients));
    }
}

impl<const N: usize> fmt::Debug for Step<N> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "an operation of Flashover's on {:?}", self.shapes)
    }
}

/// burn's `backward()`, starting from `upstream` in place of ones. `None` if `output` depends on no leaf.
pub fn backward_from<B: Backend, const RANK: usize>(
    output: BurnTensor<Autodiff<B>, RANK>,
    upstream: BurnTensor<B, RANK>,
) -> Result<Option<Gradients>> {
    #[derive(Debug)]
    struct Seed<B: Backend>(FloatTensor<B>);

    impl<B: Backend> Backward<B, 1> for Seed<B> {
        type State = ();

        fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
            unary::<B, _>(ops.parents, ops.node, gradients, |_| self.0);
        }
    }

    ensure!(!IS_PULLING_BACK.get(), "a formula cannot be differentiated inside the backward pass of another");
    assert_eq!(output.dims(), upstream.dims(), "a gradient has the shape of its tensor");
    let (stand_in, output) = (BurnTensor::<B, 1>::empty([1], &upstream.device()), output.into_primitive().tensor());
    if !output.is_tracked() {
        return Ok(None);
    }
    let seed = Seed::<B>(upstream.into_primitive().tensor()).prepare::<NoCheckpointing>([output.node.clone()]);
    let root = seed.compute_bound().stateless(stand_in.into_primitive().tensor());
    drop(output);
    Ok(Some(BurnTensor::<Autodiff<B>, 1>::from_primitive(TensorPrimitive::Float(root)).backward()))
}
