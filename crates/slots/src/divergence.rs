//! A head that compares a student's predictions with a teacher's, a few targets at a time.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::FloatDType;
use burn::tensor::activation::log_softmax;
use flashover_backend::Tensor;

use crate::formula::{Backend, Formula, Matrix, share, share_indices};
use crate::plain::{logits_of, scaled_logits, score_in_parts};
use crate::{HeadLoss, HeadWeights, Linear, Plain, Projection, Targets};

/// How many logits of each model exist at once, and how many copies of those a formula's graph may hold.
const MOST_LOGITS: usize = 1 << 24;
const LOGIT_COPIES: usize = 24;

/// What a teacher predicts a batch's targets from.
#[doc(hidden)]
pub struct Lesson {
    /// `[targets, the teacher's hidden]`.
    pub hidden: Tensor,
    /// The teacher's head, with at least the student's vocabulary.
    pub head: HeadWeights,
}

/// How far a student's predictions are from a teacher's.
///
/// Any [`Formula`] is one. Its inputs are the student's and the teacher's log-probabilities, each `[targets, vocabulary]`,
/// and its output is each target's loss, `[targets, 1]`.
pub trait Divergence: Send + Sync {
    /// As [`Head::loss`](crate::Head::loss).
    #[doc(hidden)]
    fn loss(&self, hidden: Tensor, weights: &HeadWeights, targets: &Targets, lesson: &Lesson) -> Result<HeadLoss>;

    /// The bytes that it holds at the most.
    #[doc(hidden)]
    fn scratch_bytes(&self, vocabulary: usize, targets: usize) -> usize {
        LOGIT_COPIES * size_of::<f32>() * MOST_LOGITS.min(vocabulary.saturating_mul(targets))
    }
}

impl<F: Formula + Send + Sync> Divergence for F {
    fn loss(&self, hidden: Tensor, weights: &HeadWeights, targets: &Targets, lesson: &Lesson) -> Result<HeadLoss> {
        weights.assert_fits(&hidden, targets);
        let projection = Projection::new(lesson.head.weight.clone(), None).with_float32_output();
        let formula_of = |part: Range<usize>| {
            let [teacher_products] = Linear::forward(&Plain, lesson.hidden.rows(part.clone()), &projection)?.outputs;
            let ids = targets.device_ids().rows(part);
            Ok(Compared { divergence: self, heads: [weights, &lesson.head], teacher_products, ids })
        };
        score_in_parts(hidden, targets, MOST_LOGITS / weights.vocabulary, formula_of)
    }
}

/// Of the student's hidden states, giving each target's loss and whether it was predicted: `[targets, 2]`.
struct Compared<'a, F> {
    divergence: &'a F,
    /// The student's, and the teacher's.
    heads: [&'a HeadWeights; 2],
    teacher_products: Tensor,
    /// I32 `[targets]`.
    ids: Tensor,
}

impl<F: Formula> Formula for Compared<'_, F> {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let [student, teacher] = self.heads;
        let log_probs = [logits_of(inputs[0].clone(), student), scaled_logits(share(&self.teacher_products), teacher)]
            .map(|logits| log_softmax(logits.narrow(1, 0, student.vocabulary), 1));
        let ids = share_indices(&self.ids.reshape(&[self.ids.len(), 1]));
        let correct = log_probs[0].clone().detach().argmax(1).equal(ids).float().cast(FloatDType::F32);
        Matrix::cat(vec![self.divergence.apply(&log_probs), correct], 1)
    }
}
