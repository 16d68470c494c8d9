//! The data of a case, on the host and on a device.

use super::case::{Case, Lengths};
use super::layout::{NAN_BYTE, Placed, dense};
use crate::Outcome;
use crate::case::gaussian;
use kukri::ops::attention_reference::{Arithmetic, Inputs, Reference, Row, all_rows, error_bound};
use kukri::{Attention, Device, DeviceId, Format, Indices, Matrix, Tensor};

/// A case with more scores than this is judged on a sample of its rows.
const MAX_JUDGED_SCORES: usize = 1 << 21;

/// How many wrong rows a failure lists.
const LISTED_ROWS: usize = 6;

#[derive(Clone)]
pub struct Operands {
    pub case: Case,
    pub q: Placed,
    pub k: Placed,
    pub v: Placed,
    pub mask: Option<Placed>,
    pub sinks: Option<Tensor>,
    pub key_lengths: Option<Indices>,
    pub query_lengths: Option<Indices>,
    exact: Exact,
}

/// The operands' values, row-major.
#[derive(Clone)]
struct Exact {
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
    mask: Vec<f32>,
    sinks: Option<Vec<f32>>,
}

impl Operands {
    pub fn new(device: &Device, case: Case) -> Outcome<Operands> {
        let (query_rows, cache_rows, layouts) = (case.query_rows(), case.cache_rows(), case.layouts);
        let [mut q, mut k, mut v] = matrices(&case)?;
        let mask = case.mask.map(|mask| {
            let row = |row| (0..case.keys).map(move |key| mask.value(row, key, [case.queries, case.keys]));
            dense(mask.dtype, case.keys, &Vec::from_iter(all_rows(mask.lens(query_rows)).flat_map(row)))
        });
        // A sink matters where it weighs about as much as all the keys.
        let sinks = Vec::from_iter(gaussian(case.heads[0], 4).iter().map(|sink| sink + (case.keys as f32).ln_1p()));
        let sinks = case.sinks.map(|dtype| Tensor::from_f32(device, &sinks, &[sinks.len()], dtype));
        let (mask, sinks) = (mask.transpose()?, sinks.transpose()?);
        let exact = Exact {
            q: q.dequantize(),
            k: k.dequantize(),
            v: v.dequantize(),
            mask: mask.as_ref().map(Matrix::dequantize).unwrap_or_default(),
            sinks: sinks.as_ref().map(Tensor::to_f32).transpose()?,
        };
        if case.poisoned {
            let seen = exact.with_inputs(&case, |inputs| seen_slots(&case, inputs));
            let is_counted =
                |[entry, _, query]: Row| case.query_lengths.is_none_or(|ends| (query as i32) < ends[entry]);
            (k, v) = (poison(&k, &seen)?, poison(&v, &seen)?);
            q = poison(&q, &Vec::from_iter(all_rows(query_rows).map(is_counted)))?;
        }

        let dropped = usize::from(case.batch[0] == 1);
        let mask = mask.zip(case.mask).map(|(matrix, mask)| {
            let dropped = mask.varies.iter().take_while(|&&varies| !varies).count();
            layouts.mask.place(device, &matrix, mask.lens(query_rows), dropped)
        });
        let lengths = |lengths: Option<Lengths>| {
            lengths.map(|lengths| Indices::new(device, &lengths[..case.batch[0]], &case.batch[..1])).transpose()
        };
        Ok(Operands {
            case,
            q: layouts.q.place(device, &q, query_rows, dropped)?,
            k: layouts.k.place(device, &k, cache_rows, dropped)?,
            v: layouts.v.place(device, &v, cache_rows, dropped)?,
            mask: mask.transpose()?,
            sinks,
            key_lengths: lengths(case.key_lengths)?,
            query_lengths: lengths(case.query_lengths)?,
            exact,
        })
    }

    pub fn attention(&self) -> Attention<'_> {
        let options = self.case.options;
        let attention = Attention::new(self.k.cache(), self.v.cache()).output_dtype(self.case.y);
        let attention = if options.causal { attention.causal() } else { attention };
        let attention = options.scale.into_iter().fold(attention, Attention::scale);
        let attention = options.window.into_iter().fold(attention, Attention::window);
        let attention = options.soft_cap.into_iter().fold(attention, Attention::soft_cap);
        let attention = options.alibi.into_iter().fold(attention, Attention::alibi);
        let attention = self.mask.iter().map(Placed::tensor).fold(attention, Attention::mask);
        let attention = self.sinks.iter().fold(attention, Attention::sinks);
        let attention = self.key_lengths.iter().fold(attention, Attention::key_lengths);
        self.query_lengths.iter().fold(attention, Attention::query_lengths)
    }

    /// NaNs, so that an output that is never written shows, whatever the allocator would have left there.
    pub fn output(&self) -> Outcome<Placed> {
        let (case, rows) = (&self.case, self.case.query_rows().iter().product());
        let bytes = vec![NAN_BYTE; rows * case.sizes[1] * case.y.size()];
        let matrix = Matrix::new(Format::Dense(case.y), rows, case.sizes[1], bytes)?;
        case.layouts.y.place(self.q.tensor().device(), &matrix, case.query_rows(), usize::from(case.batch[0] == 1))
    }

    pub fn run(&self) -> Outcome<Vec<f32>> {
        let y = self.output()?;
        self.attention().apply_into(self.q.tensor(), y.tensor())?;
        y.written()
    }

    /// Fails unless `y` is within this case's bound on this device.
    pub fn judge(&self, y: &[f32]) -> Outcome {
        let (case, size) = (&self.case, self.case.sizes[1]);
        let rows = y.len() / size;
        // Counted from the last row, in odd steps, which reach every place in a tile.
        let step = (rows * case.keys / MAX_JUDGED_SCORES) | 1;
        let is_judged = |(index, (_, values)): &(usize, (Row, &[f32]))| {
            (rows - 1 - index).is_multiple_of(step) || !values.iter().all(|value| value.is_finite())
        };
        let judged = all_rows(case.query_rows()).zip(y.chunks(size)).enumerate().filter(is_judged);
        let (rows, values): (Vec<_>, Vec<_>) = judged.map(|(_, row)| row).unzip();
        let reference = self.exact.with_inputs(case, |inputs| inputs.reference_for_rows(rows));

        let on_cpu = self.q.tensor().device().id() == DeviceId::Cpu;
        let arithmetic = if on_cpu { Arithmetic::F32 } else { Arithmetic::TensorCores };
        let (error, bound) = (reference.error(&values.concat()), error_bound(arithmetic, case.q, case.caches, case.y));
        if error <= bound {
            return Ok(());
        }
        Err(format!("error {error:.2e} exceeds {bound:.2e} in {case:?}{}", wrong_rows(&reference, &values, bound))
            .into())
    }
}

impl Exact {
    fn with_inputs<T>(&self, case: &Case, consume: impl FnOnce(&Inputs) -> T) -> T {
        let (query_rows, cache_rows, [key_size, value_size]) = (case.query_rows(), case.cache_rows(), case.sizes);
        let mask_lens = case.mask.map_or([1; 3], |mask| mask.lens(query_rows));
        let mask = |[entry, head, query]: Row, key: usize| {
            let row = [entry % mask_lens[0], head % mask_lens[1], query % mask_lens[2]];
            self.mask[index(mask_lens, row) * case.keys + key]
        };
        consume(&Inputs {
            query_rows,
            cache_rows,
            value_size,
            q: &|row| &self.q[index(query_rows, row) * key_size..][..key_size],
            k: &|row| &self.k[index(cache_rows, row) * key_size..][..key_size],
            v: &|row| &self.v[index(cache_rows, row) * value_size..][..value_size],
            mask: case.mask.is_some().then_some(&mask),
            sinks: self.sinks.as_deref(),
            key_lengths: case.key_lengths.as_ref().map(|lengths| &lengths[..]),
            query_lengths: case.query_lengths.as_ref().map(|lengths| &lengths[..]),
            options: case.options,
        })
    }
}

fn index([_, heads, rows]: [usize; 3], [entry, head, row]: Row) -> usize {
    (entry * heads + head) * rows + row
}

/// The rows of q, k and v.
fn matrices(case: &Case) -> Outcome<[Matrix<'static>; 3]> {
    let (query_rows, cache_rows, [key_size, value_size]) = (case.query_rows(), case.cache_rows(), case.sizes);
    let normals = |lens: [usize; 3], size: usize, seed| gaussian(lens.iter().product::<usize>() * size, seed);
    let (k, v) = (normals(cache_rows, key_size, 2), normals(cache_rows, value_size, 3));
    let aim = |[entry, head, query]: Row| {
        let (entry, kv_head) = (entry * case.batch[1] / case.batch[0], head * case.heads[1] / case.heads[0]);
        &k[index(cache_rows, [entry, kv_head, (query * 29 + head * 97) % case.keys]) * key_size..][..key_size]
    };
    let q = match case.aimed {
        true => all_rows(query_rows).flat_map(aim).copied().collect(),
        false => normals(query_rows, key_size, 1),
    };
    let matrix = |format: Format, columns: usize, normals: Vec<f32>, magnitude: f32| -> Outcome<Matrix<'static>> {
        let values = Vec::from_iter(normals.into_iter().map(|normal| normal * magnitude));
        match format {
            Format::Dense(dtype) => dense(dtype, columns, &values),
            _ => Ok(Matrix::quantize(format, values.len() / columns, columns, &values)?),
        }
    };
    Ok([
        matrix(Format::Dense(case.q), key_size, q, case.magnitudes[0])?,
        matrix(case.caches[0], key_size, k, case.magnitudes[1])?,
        matrix(case.caches[1], value_size, v, case.magnitudes[2])?,
    ])
}

/// For each row of the cache, whether any query sees it.
fn seen_slots(case: &Case, inputs: &Inputs) -> Vec<bool> {
    let mut seen = vec![false; case.cache_rows().iter().product()];
    for row in all_rows(case.query_rows()) {
        for key in 0..case.keys {
            let slot = &mut seen[index(case.cache_rows(), inputs.slot(row, key))];
            *slot = *slot || inputs.bias(row, key).is_some();
        }
    }
    seen
}

fn poison(matrix: &Matrix, kept: &[bool]) -> Outcome<Matrix<'static>> {
    let mut bytes = matrix.bytes().to_vec();
    bytes.chunks_mut(matrix.row_bytes()).zip(kept).filter(|(_, kept)| !**kept).for_each(|(row, _)| row.fill(NAN_BYTE));
    Ok(Matrix::new(matrix.format(), matrix.rows(), matrix.columns(), bytes)?)
}

/// The pattern of wrong rows points to the fault.
fn wrong_rows(reference: &Reference, actual: &[&[f32]], bound: f64) -> String {
    let describe = |((row, expected), actual): (&(Row, Vec<f64>), &&[f32])| {
        let norm = expected.iter().map(|value| value * value).sum::<f64>().sqrt();
        let gaps = expected.iter().zip(*actual).map(|(expected, &actual)| (f64::from(actual) - expected).abs());
        let gap = gaps.clone().map(|gap| gap * gap).sum::<f64>().sqrt();
        let (worst, _) = gaps.enumerate().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let (actual, expected) = (actual[worst], expected[worst]);
        (gap.is_nan() || gap > bound * norm)
            .then(|| format!("\n  {row:?}: error {:.1e}, value {worst} is {actual:e}, not {expected:.6e}", gap / norm))
    };
    let wrong: Vec<String> = reference.rows().iter().zip(actual).filter_map(describe).collect();
    let listed: String = wrong.iter().step_by(wrong.len().div_ceil(LISTED_ROWS).max(1)).cloned().collect();
    format!("\n{} of {} rows are wrong, such as [entry, head, query]:{listed}", wrong.len(), actual.len())
}
