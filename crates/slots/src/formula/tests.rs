use flashover_backend::Role;
use flashover_backend::check::{Finding, assert_passed, random_tensor, tolerance};

use super::*;
use crate::{Linear, Plain, Projection};

/// Of `[input, weight, bias]`.
struct Affine {
    uses_burns_product: bool,
}

impl Formula for Affine {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let [input, weight, bias] = [0, 1, 2].map(|index| inputs[index].clone());
        bias + if self.uses_burns_product { input.matmul(weight.transpose()) } else { times_transposed(input, weight) }
    }
}

/// The plain projection's backward pass is written by hand.
fn check_against_the_plain_projection(device: Device) -> Result<()> {
    for (tokens, uses_burns_product) in [(0, false), (1, false), (37, false), (37, true)] {
        let results = |forward: &dyn Fn(Tensor, &Parameter, &Parameter) -> Result<Traced<1, 1>>| {
            let parameter = |shape| Parameter::new("", random_tensor(device, shape, 1.0, 1)?, Role::Shared).trainable();
            let (weight, bias) = (parameter(&[5, 11])?, parameter(&[5])?);
            let Traced { outputs: [output], backward } =
                forward(random_tensor(device, &[tokens, 11], 1.0, 2)?, &weight, &bias)?;
            let [gradient] = backward([random_tensor(device, &[tokens, 5], 1.0, 3)?])?;
            anyhow::Ok([output, gradient, weight.summed_gradient()?.unwrap(), bias.summed_gradient()?.unwrap()])
        };
        let ours = results(&|input, weight, bias| Affine { uses_burns_product }.trace([input], &[weight, bias]))?;
        let expected = results(&|input, weight, bias| {
            Linear::forward(&Plain, input, &Projection::new(weight.clone(), Some(bias.clone())))
        })?;
        for (ours, expected) in ours.iter().zip(&expected) {
            assert_eq!((ours.shape(), ours.dtype()), (expected.shape(), expected.dtype()));
            assert_passed(&[Finding::of_tensors("a formula", ours, expected, tolerance(device))?]);
        }
    }
    Ok(())
}

#[test]
fn a_formula_with_parameters_gets_its_backward_pass() -> Result<()> {
    check_against_the_plain_projection(Device::Cpu)
}

#[test]
#[ignore = "needs a GPU"]
fn a_formula_with_parameters_gets_its_backward_pass_on_a_gpu() -> Result<()> {
    check_against_the_plain_projection(Device::cuda()?)?;
    check_against_the_plain_projection(Device::cuda()?.in_float32())
}

#[test]
fn a_formula_inside_anothers_backward_pass_is_an_error_and_no_deadlock() -> Result<()> {
    struct Nested;

    impl Formula for Nested {
        fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
            differentiable([inputs[0].clone()], |[input]| crate::Activation::swiglu(&Plain, input))
        }
    }

    let Traced { outputs, backward } = Nested.trace([random_tensor(Device::Cpu, &[3, 4], 1.0, 1)?], &[])?;
    assert!(backward(outputs).unwrap_err().to_string().contains("inside the backward pass of another"));
    Ok(())
}

#[test]
fn without_tokens_another_input_has_a_gradient_of_zeros() -> Result<()> {
    struct Product;

    impl Formula for Product {
        fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
            times_transposed(inputs[0].clone(), inputs[1].clone())
        }
    }

    let inputs = [random_tensor(Device::Cpu, &[0, 4], 1.0, 1)?, random_tensor(Device::Cpu, &[3, 4], 1.0, 2)?];
    let Traced { outputs, backward } = Product.trace(inputs, &[])?;
    assert_eq!(outputs[0].shape(), [0, 3]);
    assert_eq!(backward(outputs)?[1].to_vec::<f32>()?, [0.0; 12]);
    Ok(())
}
