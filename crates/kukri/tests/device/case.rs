//! One product to check against the reference, and the data that goes into it.

use crate::Outcome;
use crate::determinism::DRAFT;
use kukri::cuda::kernels::{linear::Problem, packed::Layout};
use kukri::formats::{Affine, Group, Int4, Int4Mode};
use kukri::ops::reference::{Arithmetic, Inputs, Product, Reference, error_bound};
use kukri::{Activation, DType, Device, DeviceId, Format, Linear, Matrix, Precision, Tensor, Weight};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;

pub const INT4: Format = int4(Int4Mode::Scaled, Group::Of128, DType::Bf16);
pub const INT4_AFFINE: Format = int4(Int4Mode::Affine, Group::Of64, DType::F16);
pub const INT4_ROW: Format = int4(Int4Mode::Affine, Group::Row, DType::F32);
const INT4_PLAIN: Format = int4(Int4Mode::Plain, Group::Of32, DType::F16);

/// The commonest ggml types, and enough of int4 to meet each mode, group and type of scale.
pub const FORMATS: [Format; 8] =
    [Format::Q4_0, Format::Q8_0, Format::Q4_K, Format::Q6_K, INT4, INT4_AFFINE, INT4_ROW, INT4_PLAIN];

/// A token count for the kernels of decoding, and one for those of prompts.
pub const FEW_AND_MANY: [usize; 2] = [3, 100];

/// Relative error is noise when measured on a handful of outputs, so smaller products are repeated on fresh tokens.
const MIN_OUTPUTS: usize = 256;

const fn int4(mode: Int4Mode, group: Group, scales: DType) -> Format {
    Format::Int4(Int4 { mode, group, scales })
}

/// A format's name with its parameters, such as `int4_scaled_of128_bf16`.
pub fn label(format: Format) -> String {
    match format {
        Format::Int4(Int4 { mode, group, scales }) => format!("int4_{mode:?}_{group:?}_{scales}").to_lowercase(),
        Format::Affine(Affine { bits, group, scales, shift }) => {
            format!("affine{}_{shift:?}_{group:?}_{scales}", bits as u32).to_lowercase()
        }
        _ => format.to_string(),
    }
}

/// The least K from `k` up that the format allows.
pub fn whole_blocks(format: Format, k: usize) -> usize {
    k.next_multiple_of(format.description().block_len as usize)
}

/// Standard normal values.
pub fn gaussian(len: usize, seed: u64) -> Vec<f32> {
    SmallRng::seed_from_u64(seed).sample_iter(StandardNormal).take(len).collect()
}

pub fn gaussian_tensor(device: &Device, shape: &[usize], dtype: DType, seed: u64) -> Outcome<Tensor> {
    Ok(Tensor::from_f32(device, &gaussian(shape.iter().product(), seed), shape, dtype)?)
}

pub fn nan_tensor(device: &Device, shape: &[usize], dtype: DType) -> Outcome<Tensor> {
    Ok(Tensor::from_f32(device, &vec![f32::NAN; shape.iter().product()], shape, dtype)?)
}

#[track_caller]
pub fn assert_same_bits(actual: &[f32], expected: &[f32], what: impl std::fmt::Display) {
    assert_eq!(actual.len(), expected.len(), "{what}: lengths");
    if let Some(index) = actual.iter().zip(expected).position(|(a, b)| a.to_bits() != b.to_bits()) {
        panic!("{what}: element {index} is {:e}, not {:e}", actual[index], expected[index]);
    }
}

#[track_caller]
pub fn assert_refused(result: kukri::Result<impl std::fmt::Debug>, cause: &str) {
    let message = result.expect_err(cause).to_string();
    assert!(message.contains(cause) && !message.contains('\n'), "expected one line about {cause:?}, got {message:?}");
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub format: Format,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub x: DType,
    pub y: DType,
    pub bias: Option<DType>,
    pub activation: Option<Activation>,
    pub residual: Option<DType>,
    pub precision: Precision,
    /// Makes an activation from a standard normal value and its column.
    pub values: fn(f32, usize) -> f32,
    pub inputs: Inputs,
}

impl Case {
    /// A plain product on Gaussian bf16 activations.
    pub fn new(format: Format, m: usize) -> Case {
        Case {
            format,
            m,
            n: 200,
            k: 768,
            x: DType::Bf16,
            y: DType::Bf16,
            bias: None,
            activation: None,
            residual: None,
            precision: Precision::Fast,
            values: |normal, _| normal,
            inputs: Inputs::Gaussian,
        }
    }

    /// Rounds `k` up to whole blocks.
    pub fn shape(self, n: usize, k: usize) -> Case {
        Case { n, k: whole_blocks(self.format, k), ..self }
    }

    /// Sets the type of both the activations and the output.
    pub fn dtype(self, dtype: DType) -> Case {
        Case { x: dtype, y: dtype, ..self }
    }

    /// What a GPU's planner is asked.
    pub fn problem(&self) -> Problem {
        let [m, n, k] = [self.m, self.n, self.k].map(|extent| extent as u32);
        Problem {
            layout: Layout::new(self.format),
            even_scales: true,
            x: self.x,
            m,
            n,
            k,
            precision: self.precision,
            gated: false,
            among_others: false,
        }
    }

    pub fn matrix(&self) -> Outcome<Matrix<'static>> {
        Ok(Matrix::random(self.format, self.n, self.k, 1)?)
    }

    /// M x K activations.
    pub fn activations(&self, device: &Device) -> Outcome<Tensor> {
        let normals = gaussian(self.m * self.k, 2).into_iter().enumerate();
        let values: Vec<f32> = normals.map(|(index, normal)| (self.values)(normal, index % self.k)).collect();
        Ok(Tensor::from_f32(device, &values, &[self.m, self.k], self.x)?)
    }

    pub fn check(&self, device: &Device) -> Outcome {
        self.check_with(device, &self.matrix()?)
    }

    pub fn check_with(&self, device: &Device, matrix: &Matrix) -> Outcome {
        let tokens = self.m * MIN_OUTPUTS.div_ceil(self.m * self.n);
        let operand = |dtype: Option<DType>, shape: &[usize], seed| {
            dtype.map(|dtype| gaussian_tensor(device, shape, dtype, seed)).transpose()
        };
        let (weight, x) = (Weight::new(device, matrix)?, Case { m: tokens, ..*self }.activations(device)?);
        let (bias, residual) = (operand(self.bias, &[self.n], 3)?, operand(self.residual, &[tokens, self.n], 4)?);

        // An output that is never written stays NaN, whatever the allocator would have left there.
        let y = nan_tensor(device, &[tokens, self.n], self.y)?;
        for first in (0..tokens).step_by(self.m) {
            let rows = |tensor: &Tensor| tensor.narrow(0, first..first + self.m);
            let residual = residual.as_ref().map(rows).transpose()?;
            self.linear(&weight, bias.as_ref(), residual.as_ref()).apply_into(&rows(&x)?, &rows(&y)?)?;
        }
        self.judge(device, &self.reference(matrix, &x, bias.as_ref(), residual.as_ref())?, &y.to_f32()?)
    }

    pub fn linear<'a>(&self, weight: &'a Weight, bias: Option<&'a Tensor>, residual: Option<&'a Tensor>) -> Linear<'a> {
        let linear = Linear::new(weight).precision(self.precision).output_dtype(self.y);
        let linear = bias.into_iter().fold(linear, Linear::bias);
        let linear = self.activation.into_iter().fold(linear, Linear::activation);
        residual.into_iter().fold(linear, Linear::residual)
    }

    pub fn reference(
        &self,
        weight: &Matrix,
        x: &Tensor,
        bias: Option<&Tensor>,
        residual: Option<&Tensor>,
    ) -> Outcome<Reference> {
        let (bias, residual) = (bias.map(Tensor::to_f32).transpose()?, residual.map(Tensor::to_f32).transpose()?);
        let (bias, residual) = (bias.as_deref(), residual.as_deref());
        Ok(Product { weight, x: &x.to_f32()?, bias, activation: self.activation, residual }.reference())
    }

    /// Fails unless `y` is within this case's bound on this device.
    pub fn judge(&self, device: &Device, reference: &Reference, y: &[f32]) -> Outcome {
        let arithmetic = match device.id() {
            // Prompts on 16-bit weights may take 16-bit integers, which keep the bound of 16-bit floats.
            DeviceId::Cpu if self.m > DRAFT && matches!(self.format, Format::Dense(DType::F16 | DType::Bf16)) => {
                Arithmetic::on_gpu(self.precision)
            }
            DeviceId::Cpu if matches!(self.format, Format::Dense(_)) => Arithmetic::F32,
            DeviceId::Cpu => Arithmetic::on_cpu(self.precision),
            DeviceId::Cuda(_) if self.problem().quantizes(&device.gpu()?) => Arithmetic::Int8,
            _ => Arithmetic::on_gpu(self.precision),
        };
        let (error, bound) = (reference.error(y), error_bound(arithmetic, self.format, self.x, self.y, self.inputs));
        if error <= bound { Ok(()) } else { Err(format!("error {error:.2e} exceeds {bound:.2e} in {self:?}").into()) }
    }
}

/// Checks every case and reports all that fail, since the pattern of failures points to the fault.
pub fn check_all(device: &Device, cases: impl IntoIterator<Item = Case>) -> Outcome {
    all(cases.into_iter().map(|case| case.check(device)))
}

pub fn all(outcomes: impl IntoIterator<Item = Outcome>) -> Outcome {
    let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect();
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}
