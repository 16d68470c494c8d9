//! The layer operations in f64, a row at a time and in their textbook forms, and the measure of error against them.

use super::{Binary, Expression, NormKind, Order, Pairing, RopeOptions, Step, Unary};
use crate::Activation;
use crate::reference::{MIN_OUTPUTS_PER_TOKEN, activate};
use kukri_formats::DType;
use std::f64::consts::TAU;

/// The largest [`error`] allowed.
pub const BOUND: f64 = 1e-5;

/// The largest ‖y − ref‖ / ‖ref‖ of any row, or that of all rows together if they have under 64 columns.
///
/// Each difference counts less what rounding the true value to `dtype` would cost. The error is never NaN.
///
/// # Panics
/// If the lengths differ.
pub fn error(y: &[f32], expected: &[f64], columns: usize, dtype: DType) -> f64 {
    assert_eq!(y.len(), expected.len(), "the output needs a value for each of the reference's");
    let squares = |(&actual, &expected): (&f32, &f64)| match dtype.round(expected as f32) {
        nearest if nearest.is_finite() && actual.is_finite() => {
            let excess = (f64::from(actual) - expected).abs() - (f64::from(nearest) - expected).abs();
            (excess.max(0.0).powi(2), expected.powi(2))
        }
        nearest if nearest == actual || nearest.is_nan() && actual.is_nan() => (0.0, 0.0),
        _ => (f64::INFINITY, 0.0),
    };
    let row_error = |(y, expected): (&[f32], &[f64])| {
        let (excess, norm) = y.iter().zip(expected).map(squares).fold((0.0, 0.0), |a, b| (a.0 + b.0, a.1 + b.1));
        if excess == 0.0 { 0.0 } else { f64::sqrt(excess / norm) }
    };
    let len = if columns < MIN_OUTPUTS_PER_TOKEN { y.len().max(1) } else { columns };
    y.chunks(len).zip(expected.chunks(len)).map(row_error).fold(0.0, f64::max)
}

/// `inputs` have one length.
pub fn map(expression: &Expression, inputs: &[&[f32]]) -> Vec<f64> {
    let (program, constants) = (expression.program(), expression.constants());
    let value = |index: usize| {
        let mut values = [0.0; Expression::MAX_STEPS];
        for (at, &step) in program.steps().iter().enumerate() {
            values[at] = match step {
                Step::Input(input) => inputs[usize::from(input)][index].into(),
                Step::Constant(constant) => constants[usize::from(constant)].into(),
                Step::Unary(function, x) => unary(function, values[usize::from(x)]),
                Step::Binary(operation, a, b) => binary(operation, values[usize::from(a)], values[usize::from(b)]),
            };
        }
        values[program.steps().len() - 1]
    };
    (0..inputs.first().map_or(1, |input| input.len())).map(value).collect()
}

fn unary(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Activate(activation) => activate(activation, x),
        Unary::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
        Unary::Tanh => libm::tanh(x),
        Unary::Softplus if x > 40.0 => x,
        Unary::Softplus => libm::log1p(libm::exp(x)),
        Unary::Exp => libm::exp(x),
        Unary::Negate => -x,
    }
}

fn binary(operation: Binary, a: f64, b: f64) -> f64 {
    match operation {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Min if b < a => b,
        Binary::Max if b > a => b,
        Binary::Min | Binary::Max => a,
    }
}

/// In f64.
pub fn sum(x: &[f32]) -> f64 {
    x.iter().copied().map(f64::from).sum()
}

/// Of one row, in f64.
pub fn norm(kind: NormKind, epsilon: f32, x: &[f32], weight: Option<&[f32]>, bias: Option<&[f32]>) -> Vec<f64> {
    let (count, epsilon) = (x.len() as f64, f64::from(epsilon));
    let mean = if kind == NormKind::Layer { sum(x) / count } else { 0.0 };
    let squares: f64 = x.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum();
    let size = if kind == NormKind::L2 { squares.sqrt().max(epsilon) } else { (squares / count + epsilon).sqrt() };
    let at = |row: Option<&[f32]>, i: usize, absent| row.map_or(absent, |row| f64::from(row[i]));
    (0..x.len()).map(|i| (f64::from(x[i]) - mean) / size * at(weight, i, 1.0) + at(bias, i, 0.0)).collect()
}

/// Of `scale · x + slope · mask`. A row that is all masked gives zeros.
pub fn softmax(scale: f32, x: &[f32], mask: Option<&[f32]>, slope: f32, sink: Option<f32>) -> Vec<f64> {
    let score = |i: usize| match mask.map_or(0.0, |mask| mask[i]) {
        f32::NEG_INFINITY => f64::NEG_INFINITY,
        mask => f64::from(scale) * f64::from(x[i]) + f64::from(slope) * f64::from(mask),
    };
    let scores: Vec<f64> = (0..x.len()).map(score).chain(sink.map(f64::from)).collect();
    let top = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| libm::exp(score - top)).sum();
    scores[..x.len()].iter().map(|score| if total == 0.0 { 0.0 } else { libm::exp(score - top) / total }).collect()
}

/// One head of a token at `position`, whose last three coordinates count only with sections.
pub fn rope(options: &RopeOptions, x: &[f32], position: [i32; 4], factors: Option<&[f32]>) -> Vec<f64> {
    let rotated = options.rotated.unwrap_or(x.len() - options.offset);
    let (dimensions, base, scale) = (rotated as f64, f64::from(options.base), f64::from(options.frequency_scale));
    let mut y: Vec<f64> = x.iter().copied().map(f64::from).collect();
    for pair in 0..rotated / 2 {
        let position = position[options.sections.map_or(0, |sections| sections.coordinate(pair))];
        let factor = factors.map_or(1.0, |factors| f64::from(factors[pair]));
        let unscaled = f64::from(position) / libm::pow(base, 2.0 * pair as f64 / dimensions) / factor;
        let (mut angle, mut magnitude) = (unscaled * scale, f64::from(options.magnitude));
        if let Some(yarn) = options.yarn.filter(|yarn| yarn.extrapolation != 0.0) {
            let wavelength = |turns: f32| f64::from(yarn.original_context) / f64::from(turns);
            let pair_of = |turns| dimensions / 2.0 * libm::log(wavelength(turns) / TAU) / libm::log(base);
            let low = pair_of(yarn.beta_fast).floor().max(0.0);
            let high = pair_of(yarn.beta_slow).ceil().min(dimensions - 1.0);
            let scaled = ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
            angle += (unscaled - angle) * (1.0 - scaled) * f64::from(yarn.extrapolation);
            magnitude *= 1.0 + 0.1 * libm::log(1.0 / scale);
        }
        let places =
            if options.pairing == Pairing::Neox { [pair, pair + rotated / 2] } else { [2 * pair, 2 * pair + 1] };
        let ([a, b], (sin, cos)) = (places.map(|place| place + options.offset), libm::sincos(angle));
        (y[a], y[b]) = (magnitude * (y[a] * cos - y[b] * sin), magnitude * (y[a] * sin + y[b] * cos));
    }
    y
}

/// The columns of all the values, in order.
pub fn argsort(order: Order, x: &[f32]) -> Vec<i32> {
    let compare = |a: f32, b: f32| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    let mut columns: Vec<i32> = (0..x.len() as i32).collect();
    columns.sort_by(|&a, &b| {
        let ascending = compare(x[a as usize], x[b as usize]);
        if order == Order::Ascending { ascending } else { ascending.reverse() }
    });
    columns
}

/// A token's experts, with the likeliest first, and their weights.
pub fn route(logits: &[f32], used: usize, normalize: bool) -> (Vec<i32>, Vec<f64>) {
    let (shares, experts) =
        (softmax(1.0, logits, None, 1.0, None), argsort(Order::Descending, logits)[..used].to_vec());
    let chosen = || experts.iter().map(|&expert| shares[expert as usize]);
    let total = Some(chosen().sum::<f64>()).filter(|&total| normalize && total != 0.0).unwrap_or(1.0);
    let weights = chosen().map(|share| share / total).collect();
    (experts, weights)
}

/// For one token. `outputs` has a row as long as the residual for each weight.
pub fn mix(outputs: &[f32], weights: &[f32], residual: &[f32]) -> Vec<f64> {
    let term = |expert: usize, i: usize| f64::from(weights[expert]) * f64::from(outputs[expert * residual.len() + i]);
    let sum = |i| (0..weights.len()).map(|expert| term(expert, i)).sum::<f64>();
    (0..residual.len()).map(|i| sum(i) + f64::from(residual[i])).collect()
}

/// For one token, from the rows that end with its own and as many rows of weights.
pub fn convolve(x: &[f32], weights: &[f32], channels: usize, activation: Option<Activation>) -> Vec<f64> {
    let sum =
        |channel| (channel..weights.len()).step_by(channels).map(|i| f64::from(x[i]) * f64::from(weights[i])).sum();
    (0..channels).map(sum).map(|sum| activation.map_or(sum, |activation| activate(activation, sum))).collect()
}

/// One token of one head, which changes `state`: a row as long as a key for each of its values.
pub fn delta_rule(state: &mut [f64], [q, k, v, gate]: [&[f32]; 4], rate: f32) -> Vec<f64> {
    let dot = |row: &[f64], other: &[f32]| row.iter().zip(other).map(|(a, &b)| a * f64::from(b)).sum::<f64>();
    let output = |(row, &value): (&mut [f64], &f32)| {
        row.iter_mut().zip(gate).for_each(|(held, &gate)| *held *= libm::exp(gate.into()));
        let change = f64::from(rate) * (f64::from(value) - dot(row, k));
        row.iter_mut().zip(k).for_each(|(held, &key)| *held += change * f64::from(key));
        dot(row, q) / (k.len() as f64).sqrt()
    };
    state.chunks_mut(k.len()).zip(v).map(output).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layer::{Sections, Yarn};

    #[test]
    fn the_outputs_rounding_is_free_and_nothing_else_is() {
        let third = DType::Bf16.round(1.0 / 3.0);
        assert_eq!(error(&[third], &[1.0 / 3.0], 1, DType::Bf16), 0.0);
        assert!(error(&[third], &[1.0 / 3.0], 1, DType::F32) > 1e-3);
        assert_eq!(error(&[f32::NAN], &[1.0], 1, DType::F32), f64::INFINITY);
        assert_eq!(error(&[1.0], &[f64::NAN], 1, DType::F32), f64::INFINITY);
    }

    #[test]
    fn sections_are_those_of_qwen() {
        let pattern = |pairs, interleaved| -> String {
            (0..12).map(|pair| ['t', 'h', 'w', 'e'][Sections { pairs, interleaved }.coordinate(pair)]).collect()
        };
        assert_eq!(pattern([2, 3, 3, 1], false), "tthhhwwwetth");
        assert_eq!(pattern([4, 3, 2, 1], true), "thwthwthetth");
    }

    /// gpt-oss spares pairs 0 to 8, and scales those from 18 on.
    #[test]
    fn yarn_has_its_known_ramp() {
        let yarn = Some(Yarn::new(4096));
        let options = RopeOptions { base: 150_000.0, frequency_scale: 1.0 / 32.0, yarn, ..RopeOptions::default() };
        let y = rope(&options, &[1.0, 0.0].repeat(32), [1, 0, 0, 0], None);
        for (pair, scale) in [(8, 1.0), (13, 33.0 / 64.0), (18, 1.0 / 32.0)] {
            let (cos, sin) = (y[2 * pair], y[2 * pair + 1]);
            assert!((sin.atan2(cos) * 150_000f64.powf(pair as f64 / 32.0) - scale).abs() < 1e-9);
            assert!((sin.hypot(cos) - 1.346_573_59).abs() < 1e-8);
        }
    }
}
