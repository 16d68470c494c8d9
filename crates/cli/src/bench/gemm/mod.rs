//! `kukri bench gemm`: each product is checked against the reference, then timed with cold weights.

mod args;
mod check;
mod row;
mod stack;
mod subject;

pub use args::{Args, PRECISIONS};
pub(super) use check::{activations, spread};

use super::{measured::Measured, pace::Launch, pace::Pace, timing};
use crate::{source, table::Output};
use anyhow::{Result, bail, ensure};
use clap::{Args as _, FromArgMatches};
use kukri::ops::reference::{Arithmetic, Inputs, error_bound};
use kukri::{Blocks, Ceilings, DType, Device, DeviceId, DeviceInfo, Indices, Linear, Matrix, Tensor, Weight};
use rayon::prelude::*;
use row::Row;
use stack::Routing;
use std::collections::HashMap;
use subject::Subject;

pub fn run(args: &Args, output: Output) -> Result<()> {
    let bench = |device| args.pace.apply(device).and_then(|device| Ok(Bench { args, info: device.info()?, device }));
    let benches = args.flags.devices()?.into_iter().map(bench).collect::<Result<Vec<_>>>()?;
    let checkpoint = args.weights.as_deref().map(source::open).transpose()?;
    let subjects = match &checkpoint {
        Some(checkpoint) => subject::stored(args, checkpoint)?,
        None => subject::synthetic(args)?,
    };

    // A kernel that fails here fails again in its own row, after the rows before it are measured.
    let compiled = benches.iter().filter(|it| it.device.id() != DeviceId::Cpu).try_for_each(|it| it.compile(&subjects));
    if args.pace.compile_only {
        return compiled;
    }
    let start = |bench: &Bench| Ok((bench.device.measure_ceilings()?, HashMap::new()));
    let mut states = benches.iter().map(start).collect::<Result<Vec<_>>>()?;
    let rows = output.print_as_far_as(Row::COLUMNS, |rows| {
        subjects.iter().try_for_each(|&subject| {
            let (first, counts) = (rows.len(), args.token_counts());
            for (bench, (ceilings, activations)) in benches.iter().zip(&mut states) {
                bench.measure(subject, *ceilings, activations, rows)?;
            }
            if benches.len() > 1 {
                rows[first..].sort_by_key(|row| counts.iter().position(|&m| m == row.m));
            }
            Ok(())
        })
    })?;
    if let Some(Row { subject: Subject { format, shape: [n, k], .. }, m, measured, .. }) =
        rows.iter().find(|row| !row.measured.passed())
    {
        let Measured { error, bound, .. } = measured;
        bail!(
            "{format} at M = {m}, N = {n}, K = {k} has an error of {error:.1e}, above the bound of {bound:.1e}: \
             check that the weights are finite, and try --precision exact --dtype f32 to rule out rounding"
        );
    }
    Ok(())
}

/// M and the measurements of each row that some `flags` would give for random weights.
pub(super) fn points(flags: &str, pace: &Pace, device: &Device, ceilings: Ceilings) -> Result<Vec<(usize, Measured)>> {
    let command = Args::augment_args(clap::Command::new("gemm").no_binary_name(true));
    let mut args = Args::from_arg_matches(&command.try_get_matches_from(flags.split(' '))?)?;
    args.pace = pace.clone();
    let (bench, mut rows) = (Bench { args: &args, info: device.info()?, device: device.clone() }, Vec::new());
    for subject in subject::synthetic(&args)? {
        bench.measure(subject, ceilings, &mut HashMap::new(), &mut rows)?;
    }
    Ok(rows.into_iter().map(|row| (row.m, row.measured)).collect())
}

struct Bench<'a> {
    args: &'a Args,
    device: Device,
    info: DeviceInfo,
}

/// Gaussian tokens by `[tokens, K]`, type and launch. Making them takes longer than timing a row, so weights share them.
type Activations = HashMap<([usize; 2], DType, Launch), Tensor>;

/// One of the copies of a weight that take turns, with ids of its own.
struct Turn {
    weight: Weight,
    routing: Routing,
    ids: Option<Indices>,
}

impl<'a> Bench<'a> {
    /// Runs each product once, on all cores, so that their kernels compile at the same time.
    fn compile(&self, subjects: &[Subject]) -> Result<()> {
        let compile = |subject: &Subject| {
            let weight = self.upload(subject, &subject.random_matrix()?)?;
            self.args.token_counts().into_par_iter().try_for_each(|m| {
                let x = Tensor::zeros(&self.device, &[subject.stack.tokens(m), subject.shape[1]], subject.dtype)?;
                let (x, y) = self.operands(subject, &x, m)?;
                Ok(self.multiply(&self.turn(subject, &weight, m, 0)?, &x, &y)?)
            })
        };
        // One failure does not stop the others.
        subjects.par_iter().map(compile).reduce(|| Ok(()), Result::and)
    }

    /// Adds a row for each M and each kind of launch.
    fn measure(
        &self,
        subject: Subject<'a>,
        ceilings: Ceilings,
        activations: &mut Activations,
        rows: &mut Vec<Row<'a>>,
    ) -> Result<()> {
        let (args, device) = (self.args, self.device.id());
        let Subject { format, stack, shape: [n, k], dtype, .. } = subject;
        let out_dtype = args.out_dtype.unwrap_or(dtype);
        let bound = error_bound(self.arithmetic(), format, dtype, out_dtype, Inputs::Gaussian);
        let matrix = subject.matrix()?;
        let (matrix_bytes, mut copies) = (n * matrix.row_bytes(), Vec::new());

        for (m, launch) in args.token_counts().into_iter().flat_map(|m| args.pace.launch.iter().map(move |&l| (m, l))) {
            let (x, y) = self.operands(&subject, &self.activations(&subject, launch, activations)?, m)?;
            let count =
                timing::copies_to_stay_cold(stack.route(m, 0)?.matrices_read() * matrix_bytes, self.info.cache_bytes)
                    .min(timing::copies_that_fit(matrix.bytes().len(), self.info.memory_bytes));
            while copies.len() < count {
                copies.push(self.upload(&subject, &matrix)?);
            }
            let turns = (0..count).map(|i| self.turn(&subject, &copies[i], m, i)).collect::<Result<Vec<_>>>()?;

            self.multiply(&turns[0], &x, &y)?;
            let error = check::error(&matrix, &turns[0].routing, dtype, &y)?;
            let timing = args.pace.timer(device, m).time(x.device(), &turns, |turn| self.multiply(turn, &x, &y))?;

            let weight_bytes = turns.iter().map(|turn| turn.routing.matrices_read() * matrix_bytes).sum::<usize>();
            let bytes =
                weight_bytes / count + stack.tokens(m) * k * dtype.size() + stack.outputs(m) * n * out_dtype.size();
            let operations = 2.0 * stack.outputs(m) as f64 * n as f64 * k as f64;
            let measured = Measured { bytes, operations, ceilings, timing, error, bound };
            let peak_bytes = self.product(&turns[0]).peak_bytes(&x, &y)?;
            rows.push(Row { args, subject, m, out_dtype, device, launch, measured, peak_bytes });
        }
        Ok(())
    }

    fn arithmetic(&self) -> Arithmetic {
        let int8 = self.device.id() == DeviceId::Cpu
            || self.device.gpu().is_ok_and(|gpu| gpu.kernels.may_quantize(gpu.architecture));
        match Arithmetic::on_gpu(self.args.precision) {
            Arithmetic::TensorCores if int8 => Arithmetic::Int8,
            arithmetic => arithmetic,
        }
    }

    fn upload(&self, subject: &Subject, matrix: &Matrix) -> kukri::Result<Weight> {
        let axis = subject.stack.axis();
        if self.args.raw {
            Ok(Blocks::new(&self.device, matrix, axis.as_slice())?.as_weight().clone())
        } else {
            Weight::stacked(&self.device, matrix, axis.as_slice())
        }
    }

    fn turn(&self, subject: &Subject, weight: &Weight, m: usize, seed: usize) -> Result<Turn> {
        let routing = subject.stack.route(m, seed)?;
        let ids = subject.stack.used().map(|used| Indices::new(&self.device, &routing.ids, &[m, used])).transpose()?;
        Ok(Turn { weight: weight.clone(), routing, ids })
    }

    /// Enough tokens for the largest M.
    fn activations(&self, subject: &Subject, launch: Launch, made: &mut Activations) -> Result<Tensor> {
        let (most, dtype) = (self.args.token_counts().into_iter().max().unwrap_or_default(), subject.dtype);
        let shape @ [tokens, k] = [subject.stack.tokens(most), subject.shape[1]];
        if let Some(x) = made.get(&(shape, dtype, launch)) {
            return Ok(x.clone());
        }
        let bytes = tokens.saturating_mul(k * dtype.size());
        ensure!(bytes as u64 <= self.info.memory_bytes, kukri::Error::OutOfMemory { device: self.device.id(), bytes });
        let x = Tensor::from_bytes(&launch.handle(&self.device), &check::activations(tokens, k, dtype), &shape, dtype)?;
        made.insert((shape, dtype, launch), x.clone());
        Ok(x)
    }

    /// X, from the first of `tokens`, and a Y of zeros.
    fn operands(&self, subject: &Subject, tokens: &Tensor, m: usize) -> Result<(Tensor, Tensor)> {
        let Subject { stack, shape: [n, k], dtype, .. } = *subject;
        let x = match stack.batch() {
            Some(batch) => tokens.as_strided(&[batch, m, k], &[m * k, k, 1], 0)?,
            None => tokens.narrow(0, 0..m)?,
        };
        Ok((x, Tensor::zeros(&self.device, &stack.output_shape(m, n), self.args.out_dtype.unwrap_or(dtype))?))
    }

    fn multiply(&self, turn: &Turn, x: &Tensor, y: &Tensor) -> kukri::Result<()> {
        self.product(turn).apply_into(x, y)
    }

    fn product<'t>(&self, turn: &'t Turn) -> Linear<'t> {
        let product = Linear::new(&turn.weight).precision(self.args.precision);
        turn.ids.as_ref().map_or(product, |ids| product.experts(ids))
    }
}
