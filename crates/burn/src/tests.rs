//! Against the same layers in burn's own operations, on the CPU.

use burn::backend::Autodiff;
use burn::tensor::activation::{silu, softmax};
use burn::tensor::{Bool, Tensor, TensorData};
use flashover_backend::Device;
use flashover_backend::check::{Finding, assert_passed, random_tensor, tolerance};

use super::{AttentionOptions, Backend, Cpu, Cuda, CudaDevice, Heads, Routing, attention, experts};

type Matrix<B> = Tensor<Autodiff<B>, 2>;

const LENGTHS: [usize; 3] = [5, 1, 13];
const TOKENS: usize = 19;
const EXPERTS: usize = 4;
const HIDDEN: usize = 16;
const INTERMEDIATE: usize = 8;

/// The layer's output and the gradient of each input. Both backends get the same values, which bf16 holds exactly.
fn results<B: Backend, const N: usize>(
    device: &B::Device,
    shapes: [[usize; 2]; N],
    layer: impl Fn([Matrix<B>; N]) -> Matrix<B>,
) -> Vec<Vec<f32>> {
    let random = |shape: [usize; 2], seed| {
        let values = random_tensor(Device::Cpu, &shape, 0.5, seed).unwrap().to_vec::<f32>().unwrap();
        Matrix::<B>::from_data(TensorData::new(values, shape), device)
    };
    let inputs: [_; N] = std::array::from_fn(|index| random(shapes[index], index as u64).require_grad());
    let output = layer(inputs.clone());
    let gradients = (output.clone() * random(output.dims(), 9)).sum().backward();
    let all = [output.inner()].into_iter().chain(inputs.map(|input| input.grad(&gradients).unwrap()));
    all.map(|tensor| tensor.into_data().into_vec().unwrap()).collect()
}

fn every_expert_on_every_token([hidden, logits, gate_up, down]: [Matrix<Cpu>; 4]) -> Matrix<Cpu> {
    let ranked = Matrix::<Cpu>::from_inner(logits.clone().inner().sort_descending(1));
    let second_best = ranked.narrow(1, 1, 1).expand([TOKENS, EXPERTS]);
    let shares = softmax(logits.clone().mask_fill(logits.lower(second_best), f32::MIN), 1);
    let of_expert = |expert| {
        let rows = |matrix: &Matrix<Cpu>, block, count| matrix.clone().narrow(0, block * count, count).transpose();
        let [gate, up] = [0, 1].map(|half| hidden.clone().matmul(rows(&gate_up, 2 * expert + half, INTERMEDIATE)));
        (silu(gate) * up).matmul(rows(&down, expert, HIDDEN)) * shares.clone().narrow(1, expert, 1)
    };
    (0..EXPERTS).map(of_expert).reduce(|sum, term| sum + term).unwrap()
}

/// Two query heads share one key and value head.
fn masked_softmax([qkv]: [Matrix<Cpu>; 1]) -> Matrix<Cpu> {
    let sequence_of: Vec<_> = (0..LENGTHS.len()).flat_map(|number| vec![number; LENGTHS[number]]).collect();
    let is_hidden = |at: usize| at % TOKENS > at / TOKENS || sequence_of[at % TOKENS] != sequence_of[at / TOKENS];
    let mask = TensorData::new((0..TOKENS * TOKENS).map(is_hidden).collect(), [TOKENS, TOKENS]);
    let (mask, head) =
        (Tensor::<_, 2, Bool>::from_data(mask, &qkv.device()), |at| qkv.clone().narrow(1, at * HIDDEN, HIDDEN));
    let of_query = |at| softmax((head(at).matmul(head(2).transpose()) * 0.25).mask_fill(mask.clone(), f32::MIN), 1);
    Tensor::cat(vec![of_query(0).matmul(head(3)), of_query(1).matmul(head(3))], 1)
}

fn check<B: Backend>(device: &B::Device) {
    let compare = |name, ours: Vec<Vec<f32>>, expected: Vec<Vec<f32>>| {
        let limit = tolerance(B::our_device(device).unwrap());
        let pairs = ours.iter().zip(&expected).enumerate();
        let finding = |(number, (ours, expected)): (_, (&Vec<f32>, &Vec<f32>))| {
            Finding::of_values(format!("{name}, result {number}"), ours, expected, limit)
        };
        assert_passed(&pairs.map(finding).collect::<Vec<_>>());
    };
    let shapes =
        [[TOKENS, HIDDEN], [TOKENS, EXPERTS], [EXPERTS * 2 * INTERMEDIATE, HIDDEN], [EXPERTS * HIDDEN, INTERMEDIATE]];
    let ours = results::<B, 4>(device, shapes, |[hidden, logits, gate_up, down]| {
        let gate_up = gate_up.reshape([EXPERTS, 2 * INTERMEDIATE, HIDDEN]);
        experts(hidden, logits, gate_up, down.reshape([EXPERTS, HIDDEN, INTERMEDIATE]), Routing::new(2, true))
    });
    compare("experts", ours, results(&Default::default(), shapes, every_expert_on_every_token));

    let (shapes, heads) = ([[TOKENS, 4 * HIDDEN]], Heads::new(2, 1, HIDDEN));
    let ours =
        results::<B, 1>(device, shapes, |[qkv]| attention(qkv, &LENGTHS, heads, AttentionOptions::new(0.25, None)));
    compare("attention", ours, results(&Default::default(), shapes, masked_softmax));
}

#[test]
fn outputs_and_gradients_are_burns_own_on_the_cpu() {
    check::<Cpu>(&Default::default());
}

#[test]
#[ignore = "needs a GPU"]
fn outputs_and_gradients_are_burns_own_on_a_gpu() {
    check::<Cuda>(&CudaDevice::open(0).unwrap());
}
