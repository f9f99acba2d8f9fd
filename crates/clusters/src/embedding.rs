//! tf-idf over token ids, reduced by a truncated SVD and standardized.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, anyhow, ensure};
use faer::{Mat, Par, Side};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// Callers fit on a sample of at most this many documents.
pub const MOST_FITTED_DOCUMENTS: usize = 20_000;
const DIMENSIONS: usize = 100;
/// With fewer documents for each dimension, standardizing makes every document equally far from all others.
const DOCUMENTS_PER_DIMENSION: usize = 4;
const OVERSAMPLING: usize = 10;
const POWER_ITERATIONS: usize = 4;
/// The tokens that are in the most documents count; the rest are passed over.
const MOST_TERMS: usize = 10_000;

/// Maps tokens to a point whose coordinates have mean zero and variance one over the fitted documents.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Embedding {
    /// Token ids, ascending.
    terms: Vec<u32>,
    /// `[terms]`.
    inverse_frequencies: Vec<f32>,
    /// `[terms, dimensions]`, each column divided by its coordinate's standard deviation.
    components: Vec<f32>,
    /// `[dimensions]`.
    mean: Vec<f32>,
}

/// A document's terms, by their numbers, with weights of norm one.
type SparseRow = Vec<(usize, f64)>;

impl Embedding {
    /// The result depends only on `documents`, and not on the number of threads.
    pub fn fit(documents: &[&[u32]]) -> Result<Self> {
        let counts: Vec<_> = documents.iter().map(|document| counts_of(document.iter().copied())).collect();
        let mut frequent: Vec<_> = counts_of(counts.iter().flat_map(BTreeMap::keys).copied()).into_iter().collect();
        frequent.sort_by_key(|&(_, frequency)| std::cmp::Reverse(frequency));
        frequent.truncate(MOST_TERMS);
        frequent.sort_unstable();
        // scikit-learn's smoothed formula.
        let inverse = |frequency: usize| ((1 + documents.len()) as f32 / (1 + frequency) as f32).ln() + 1.0;
        let (terms, inverse_frequencies) = frequent.into_iter().map(|(term, count)| (term, inverse(count))).unzip();
        let mut embedding = Self { terms, inverse_frequencies, components: Vec::new(), mean: Vec::new() };

        let rows: Vec<_> = counts.iter().map(|counts| embedding.weigh(counts)).collect();
        let mut directions = leading_directions(&rows, embedding.terms.len())?;
        for direction in &mut directions {
            let coordinates = times(&rows, direction);
            let mean = coordinates.iter().sum::<f64>() / rows.len() as f64;
            let variance = coordinates.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / rows.len() as f64;
            let scale = if variance > 1e-12 { variance.sqrt().recip() } else { 0.0 };
            direction.iter_mut().for_each(|value| *value *= scale);
            embedding.mean.push((mean * scale) as f32);
        }
        let by_term = (0..embedding.terms.len()).flat_map(|term| directions.iter().map(move |it| it[term] as f32));
        embedding.components = by_term.collect();
        Ok(embedding)
    }

    /// Refuses one that was read from a damaged file.
    pub fn check(&self) -> Result<()> {
        let fits = self.inverse_frequencies.len() == self.terms.len()
            && Some(self.components.len()) == self.terms.len().checked_mul(self.dimensions());
        ensure!(fits && self.terms.is_sorted(), "the parts of its embedding do not fit each other");
        Ok(())
    }

    /// How many coordinates a point has.
    pub fn dimensions(&self) -> usize {
        self.mean.len()
    }

    /// A whole document's point.
    pub fn point(&self, document: &[u32]) -> Vec<f32> {
        let mut context = self.context();
        document.iter().for_each(|&token| context.push(token));
        context.point()
    }

    /// An empty text, to be grown a token at a time.
    pub fn context(&self) -> Context<'_> {
        Context { embedding: self, counts: HashMap::new(), squares: 0.0, sum: vec![0.0; self.dimensions()] }
    }

    fn weigh(&self, counts: &BTreeMap<u32, usize>) -> SparseRow {
        let known = counts.iter().filter_map(|(token, &count)| Some((self.terms.binary_search(token).ok()?, count)));
        let row: SparseRow =
            known.map(|(term, count)| (term, count as f64 * f64::from(self.inverse_frequencies[term]))).collect();
        let norm = row.iter().map(|(_, weight)| weight * weight).sum::<f64>().sqrt();
        row.into_iter().map(|(term, weight)| (term, weight / norm)).collect()
    }
}

/// The text so far. Adding a token takes the same time however long it is.
#[derive(Clone, Debug)]
pub struct Context<'a> {
    embedding: &'a Embedding,
    counts: HashMap<usize, u32>,
    /// Of the tf-idf weights before they are normalized, and those weights' sum of components.
    squares: f64,
    sum: Vec<f64>,
}

impl Context<'_> {
    /// Appends a token.
    pub fn push(&mut self, token: u32) {
        let Embedding { terms, inverse_frequencies, components, .. } = self.embedding;
        let Ok(term) = terms.binary_search(&token) else { return };
        let (weight, count) = (f64::from(inverse_frequencies[term]), self.counts.entry(term).or_default());
        self.squares += f64::from(2 * *count + 1) * weight * weight;
        *count += 1;
        let components = &components[term * self.sum.len()..];
        self.sum.iter_mut().zip(components).for_each(|(sum, &component)| *sum += weight * f64::from(component));
    }

    /// Where the text lies.
    pub fn point(&self) -> Vec<f32> {
        let norm = self.squares.sqrt().max(f64::MIN_POSITIVE);
        self.sum.iter().zip(&self.embedding.mean).map(|(sum, mean)| (sum / norm) as f32 - mean).collect()
    }
}

fn counts_of(tokens: impl Iterator<Item = u32>) -> BTreeMap<u32, usize> {
    let mut counts = BTreeMap::new();
    tokens.for_each(|token| *counts.entry(token).or_default() += 1);
    counts
}

fn times(rows: &[SparseRow], vector: &[f64]) -> Vec<f64> {
    rows.iter().map(|row| row.iter().map(|&(term, weight)| weight * vector[term]).sum()).collect()
}

fn transposed_times(rows: &[SparseRow], terms: usize, vector: &[f64]) -> Vec<f64> {
    let mut product = vec![0.0; terms];
    for (row, factor) in rows.iter().zip(vector) {
        row.iter().for_each(|&(term, weight)| product[term] += weight * factor);
    }
    product
}

/// The right singular vectors of the largest singular values, up to scale, by randomized subspace iteration.
fn leading_directions(rows: &[SparseRow], terms: usize) -> Result<Vec<Vec<f64>>> {
    // Ranks cluster on their own and must agree, whatever their threads.
    faer::set_global_parallelism(Par::Seq);
    let wanted = DIMENSIONS.min(rows.len().div_ceil(DOCUMENTS_PER_DIMENSION).max(2));
    let (width, mut random) = ((wanted + OVERSAMPLING).min(rows.len()), Xoshiro256PlusPlus::seed_from_u64(0));
    let mut basis = Mat::from_fn(rows.len(), width, |_, _| random.random::<f64>() - 0.5);
    let onto_terms = |basis: &Mat<f64>| -> Vec<Vec<f64>> {
        (0..width).into_par_iter().map(|column| transposed_times(rows, terms, basis.col_as_slice(column))).collect()
    };
    for _ in 0..POWER_ITERATIONS {
        let columns: Vec<_> = onto_terms(&basis).par_iter().map(|column| times(rows, column)).collect();
        basis = Mat::from_fn(rows.len(), width, |row, column| columns[column][row]).qr().compute_thin_Q();
    }
    let columns = onto_terms(&basis);
    let reduced = Mat::from_fn(terms, width, |term, column| columns[column][term]);
    let eigen = (reduced.transpose() * &reduced).self_adjoint_eigen(Side::Lower);
    let directions = &reduced * eigen.map_err(|_| anyhow!("the SVD of the documents did not converge"))?.U();
    // Eigenvalues ascend.
    Ok((0..width).rev().take(wanted).map(|column| directions.col_as_slice(column).to_vec()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::balanced_k_means;

    /// Document `i` has topic `i % 3`: a third of its tokens are its topic's, and the rest are common to all.
    fn documents(count: usize) -> Vec<Vec<u32>> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        let mut token = |topic: u32, at| random.random_range(0..200) + if at % 3 == 0 { 3000 * (topic + 1) } else { 0 };
        (0..count as u32).map(|number| (0..90).map(|at| token(number % 3, at)).collect()).collect()
    }

    #[test]
    fn points_are_standardized_and_their_clusters_are_the_topics() {
        for count in [30, 600] {
            let documents = documents(count);
            let embedding = Embedding::fit(&documents.iter().map(Vec::as_slice).collect::<Vec<_>>()).unwrap();
            let points: Vec<_> = documents.iter().map(|document| embedding.point(document)).collect();
            for dimension in 0..embedding.dimensions() {
                let moment =
                    |power| points.iter().map(|point| point[dimension].powi(power)).sum::<f32>() / count as f32;
                assert!(moment(1).abs() < 1e-3 && (moment(2) - 1.0).abs() < 1e-3, "dimension {dimension}");
            }
            let labels = balanced_k_means(&points, 3, 0).labels;
            assert!(labels.chunks(3).all(|three| three == &labels[..3]), "{labels:?}");
        }
    }

    #[test]
    fn identical_documents_and_unknown_tokens_give_finite_points() {
        for documents in [&[&[7, 7][..]][..], &[&[1, 2], &[1, 2], &[1, 2]]] {
            let embedding = Embedding::fit(documents).unwrap();
            assert!([&[][..], &[99], &[1, 7]].iter().flat_map(|text| embedding.point(text)).all(f32::is_finite));
        }
    }
}
