//! Multiplications by factors that only the device has: a stored number, a token's position, or an expert's own.

use anyhow::Result;
use flashover_backend::{DType, Device, Parameter, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Routing, Sequences, Traced};

use super::ROW_THREADS;

kernel_module!(static SCALING = Module::new("scaling", include_str!("../../kernels/scaling.cu")));

/// `scale * (first + second)`, where `scale` is float32 `[1]`.
pub(crate) fn scaled_sum([first, second]: [Tensor; 2], scale: Tensor) -> Result<Traced<2, 1>> {
    second.assert_like(&first);
    scale.assert_is(first.device(), &[1], DType::F32);
    let scaled = move |first: &Tensor, second: Option<&Tensor>| {
        let Device::Cuda(gpu) = first.device() else {
            return second.map_or(Ok(first.clone()), |it| first.add_scaled(it, 1.0))?.scaled(scale.read::<f32>()[0]);
        };
        let sum = Tensor::empty(first.device(), first.shape(), DType::BF16)?;
        first.assert_like(&sum);
        let launch = Launch::over(sum.len().div_ceil(8)).bytes((2 + usize::from(second.is_some())) * sum.byte_len());
        // SAFETY: the tensors are alike.
        unsafe { gpu.launch(&SCALING, "scaled_sum", launch, &[&sum, first, &second, &scale, &(sum.len() as i64)]) }?;
        Ok(sum)
    };
    Ok(Traced::new([scaled(&first, Some(&second))?], move |[upstream]| {
        scaled(&upstream, None).map(|it| [it.clone(), it])
    }))
}

/// Multiplies the first `columns` of each row by `1 + beta * ln(1 + floor(position / length))`.
pub(crate) fn grow_queries(
    qkv: Tensor,
    columns: usize,
    sequences: &Sequences,
    beta: f32,
    length: usize,
) -> Result<Traced<1, 1>> {
    let (positions, [tokens, width]) = (sequences.positions(), qkv.dims());
    assert!(tokens == positions.len() && columns <= width, "{qkv:?} has no {columns} columns for each position");
    let grow = move |rows: Tensor| {
        let rows = rows.into_unique()?;
        rows.assert_is(positions.device(), &[tokens, width], rows.device().compute_dtype());
        let Device::Cuda(gpu) = rows.device() else {
            for (row, position) in rows.write::<f32>().chunks_mut(width).zip(&*positions.read::<i32>()) {
                let factor = 1.0 + beta * ((position / length as i32) as f32).ln_1p();
                row[..columns].iter_mut().for_each(|value| *value *= factor);
            }
            return Ok([rows]);
        };
        let (launch, sizes) = (
            Launch::new(tokens, ROW_THREADS).bytes(4 * tokens * columns),
            [columns, width, length].map(|it| it as i32),
        );
        // SAFETY: there is a position for each row, and a row has those columns.
        unsafe {
            gpu.launch(&SCALING, "grow_queries", launch, &[&rows, &positions, &sizes[0], &sizes[1], &beta, &sizes[2]])
        }?;
        Ok([rows])
    };
    Ok(Traced::new(grow(qkv)?, move |[upstream]| grow(upstream)))
}

/// `routing` with each share times its expert's entry of `scales`, whose gradient its own pullback adds.
pub(crate) fn scale_shares(routing: Routing, scales: &Parameter) -> Result<Routing> {
    assert_eq!(scales.shape(), [routing.scored()]);
    let (experts, scored, scales) = (routing.experts().clone(), routing.scored(), scales.clone());
    let shares = by_expert(routing.shares(), &experts, &scales.value()?)?;
    let pullback = move |upstream: &Tensor| {
        if scales.is_trainable() {
            scales.add_gradient(&gradient_of_scales(&routing, upstream)?)?;
        }
        routing.logit_gradients(&by_expert(upstream, routing.experts(), &scales.value()?)?)
    };
    // SAFETY: the choices are those of another routing.
    Ok(unsafe { Routing::new(experts, shares, scored, pullback) })
}

/// `values` and `experts` are a routing's `[tokens, top_k]`.
fn by_expert(values: &Tensor, experts: &Tensor, scales: &Tensor) -> Result<Tensor> {
    let scaled = values.empty_like()?;
    let Device::Cuda(gpu) = values.device() else {
        let (values, experts, scales) = (values.read::<f32>(), experts.read::<i32>(), scales.read::<f32>());
        let products = values.iter().zip(&*experts).map(|(value, &expert)| value * scales[expert as usize]);
        scaled.write::<f32>().iter_mut().zip(products).for_each(|(scaled, product)| *scaled = product);
        return Ok(scaled);
    };
    // SAFETY: a routing's experts are below the number of the scales.
    unsafe {
        gpu.launch(
            &SCALING,
            "scale_shares",
            Launch::over(values.len()),
            &[&scaled, values, experts, scales, &(values.len() as i32)],
        )
    }?;
    Ok(scaled)
}

fn gradient_of_scales(routing: &Routing, upstream: &Tensor) -> Result<Tensor> {
    let (shares, experts) = (routing.shares(), routing.experts());
    let gradient = Tensor::zeros(shares.device(), &[routing.scored()], DType::F32)?;
    let Device::Cuda(gpu) = shares.device() else {
        let (shares, experts, upstream) = (shares.read::<f32>(), experts.read::<i32>(), upstream.read::<f32>());
        for ((share, &expert), upstream) in shares.iter().zip(&*experts).zip(&*upstream) {
            gradient.write::<f32>()[expert as usize] += share * upstream;
        }
        return Ok(gradient);
    };
    let (launch, choices) = (Launch::new(gradient.len(), 1024), shares.len() as i32);
    // SAFETY: `upstream` is like the shares, and there is a block for each value of the gradient.
    unsafe { gpu.launch(&SCALING, "share_scale_gradient", launch, &[&gradient, shares, experts, upstream, &choices]) }?;
    Ok(gradient)
}
