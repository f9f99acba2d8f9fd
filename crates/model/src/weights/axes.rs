//! Between the order of a tensor's values in memory, and a file that has its axes reversed.

use rayon::prelude::*;

use crate::spec::Axes;

/// So many rows of the result are written at once, so that what is read of the source fills a cache line.
const TILE: usize = 32;

/// The `bytes` of values of these `sizes`, with their axes in the reverse order. A value has two or four bytes.
pub(crate) fn reverse_axes(bytes: &[u8], sizes: Axes) -> Vec<u8> {
    match bytes.len() / sizes.iter().product::<usize>() {
        2 => reversed(bytes.as_chunks::<2>().0, sizes).into_flattened(),
        _ => reversed(bytes.as_chunks::<4>().0, sizes).into_flattened(),
    }
}

/// The same for values. It is a transposition, once the axes are divided into two sides that are each reversed by a table.
pub(crate) fn reversed<T: Copy + Send + Sync>(values: &[T], sizes: Axes) -> Vec<T> {
    if values.is_empty() {
        return Vec::new();
    }
    let count = |axes: &[usize]| axes.iter().product::<usize>();
    let middle = (0..sizes.len()).max_by_key(|&at| count(&sizes[..at]).min(count(&sizes[at..]))).unwrap_or(0);
    let offsets = |axes: std::ops::Range<usize>| {
        axes.rev().fold(vec![0], |outer, axis| {
            let stride = count(&sizes[axis + 1..]);
            outer.iter().flat_map(|start| (0..sizes[axis]).map(move |at| start + at * stride)).collect()
        })
    };
    let (rows, columns, mut result) = (offsets(middle..sizes.len()), offsets(0..middle), values.to_vec());
    result.par_chunks_mut(TILE * columns.len()).zip(rows.par_chunks(TILE)).for_each(|(tile, rows)| {
        for (at, column) in columns.iter().enumerate() {
            tile[at..]
                .iter_mut()
                .step_by(columns.len())
                .zip(rows)
                .for_each(|(value, row)| *value = values[column + row]);
        }
    });
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_goes_to_its_reversed_index() {
        for sizes @ [a, b, c, d] in [[1, 1, 1, 1], [1, 2, 37, 70], [70, 37, 2, 1], [3, 5, 2, 7], [1, 1, 2, 40]] {
            let result = reversed(&Vec::from_iter(0..a * b * c * d), sizes);
            for at in 0..result.len() {
                let (i, j, k, l) = (at / (b * c * d), at / (c * d) % b, at / d % c, at % d);
                assert_eq!(result[((l * c + k) * b + j) * a + i], at, "{sizes:?}");
            }
        }
    }
}
