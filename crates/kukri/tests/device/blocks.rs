//! Raw blocks as operands. Their rows lie among bytes that decode as NaN, or as huge where a format has no NaN.

use crate::case::{Case, FEW_AND_MANY, all, gaussian_tensor, label, nan_tensor, whole_blocks};
use crate::stack::{KINDS, Rows, Stack};
use crate::weights::{any_bytes, check_weight};
use crate::{Outcome, Suite, anisotropy, on_cpu};
use kukri::DType::{Bf16, F32};
use kukri::{Blocks, Device, Format, Matrix, Precision, linear};

const TOKENS: [usize; 6] = [1, 3, 16, 17, 100, 600];

/// The bytes before the first row, and between rows.
#[derive(Clone, Copy, Debug)]
pub struct Spacing {
    offset: usize,
    gap: usize,
}

impl Spacing {
    pub const ODD: Spacing = Spacing { offset: 1, gap: 3 };
    const ALL: [Spacing; 4] =
        [Spacing { offset: 0, gap: 0 }, Spacing { offset: 64, gap: 16 }, Spacing { offset: 6, gap: 2 }, Spacing::ODD];

    /// The rows of `matrix` as `[stack.., N, K]`. Those of a stack's matrices alternate, as heads do in a KV cache.
    pub fn place(self, device: &Device, matrix: &Matrix, stack: &[usize]) -> Outcome<Blocks> {
        let (count, row_bytes) = (stack.iter().product::<usize>(), matrix.row_bytes());
        let (n, k, stride) = (matrix.rows() / count, matrix.columns(), row_bytes + self.gap);
        let rows = (self.offset + matrix.rows() * stride).div_ceil(row_bytes) + 1;
        let mut bytes = vec![0xff; rows * row_bytes];
        for (index, row) in matrix.bytes().chunks(row_bytes).enumerate() {
            bytes[self.offset + (index % n * count + index / n) * stride..][..row_bytes].copy_from_slice(row);
        }
        let buffer = Blocks::new(device, &Matrix::new(matrix.format(), rows, k, bytes)?, &[])?;
        let strides = (1..=stack.len()).map(|axis| stack[axis..].iter().product::<usize>() * stride);
        let strides: Vec<_> = strides.chain([count * stride]).collect();
        Ok(buffer.as_strided(&[stack, &[n, k]].concat(), &strides, self.offset)?)
    }
}

pub fn register(suite: &mut Suite) {
    for format in KINDS {
        let name = |test: String| format!("blocks::{}::{test}", label(format));
        for m in TOKENS {
            let case = Case::new(format, m).dtype(F32).shape(75, 576);
            suite.add(name(format!("m{m}")), move |device| {
                all(Spacing::ALL.map(|spacing| check(device, case, spacing)))
            });
        }
        for m in FEW_AND_MANY {
            suite.add(name(format!("heads_m{m}")), move |device| heads(device, Case::new(format, m).dtype(F32)));
        }
    }
    for m in FEW_AND_MANY {
        let case = Case::new(KINDS[0], m).dtype(F32).shape(75, 576);
        for (name, case) in [("bf16", case.dtype(Bf16)), ("exact", Case { precision: Precision::Exact, ..case })] {
            suite.add(format!("blocks::{name}_m{m}"), move |device| check(device, case, Spacing::ODD));
        }
        let cache = Case::new(Format::Q8_0, m).dtype(F32).shape(75, 128);
        suite.add(format!("blocks::rewritten_m{m}"), move |device| rewritten(device, cache));
    }
    for format in Format::variety() {
        suite.add(format!("blocks::{}::pack", label(format)), move |device| pack(device, format));
        suite.add_where(on_cpu, format!("blocks::{}::product", label(format)), move |device| {
            check(device, Case::new(format, 3).dtype(F32).shape(75, 833), Spacing::ODD)
        });
    }
    suite.add_where(on_cpu, "blocks::long_prompt_on_many_rows", |device| {
        check(device, Case::new(KINDS[0], 100).dtype(F32).shape(1001, 512), Spacing::ODD)
    });
    // Keys share directions, and nobody can look at blocks that change.
    for n in [200, 1001, 2051] {
        suite.add_where(on_cpu, format!("blocks::anisotropic_n{n}"), move |device| {
            let case = Case::new(Format::Q8_0, 100).dtype(F32).shape(n, 128);
            check_with(device, case, &anisotropy::anisotropic(case, 1)?, Spacing::ODD)
        });
    }
}

fn check(device: &Device, case: Case, spacing: Spacing) -> Outcome {
    check_with(device, case, &case.matrix()?, spacing)
}

fn check_with(device: &Device, case: Case, matrix: &Matrix, spacing: Spacing) -> Outcome {
    let (blocks, x) = (spacing.place(device, matrix, &[])?, case.activations(device)?);
    let y = nan_tensor(device, &[case.m, case.n], case.y)?;
    case.linear(blocks.as_weight(), None, None).apply_into(&x, &y)?;
    let outcome = case.judge(device, &case.reference(matrix, &x, None, None)?, &y.to_f32()?);
    outcome.map_err(|error| format!("{spacing:?}: {error}").into())
}

/// Queries times the first 75 keys of a cache, with two query heads for each of its three.
fn heads(device: &Device, case: Case) -> Outcome {
    let case @ Case { m, n, k, .. } = case.shape(75, 128);
    let stack = Stack::new(case, 3)?;
    let x = gaussian_tensor(device, &[m, 6, k], case.x, 2)?.transpose(0, 1)?;
    let rows = Rows { x: &x.to_f32()?, bias: None, residual: None };
    all([Spacing::ALL[0], Spacing::ODD].map(|spacing| {
        let y = linear(&x, spacing.place(device, &stack.matrix, &[3])?.as_weight())?;
        assert_eq!(y.shape(), [6, m, n]);
        stack.judge(device, rows, &y, |row| Some(row / m / 2))
    }))
}

/// Raw or packed on the device, a stack of any bytes gives back the same bytes and values.
fn pack(device: &Device, format: Format) -> Outcome {
    let matrix = any_bytes(device, format, 6 * 19, whole_blocks(format, 801), 0)?;
    for spacing in [Spacing::ALL[0], Spacing::ODD] {
        let blocks = spacing.place(device, &matrix, &[2, 3])?;
        check_weight(blocks.as_weight(), &matrix)?;
        check_weight(&blocks.pack()?, &matrix)?;
    }
    Ok(())
}

/// Each product reads what the blocks hold at its place in the queue, and a packed copy keeps what they held.
fn rewritten(device: &Device, case: Case) -> Outcome {
    let (Case { n, k, .. }, x) = (case, case.activations(device)?);
    let first = case.matrix()?;
    let (blocks, values) = (Blocks::new(device, &first, &[])?, gaussian_tensor(device, &[n - 10, k], F32, 5)?);
    let (packed, before) = (blocks.pack()?, linear(&x, blocks.as_weight())?);
    blocks.narrow(0, 10..n)?.quantize_from(&values)?;
    let (after, kept) = (linear(&x, blocks.as_weight())?, linear(&x, &packed)?);

    let (second, seam) = (blocks.as_weight().to_matrix()?, 10 * first.row_bytes());
    assert!(second.bytes()[..seam] == first.bytes()[..seam] && second.bytes()[seam..] != first.bytes()[seam..]);
    let judge = |(matrix, y): (&Matrix, kukri::Tensor)| {
        case.judge(device, &case.reference(matrix, &x, None, None)?, &y.to_f32()?)
    };
    all([(&first, before), (&second, after), (&first, kept)].map(judge))
}
