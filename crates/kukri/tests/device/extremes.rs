//! Values that overflow, underflow or cancel in a careless kernel.

use crate::case::{Case, FEW_AND_MANY, FORMATS, INT4, INT4_AFFINE, all, assert_same_bits, check_all, label};
use crate::determinism::{DRAFT, alone_and_among};
use crate::{Outcome, Suite, on_cpu};
use kukri::formats::description::FloatKind;
use kukri::ops::reference::Inputs;
use kukri::{DType, Device, Format, Matrix, Tensor, Weight, linear};

type Values = fn(f32, usize) -> f32;

/// These need the exponent of bf16 or f32.
const MAGNITUDES: [(&str, Values); 4] = [
    ("1e5", |normal, _| 1e5 * normal),
    ("1e15", |normal, _| 1e15 * normal.clamp(-4.0, 4.0) / 4.0),
    ("1e-12", |normal, _| 1e-12 * normal),
    ("rising_along_k", |normal, column| normal * 10f32.powi(column as i32 / 256 * 6 - 6)),
];

/// A kernel that adds a bias to the codes and takes it off afterwards loses most where activations share a sign.
const PATTERNS: [(&str, Values, Inputs); 4] = [
    ("all_positive", |normal, _| normal.abs(), Inputs::Gaussian),
    ("constant", |_, _| 0.7, Inputs::Gaussian),
    ("zero", |_, _| 0.0, Inputs::Gaussian),
    ("outlier_channels", |normal, column| if column % 509 == 7 { 100.0 * normal } else { normal }, Inputs::Outliers),
];

pub fn register(suite: &mut Suite) {
    for format in FORMATS {
        let name = label(format);
        for (magnitude, values) in MAGNITUDES {
            let cases = cases(format, &[DType::Bf16, DType::F32], move |case| Case { values, ..case });
            suite.add(format!("extremes::{magnitude}::{name}"), move |device| check_all(device, cases.clone()));
        }
        for (pattern, values, inputs) in PATTERNS {
            let cases = cases(format, &DType::ALL, move |case| Case { values, inputs, ..case.shape(96, 4096) });
            suite.add(format!("extremes::{pattern}::{name}"), move |device| check_all(device, cases.clone()));
        }
    }

    // On weights of this size and rank, AVX2 takes IQ4's levels as unsigned, and two products could saturate.
    for format in [Format::IQ4_NL, Format::IQ4_XS] {
        let case = move |m| Case::new(format, m).dtype(DType::F32).shape(1024, 2048);
        suite.add_where(on_cpu, format!("extremes::saturation::{format}"), move |device| {
            let patterns = PATTERNS.map(|(_, values, inputs)| Case { values, inputs, ..case(3) });
            check_all(device, [case(1), case(40)].into_iter().chain(patterns))?;
            alone_and_among(device, case(DRAFT), &case(DRAFT).matrix()?)
        });
    }

    let around_a_tile =
        [63, 64].map(|m| Case { values: MAGNITUDES[0].1, ..Case::new(Format::Q4_K, m).dtype(DType::F32) });
    suite.add("extremes::1e5_at_63_and_64_tokens", move |device| check_all(device, around_a_tile));
    for format in [Format::Q4_K, INT4_AFFINE] {
        suite.add(format!("extremes::limits_of_f16::{}", label(format)), move |device| limits_of_f16(device, format));
    }
    for case in cases(INT4, &[DType::Bf16, DType::F32], |case| case) {
        let name = format!("{}_m{}", case.x, case.m);
        suite.add(format!("extremes::tokens_of_all_sizes::{name}"), move |device| tokens_of_all_sizes(device, case));
        suite.add(format!("extremes::one_bad_token::{name}"), move |device| {
            one_bad_token(device, case, &case.matrix()?)
        });
    }
}

fn cases(format: Format, dtypes: &[DType], adjust: impl Fn(Case) -> Case) -> Vec<Case> {
    dtypes.iter().flat_map(|&dtype| FEW_AND_MANY.map(|m| adjust(Case::new(format, m).dtype(dtype)))).collect()
}

/// A tiny and a huge value for the format's scales, or for its dense weights, if it has either.
pub fn scale_limits(format: Format) -> Option<[f32; 2]> {
    let description = format.description();
    Some(match description.scale.map(|scale| scale.float).or(description.dense())?.kind {
        FloatKind::Ieee(DType::F16) => [1e-6, 6e4],
        FloatKind::UnsignedE4m3 => [4e-3, 448.0],
        _ => [1e-12, 1e12],
    })
}

/// Every stored scale and offset.
fn floats(matrix: &Matrix) -> Vec<f32> {
    let mut floats = Vec::new();
    matrix.map_floats(|_, value| {
        floats.push(value);
        value
    });
    floats
}

/// The same codes, with every stored scale and offset, or dense weight, multiplied so that the greatest is `largest`.
pub fn rescaled(matrix: &Matrix, largest: f32) -> Outcome<Matrix<'static>> {
    if let Format::Dense(_) = matrix.format() {
        let mut values = matrix.dequantize();
        let greatest = values.iter().fold(0.0, |greatest, value| value.abs().max(greatest));
        values.iter_mut().for_each(|value| *value = *value / greatest * largest);
        return Ok(Matrix::quantize(matrix.format(), matrix.rows(), matrix.columns(), &values)?);
    }
    let greatest = floats(matrix).into_iter().map(f32::abs).fold(0.0, f32::max);
    Ok(matrix.map_floats(|_, value| value / greatest * largest))
}

/// The largest codes meet the largest int8 activations, which would saturate a sum kept in 16 bits for too long.
pub fn largest_codes(device: &Device, format: Format) -> Outcome {
    let case = Case { values: |_, _| -1.0, ..Case::new(format, 2).dtype(DType::F32) };
    let random = case.matrix()?;
    all([0xff, 0x77, 0x80].map(|codes| {
        let (filled, mut floats) = (vec![codes; random.bytes().len()], floats(&random).into_iter());
        let matrix = Matrix::new(format, case.n, case.k, filled)?;
        case.check_with(device, &matrix.map_floats(|_, _| floats.next().expect("the shapes are the same")))
    }))
}

/// The activations and the results fit f16, but the weights, or sums of raw codes, do not.
fn limits_of_f16(device: &Device, format: Format) -> Outcome {
    all(cases(format, &[DType::F16], |case| case).into_iter().flat_map(|case| {
        let large = Case { values: |normal, _| 1e4 * normal, ..case };
        let small = Case { values: |normal, _| 1e-3 * normal, ..case };
        let check = |case: Case, largest| case.check_with(device, &rescaled(&case.matrix()?, largest)?);
        [large.check(device), check(large, 1e-6), check(small, 2e3)]
    }))
}

/// A scale shared between tokens would flush the small ones.
fn tokens_of_all_sizes(device: &Device, case: Case) -> Outcome {
    let mut values = case.activations(device)?.to_f32()?;
    for (token, size) in values.chunks_mut(case.k).zip([1e12, 1e-12, 1.0].into_iter().cycle()) {
        token.iter_mut().for_each(|value| *value *= size);
    }
    let (matrix, x) = (case.matrix()?, Tensor::from_f32(device, &values, &[case.m, case.k], case.x)?);
    let y = linear(&x, &Weight::new(device, &matrix)?)?;
    case.judge(device, &case.reference(&matrix, &x, None, None)?, &y.to_f32()?)
}

/// A NaN or an infinity shows in all of its token's outputs, and in no other token's.
pub fn one_bad_token(device: &Device, case: Case, matrix: &Matrix) -> Outcome {
    let (weight, x) = (Weight::new(device, matrix)?, case.activations(device)?);
    let clean = linear(&x, &weight)?.to_f32()?;
    for bad in [f32::NAN, f32::INFINITY] {
        let mut values = x.to_f32()?;
        values[case.k + 77] = bad;
        let y = linear(&Tensor::from_f32(device, &values, x.shape(), case.x)?, &weight)?.to_f32()?;
        for (token, (y, clean)) in y.chunks(case.n).zip(clean.chunks(case.n)).enumerate() {
            match token {
                1 => assert!(y.iter().all(|value| !value.is_finite()), "{bad} was hidden"),
                _ => assert_same_bits(y, clean, format_args!("token {token} beside {bad}")),
            }
        }
    }
    Ok(())
}
