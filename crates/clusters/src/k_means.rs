//! k-means whose clusters are all the same size, to within one point.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

const RESTARTS: u64 = 8;
const MOST_ITERATIONS: usize = 30;
const BIDDING_ROUNDS: usize = 10;

/// A grouping of points.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Clusters {
    /// Each cluster's mean.
    pub centres: Vec<Vec<f32>>,
    /// Each point's cluster.
    pub labels: Vec<usize>,
}

/// Of two points.
pub fn squared_distance(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(one, other)| (one - other).powi(2)).sum()
}

/// The number of the centre that is closest to `point`.
pub fn nearest(centres: &[Vec<f32>], point: &[f32]) -> usize {
    let distances = centres.iter().map(|centre| squared_distance(centre, point)).enumerate();
    distances.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(number, _)| number)
}

/// The mean of at least one point.
pub fn centre_of<'a>(points: impl IntoIterator<Item = &'a Vec<f32>>) -> Vec<f32> {
    let (mut sum, mut count) = (Vec::new(), 0.0);
    for point in points {
        sum.resize(point.len(), 0.0);
        sum.iter_mut().zip(point).for_each(|(sum, &value)| *sum += f64::from(value));
        count += 1.0;
    }
    sum.into_iter().map(|sum| (sum / count) as f32).collect()
}

/// The tightest of several runs. Leading coordinates must be the most telling, as an [`Embedding`](crate::Embedding)'s.
///
/// # Panics
/// If `count` is zero or more than there are points.
pub fn balanced_k_means(points: &[Vec<f32>], count: usize, seed: u64) -> Clusters {
    assert!((1..=points.len()).contains(&count), "{} points make no {count} clusters", points.len());
    // Standardizing has made noise as wide as structure, so a run starts in the few coordinates that have least of it.
    let leading: Vec<Vec<f32>> = points.iter().map(|point| point.iter().take(count + 1).copied().collect()).collect();
    let run = |restart: u64| {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed.wrapping_mul(RESTARTS).wrapping_add(restart));
        let seeds: Vec<_> = (0..count).map(|_| leading[random.random_range(0..points.len())].clone()).collect();
        let clusters = refine(points, refine(&leading, assign(&leading, &seeds), count).labels, count);
        let own = points.iter().zip(&clusters.labels);
        (own.map(|(point, &label)| f64::from(squared_distance(point, &clusters.centres[label]))).sum::<f64>(), clusters)
    };
    let runs: Vec<_> = (0..RESTARTS).into_par_iter().map(run).collect();
    runs.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there was a run").1
}

fn refine(points: &[Vec<f32>], mut labels: Vec<usize>, count: usize) -> Clusters {
    let centres_of = |labels: &[usize]| -> Vec<_> {
        let members = |cluster| points.iter().zip(labels).filter(move |(_, label)| **label == cluster);
        (0..count).map(|cluster| centre_of(members(cluster).map(|(point, _)| point))).collect()
    };
    for _ in 0..MOST_ITERATIONS {
        let next = assign(points, &centres_of(&labels));
        if std::mem::replace(&mut labels, next) == labels {
            break;
        }
    }
    Clusters { centres: centres_of(&labels), labels }
}

/// An auction: each cluster sets the price at which its share of the points prefers it. What imbalance is left is
/// settled by seating first the points that have most to lose.
fn assign(points: &[Vec<f32>], centres: &[Vec<f32>]) -> Vec<usize> {
    let distances = |point: &Vec<f32>| centres.iter().map(|centre| squared_distance(centre, point)).collect();
    let (mut costs, share): (Vec<Vec<f32>>, _) = (points.iter().map(distances).collect(), points.len() / centres.len());
    let advantage = |costs: &[f32], cluster: usize| {
        let others = costs.iter().enumerate().filter(|(other, _)| *other != cluster);
        others.map(|(_, &cost)| cost).fold(f32::INFINITY, f32::min) - costs[cluster]
    };
    for cluster in (0..centres.len()).cycle().take(BIDDING_ROUNDS * centres.len()).filter(|_| centres.len() > 1) {
        let mut bids: Vec<_> = costs.iter().map(|costs| advantage(costs, cluster)).collect();
        let (winners, &mut first_loser, _) = bids.select_nth_unstable_by(share, |a, b| b.total_cmp(a));
        let price = (winners.iter().copied().fold(f32::INFINITY, f32::min) + first_loser) / 2.0;
        costs.iter_mut().for_each(|costs| costs[cluster] += price);
    }
    let stake = |point: usize| (0..centres.len()).map(|cluster| advantage(&costs[point], cluster)).fold(0.0, f32::max);
    let mut order: Vec<_> = (0..points.len()).map(|point| (stake(point), point)).collect();
    order.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut labels, mut sizes, mut spare) =
        (vec![0; points.len()], vec![0; centres.len()], points.len() % centres.len());
    for (_, point) in order {
        let open = (0..centres.len()).filter(|&cluster| sizes[cluster] < share + usize::from(spare > 0));
        let cluster =
            open.min_by(|&a, &b| costs[point][a].total_cmp(&costs[point][b])).expect("there is a seat for each");
        spare -= usize::from(sizes[cluster] == share);
        (labels[point], sizes[cluster]) = (cluster, sizes[cluster] + 1);
    }
    labels
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn sizes_differ_by_at_most_one(points in prop::collection::vec([0..4u8, 0..4u8], 1..40), count in 1..7usize) {
            let points: Vec<_> = points.iter().map(|point| point.map(f32::from).to_vec()).collect();
            let count = count.min(points.len());
            let labels = balanced_k_means(&points, count, 3).labels;
            for cluster in 0..count {
                let size = labels.iter().filter(|&&label| label == cluster).count();
                prop_assert!(size == points.len() / count || size == points.len().div_ceil(count));
            }
        }
    }

    #[test]
    fn a_crowded_cluster_gives_up_its_nearest_points() {
        let labels = balanced_k_means(&[0.0, 1.0, 2.0, 3.0, 4.0, 90.0].map(|value| vec![value]), 2, 0).labels;
        assert!(labels[..3] == [labels[0]; 3] && labels[3..] == [1 - labels[0]; 3], "{labels:?}");
    }
}
