//! Attention in f64, and the bounds that every backend must meet.
//!
//! It is written from the definitions, and shares no arithmetic with [`crate::AttentionOp`].

use crate::reference::{MIN_OUTPUTS_PER_TOKEN, dot, rounding};
use crate::{Alibi, AttentionOptions};
use kukri_formats::{DType, Format};
use rayon::prelude::*;
use std::collections::BTreeMap;

/// An entry of the batch, a head, and a query or a key.
pub type Row = [usize; 3];

/// The exact values of each of an operand's rows.
pub type Operand<'a> = &'a (dyn Fn(Row) -> &'a [f32] + Sync);

/// A mask's value for a query's row and a key.
pub type Mask<'a> = &'a (dyn Fn(Row, usize) -> f32 + Sync);

/// The operands of attention, already rounded to the types that the device sees.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Inputs<'a> {
    /// The batch, heads and queries of `q`.
    pub query_rows: [usize; 3],
    /// The batch, heads and keys of `k` and `v`.
    pub cache_rows: [usize; 3],
    pub value_size: usize,
    pub q: Operand<'a>,
    pub k: Operand<'a>,
    pub v: Operand<'a>,
    pub mask: Option<Mask<'a>>,
    pub sinks: Option<&'a [f32]>,
    pub key_lengths: Option<&'a [i32]>,
    pub query_lengths: Option<&'a [i32]>,
    pub options: AttentionOptions,
}

/// The true results of some rows.
#[derive(Clone, Debug)]
pub struct Reference(Vec<(Row, Vec<f64>)>);

/// Every row of an operand with that many entries, heads and rows, in row-major order.
pub fn all_rows([batch, heads, rows]: [usize; 3]) -> impl Iterator<Item = Row> + Clone {
    (0..batch * heads * rows).map(move |index| [index / rows / heads, index / rows % heads, index % rows])
}

impl Inputs<'_> {
    /// The results of all rows, in f64.
    pub fn reference(&self) -> Reference {
        self.reference_for_rows(all_rows(self.query_rows))
    }

    /// The results of these rows alone, for problems too large to check in full.
    pub fn reference_for_rows(&self, rows: impl IntoIterator<Item = Row>) -> Reference {
        self.evaluate_all(rows.into_iter().collect())
    }

    /// Where the cache holds a key of this query's.
    pub fn slot(&self, [entry, head, _]: Row, key: usize) -> Row {
        let ([batch, heads, _], [kv_batch, kv_heads, _]) = (self.query_rows, self.cache_rows);
        [entry * kv_batch / batch, head * kv_heads / heads, key]
    }

    /// What is added to a score, or `None` if the query does not see the key.
    pub fn bias(&self, row @ [entry, head, query]: Row, key: usize) -> Option<f64> {
        let length = |lengths: Option<&[i32]>, most: usize| {
            lengths.map_or(most as i64, |lengths| i64::from(lengths[entry]).clamp(0, most as i64))
        };
        let queries = length(self.query_lengths, self.query_rows[2]);
        let keys = length(self.key_lengths, self.cache_rows[2]);
        let distance = (keys - queries + query as i64) - key as i64;
        let mask = self.mask.map_or(0.0, |mask| f64::from(mask(row, key)));
        let hidden = query as i64 >= queries
            || key as i64 >= keys
            || self.options.causal && distance < 0
            || self.options.window.is_some_and(|places| distance.unsigned_abs() >= places as u64)
            || mask == f64::NEG_INFINITY;
        let slope = |max_bias| alibi_slope(max_bias, head, self.query_rows[1]);
        (!hidden).then(|| match self.options.alibi {
            None => mask,
            Some(Alibi::Mask(max_bias)) => slope(max_bias) * mask,
            Some(Alibi::Distance(max_bias)) => mask - slope(max_bias) * distance.abs() as f64,
        })
    }

    // Not generic, so that it is optimized with this crate rather than with its caller.
    fn evaluate_all(&self, rows: Vec<Row>) -> Reference {
        Reference(rows.into_par_iter().map(|row| (row, self.evaluate(row))).collect())
    }

    fn evaluate(&self, row: Row) -> Vec<f64> {
        let q = (self.q)(row);
        let scale = self.options.scale.map_or(1.0 / (q.len() as f64).sqrt(), f64::from);
        let capped = |score: f64| self.options.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
        let score = |key| {
            let (bias, slot) = (self.bias(row, key)?, self.slot(row, key));
            Some((slot, capped(scale * dot(q, (self.k)(slot))) + bias))
        };
        let scores: Vec<(Row, f64)> = (0..self.cache_rows[2]).filter_map(score).collect();
        let all_scores = scores.iter().map(|&(_, score)| score).chain(self.sinks.map(|sinks| sinks[row[1]].into()));
        let largest = all_scores.clone().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = all_scores.map(|score| (score - largest).exp()).sum();

        let mut y = vec![0.0; self.value_size];
        for &(slot, score) in &scores {
            let share = (score - largest).exp() / total;
            y.iter_mut().zip((self.v)(slot)).for_each(|(sum, &value)| *sum += share * f64::from(value));
        }
        y
    }
}

/// A geometric sequence for the largest power of two of heads, then every other term of that for twice as many.
fn alibi_slope(max_bias: f32, head: usize, heads: usize) -> f64 {
    let term = |index: usize, count: usize| 2f64.powf(-f64::from(max_bias) / count as f64).powi(index as i32 + 1);
    let whole = (heads + 1).next_power_of_two() / 2;
    if head < whole { term(head, whole) } else { term(2 * (head - whole), 2 * whole) }
}

impl Reference {
    /// Each row, and its true result.
    pub fn rows(&self) -> &[(Row, Vec<f64>)] {
        &self.0
    }

    /// The largest ‖y − ref‖ / ‖ref‖ of any token over its heads, or that of all rows if a token has under 64 outputs.
    ///
    /// `y` holds this reference's rows one after another. The error is infinite, never NaN, if a value is not finite,
    /// or if a row that should be zeros is not.
    ///
    /// # Panics
    /// If `y` has another length.
    pub fn error(&self, y: &[f32]) -> f64 {
        assert_eq!(y.len(), self.0.iter().map(|(_, row)| row.len()).sum::<usize>(), "the output needs each row");
        let (mut tokens, mut values) = (BTreeMap::<_, (usize, [f64; 2])>::new(), y.iter());
        for ([entry, _, query], expected) in &self.0 {
            let (count, [difference, norm]) = tokens.entry((entry, query)).or_default();
            let is_zero = expected.iter().all(|&value| value == 0.0);
            for (expected, &actual) in expected.iter().zip(&mut values) {
                if !actual.is_finite() || is_zero && actual != 0.0 {
                    return f64::INFINITY;
                }
                *difference += (f64::from(actual) - expected).powi(2);
                *norm += expected.powi(2);
            }
            *count += expected.len();
        }
        let relative = |[difference, norm]: [f64; 2]| match (difference / norm).sqrt() {
            _ if difference == 0.0 => 0.0,
            error if error.is_nan() => f64::INFINITY,
            error => error,
        };
        let squares = tokens.values().map(|&(_, squares)| squares);
        if tokens.values().any(|&(count, _)| count < MIN_OUTPUTS_PER_TOKEN) {
            relative(squares.fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]))
        } else {
            squares.map(relative).fold(0.0, f64::max)
        }
    }
}

/// How a device attends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// 16-bit floats, summed in f32.
    TensorCores,
    /// Everything in f32.
    F32,
}

/// The largest [`Reference::error`] allowed on Gaussian inputs, for these types of queries, keys and values, and output.
pub fn error_bound(arithmetic: Arithmetic, q: DType, caches: [Format; 2], y: DType) -> f64 {
    let has_bf16 = [q, y].contains(&DType::Bf16) || caches.contains(&Format::Dense(DType::Bf16));
    match arithmetic {
        Arithmetic::F32 => 1e-4 + rounding(y),
        Arithmetic::TensorCores if has_bf16 => 1e-2,
        Arithmetic::TensorCores => 2e-3,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every score is 2, and each value is one in its key's place, so a result lists the shares of the softmax.
    fn shares(change: impl FnOnce(Inputs<'static>) -> Inputs<'static>, row: Row) -> Vec<f64> {
        static PLACES: [f32; 7] = [0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0];
        let inputs = Inputs {
            query_rows: [1, 3, 2],
            cache_rows: [1, 1, 4],
            value_size: 4,
            q: &|_| &[1.0; 4],
            k: &|_| &[1.0; 4],
            v: &|[_, _, key]| &PLACES[3 - key..][..4],
            mask: None,
            sinks: None,
            key_lengths: None,
            query_lengths: None,
            options: AttentionOptions::default(),
        };
        change(inputs).evaluate(row)
    }

    fn with(options: AttentionOptions) -> impl FnOnce(Inputs<'static>) -> Inputs<'static> {
        move |inputs| Inputs { options, ..inputs }
    }

    #[test]
    fn places_count_from_the_last_key() {
        let causal = AttentionOptions { causal: true, ..Default::default() };
        assert_eq!(shares(with(causal), [0, 0, 0]), [1.0 / 3.0, 1.0 / 3.0, 1.0 / 3.0, 0.0]);
        assert_eq!(shares(with(AttentionOptions { window: Some(2), ..causal }), [0, 0, 0]), [0.0, 0.5, 0.5, 0.0]);
        let short = |inputs| Inputs { options: causal, key_lengths: Some(&[1]), ..inputs };
        assert_eq!([shares(short, [0, 0, 0]), shares(short, [0, 0, 1])], [[0.0; 4], [1.0, 0.0, 0.0, 0.0]]);
    }

    #[test]
    fn a_sink_takes_a_share_and_is_not_capped() {
        assert_eq!(shares(|inputs| Inputs { sinks: Some(&[0.0, 2.0, 0.0]), ..inputs }, [0, 1, 0]), [0.2; 4]);
        let options = AttentionOptions { soft_cap: Some(1.0), ..Default::default() };
        let capped = shares(|inputs| Inputs { sinks: Some(&[2.0; 3]), options, ..inputs }, [0, 0, 0]);
        assert!((capped[0] - 1.0 / (4.0 + (2.0 - 2f64.tanh()).exp())).abs() < 1e-12);
    }

    #[test]
    fn twelve_heads_have_the_published_slopes() {
        let exponents = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 0.5, 1.5, 2.5, 3.5];
        for (head, exponent) in exponents.into_iter().enumerate() {
            assert!((alibi_slope(8.0, head, 12).log2() + exponent).abs() < 1e-12, "head {head}");
        }
    }

    #[test]
    fn a_token_is_judged_over_its_heads_and_zeros_are_exact() {
        let rows = [([0, 0, 0], 3.0), ([0, 0, 1], 1000.0), ([0, 1, 0], 4.0), ([0, 1, 1], 0.0)];
        let reference = Reference(rows.map(|(row, value)| (row, vec![value; 32])).to_vec());
        let error = |rows: [f32; 4]| reference.error(&rows.map(|value| [value; 32]).concat());
        assert!((error([4.0, 1000.0, 4.0, 0.0]) - 0.2).abs() < 1e-12);
        assert_eq!(error([3.0, 1000.0, 4.0, 1e-30]), f64::INFINITY);
        assert_eq!(error([f32::NAN, 1000.0, 4.0, 0.0]), f64::INFINITY);
    }
}
