//! Reads safetensors files with the format's own library, and compares them tensor by tensor.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use flashover_backend::check::{Finding, assert_passed};
use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};

#[derive(Clone, Debug, PartialEq)]
pub struct Tensors(pub BTreeMap<String, Vec<f32>>);

impl Tensors {
    /// Of one file, or of all those in a folder.
    #[track_caller]
    pub fn read(path: &Path) -> Self {
        if path.is_dir() {
            let files = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
            let files = files.filter(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
            let tensors = Self(files.flat_map(|file| Self::read(&file).0).collect());
            assert!(!tensors.0.is_empty(), "{} has no tensors", path.display());
            return tensors;
        }
        let bytes = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let values = |view: safetensors::tensor::TensorView| match view.dtype() {
            Dtype::F32 => view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            Dtype::BF16 => view.data().as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::F16 => view.data().as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            other => panic!("no test reads {other}"),
        };
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        Self(tensors.into_iter().map(|(name, view)| (name, values(view))).collect())
    }

    /// How each tensor differs from `start`'s.
    pub fn minus(mut self, start: &Self) -> Self {
        for (name, values) in &mut self.0 {
            values.iter_mut().zip(&start.0[name]).for_each(|(value, start)| *value -= start);
        }
        self
    }

    /// The same names, and each tensor within a relative L2 error.
    #[track_caller]
    pub fn assert_close(&self, expected: &Self, tolerance: f64, label: &str) {
        assert_eq!(Vec::from_iter(self.0.keys()), Vec::from_iter(expected.0.keys()), "{label}");
        let compare = |(name, expected): (&String, &Vec<f32>)| {
            Finding::of_values(format!("{label}: {name}"), &self.0[name], expected, tolerance)
        };
        assert_passed(&expected.0.iter().map(compare).collect::<Vec<_>>());
    }
}

#[track_caller]
pub fn assert_numbers_close(actual: &[f64], expected: &[f64], tolerance: f64, label: &str) {
    let is_close = |(actual, expected): (&f64, &f64)| (actual - expected).abs() <= tolerance * expected.abs();
    let agree = actual.len() == expected.len() && actual.iter().zip(expected).all(is_close);
    assert!(agree, "{label}: {actual:?} is not {expected:?}");
}

/// Rewrites a bf16 file, after `change` has seen each tensor's name and values.
pub fn edit_weights(path: &Path, change: impl Fn(&str, &mut [f32])) {
    let (bytes, Tensors(mut values)) = (fs::read(path).unwrap(), Tensors::read(path));
    values.iter_mut().for_each(|(name, values)| change(name, values));
    let encode = |values: &Vec<f32>| values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect();
    let encoded: BTreeMap<_, Vec<u8>> = values.iter().map(|(name, values)| (name, encode(values))).collect();
    let views = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| {
        let view = safetensors::tensor::TensorView::new(Dtype::BF16, view.shape().to_vec(), &encoded[&name]).unwrap();
        (name, view)
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}
