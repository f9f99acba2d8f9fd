//! Evaluates and differentiates a function written in burn operations.

use anyhow::Result;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, binary, unary};
use burn::backend::{Autodiff, Flex};
use burn::tensor::ops::FloatTensor;
use burn::tensor::{DType as BurnDType, Int, Tensor as BurnTensor, TensorData, TensorPrimitive};
use burn_cuda::Cuda;
use flashover_backend::{DType, Device, Tensor};

use super::bridge::Bridge;

/// A float32 tensor inside a formula.
pub(super) type Node<B, const RANK: usize = 2> = BurnTensor<Autodiff<B>, RANK>;

/// A function from matrices to one matrix, with a row for each token in the first input and in the output.
pub(super) trait Formula {
    fn apply<B: Bridge>(&self, inputs: &[Node<B>]) -> Node<B>;
}

/// The formula's value, in the format of its first input. `columns` is its width.
pub(super) fn evaluate(formula: &impl Formula, inputs: &[Tensor], columns: usize) -> Result<Tensor> {
    fn run<B: Bridge>(formula: &impl Formula, inputs: &[Tensor]) -> Result<Tensor> {
        let nodes = inputs.iter().map(|input| B::import(input).map(Node::from_inner)).collect::<Result<Vec<_>>>()?;
        B::export(formula.apply(&nodes).inner())
    }
    let first = &inputs[0];
    match first.device() {
        device if first.is_empty() => Tensor::zeros(device, &[0, columns], first.dtype()),
        Device::Cpu => run::<Flex>(formula, inputs),
        Device::Cuda(_) => run::<Cuda>(formula, inputs)?.cast(first.dtype()),
    }
}

/// The float32 gradient of each input that `wanted` marks, given the output's.
pub(super) fn differentiate(
    formula: &impl Formula,
    inputs: &[Tensor],
    wanted: &[bool],
    upstream: &Tensor,
) -> Result<Vec<Option<Tensor>>> {
    fn run<B: Bridge>(
        formula: &impl Formula,
        inputs: &[Tensor],
        wanted: &[bool],
        upstream: &Tensor,
    ) -> Result<Vec<Option<Tensor>>> {
        let leaf = |(input, &wanted)| Ok(Node::from_inner(B::import(input)?).set_require_grad(wanted));
        let leaves = inputs.iter().zip(wanted).map(leaf).collect::<Result<Vec<_>>>()?;
        let mut gradients = seed(formula.apply(&leaves), B::import(upstream)?).backward();
        leaves.iter().map(|leaf| leaf.grad_remove(&mut gradients).map(B::export).transpose()).collect()
    }
    let zeros =
        |(input, &wanted): (&Tensor, &bool)| wanted.then(|| Tensor::zeros(input.device(), input.shape(), DType::F32));
    match upstream.device() {
        _ if upstream.is_empty() => inputs.iter().zip(wanted).map(zeros).map(Option::transpose).collect(),
        Device::Cpu => run::<Flex>(formula, inputs, wanted, upstream),
        Device::Cuda(_) => run::<Cuda>(formula, inputs, wanted, upstream),
    }
}

/// Removes one of [`differentiate`]'s results, in the format of the input that it belongs to.
pub(super) fn gradient_for(input: &Tensor, gradient: &mut Option<Tensor>) -> Result<Tensor> {
    gradient.take().expect("the output depends on this input").cast(input.dtype())
}

/// Integers for `select` and `gather`, on the device of `beside`.
pub(super) fn indices<B: Bridge>(
    values: impl IntoIterator<Item = usize>,
    beside: &Node<B>,
) -> BurnTensor<Autodiff<B>, 1, Int> {
    let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
    let shape = [values.len()];
    BurnTensor::from_data(TensorData::new(values, shape), (&beside.device(), BurnDType::I32))
}

/// Makes `backward()` start from `upstream`, without the product and the sum of `(output * upstream).sum()`.
fn seed<B: Bridge>(output: Node<B>, upstream: BurnTensor<B, 2>) -> Node<B> {
    #[derive(Debug)]
    struct Seed;

    impl<B: Bridge> Backward<B, 1> for Seed {
        type State = FloatTensor<B>;

        fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
            unary::<B, _>(ops.parents, ops.node, gradients, |_| ops.state);
        }
    }

    let output = output.into_primitive().tensor();
    let seeded = match Backward::<B, 1>::prepare::<NoCheckpointing>(Seed, [output.node]).compute_bound().stateful() {
        OpsKind::Tracked(operation) => operation.finish(upstream.into_primitive().tensor(), output.primitive),
        OpsKind::UnTracked(_) => unreachable!("some input's gradient is wanted"),
    };
    Node::from_primitive(TensorPrimitive::Float(seeded))
}

/// `left * rightᵀ`, batched if of rank 3, on the backend's products: burn's own are several times slower.
pub(super) fn times_transposed<B: Bridge, const RANK: usize>(
    left: Node<B, RANK>,
    right: Node<B, RANK>,
) -> Node<B, RANK> {
    #[derive(Debug)]
    struct TimesTransposed<const RANK: usize>;

    impl<B: Bridge, const RANK: usize> Backward<B, 2> for TimesTransposed<RANK> {
        type State = [Tensor; 2];

        fn backward(self, ops: Ops<Self::State, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
            let [left, right] = ops.state;
            binary::<B, _, _>(
                ops.parents,
                ops.node,
                gradients,
                |upstream| computed::<B, RANK>(flashover_backend::product(&factor::<B, RANK>(upstream), &right)),
                |upstream| computed::<B, RANK>(flashover_backend::product(factor::<B, RANK>(upstream).t(), &left)),
            );
        }
    }

    // burn's operations cannot return an error, and panic when the device fails.
    fn factor<B: Bridge, const RANK: usize>(primitive: FloatTensor<B>) -> Tensor {
        let tensor = B::export::<RANK>(BurnTensor::from_primitive(TensorPrimitive::Float(primitive)));
        tensor
            .and_then(|tensor| tensor.cast(tensor.device().compute_dtype()))
            .unwrap_or_else(|error| panic!("{error:#}"))
    }

    fn computed<B: Bridge, const RANK: usize>(product: flashover_backend::Product) -> FloatTensor<B> {
        let output = product.named("plain slots").compute_as(DType::F32).and_then(|output| B::import::<RANK>(&output));
        output.unwrap_or_else(|error| panic!("{error:#}")).into_primitive().tensor()
    }

    let (left, right) = (left.into_primitive().tensor(), right.into_primitive().tensor());
    let factors = [left.primitive, right.primitive].map(factor::<B, RANK>);
    let output = computed::<B, RANK>(flashover_backend::product(&factors[0], factors[1].t()));
    let operation = Backward::<B, 2>::prepare::<NoCheckpointing>(TimesTransposed::<RANK>, [left.node, right.node]);
    Node::from_primitive(TensorPrimitive::Float(match operation.compute_bound().stateful() {
        OpsKind::Tracked(operation) => operation.finish(factors, output),
        OpsKind::UnTracked(operation) => operation.finish(output),
    }))
}
