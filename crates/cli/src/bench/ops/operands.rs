//! One copy of an operation's tensors: the call on them, and its error.

use super::op::{Call, Op, Subject};
use crate::bench::gemm::spread;
use anyhow::Result;
use kukri::layer::{self, Norm, Order, Rope, Softmax};
use kukri::ops::layer::reference;
use kukri::{Blocks, Indices, Matrix, Tensor};
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};

const EPSILON: f32 = 1e-6;
const CHECKED_ROWS: usize = 8;

pub struct Operands {
    subject: Subject,
    inputs: Vec<Tensor>,
    /// The rows, shuffled. They are RoPE's positions too.
    ids: Indices,
    y: Written,
}

enum Written {
    Floats(Tensor),
    Blocks(Blocks),
    Columns(Indices),
    /// `route` makes its own outputs.
    Choice(usize),
}

impl Operands {
    /// `source` is `[2, m, n]`, with the values of `x` and then those for the other inputs.
    pub fn new(subject: Subject, source: &Tensor) -> Result<Operands> {
        let (Subject { op, m, n, dtype, .. }, device) = (subject, source.device());
        let input = |(index, shape): (usize, [usize; 2])| {
            if let (Call::Mix(used), 0) = (subject.call, index) {
                // Each expert's output starts one value after the last's.
                let outputs = layer::cast(&source.as_strided(&[m, used, n], &[n, 1, 1], 0)?, dtype)?;
                return outputs.as_strided(&shape, &[used * n, 1], 0);
            }
            let values = source.as_strided(&shape, &[n, 1], index.min(1) * m * n)?;
            match op {
                Op::Transpose => layer::cast(&values.transpose(0, 1)?, dtype)?.transpose(0, 1),
                // A sum of both signs may come so near zero that its error says nothing.
                Op::Sum => layer::map(layer::Expression::input(0).relu(), &[&values]),
                _ => layer::cast(&values, dtype),
            }
        };
        let inputs = subject.inputs().into_iter().enumerate().map(input).collect::<Result<_, _>>()?;
        let mut ids: Vec<i32> = (0..m as i32).collect();
        ids.shuffle(&mut SmallRng::seed_from_u64(0));
        let y = match subject.call {
            Call::Scatter(Some(format)) => Written::Blocks(Blocks::zeros(device, format, &[m, n])?),
            Call::Sort(keep) => Written::Columns(Indices::new(device, &vec![0; m * keep], &[m, keep])?),
            Call::Route(used) => Written::Choice(used),
            Call::Sum => Written::Floats(Tensor::zeros(device, &[m, 1], dtype)?),
            _ => Written::Floats(Tensor::zeros(device, &[m, n], subject.out_dtype())?),
        };
        Ok(Operands { subject, inputs, ids: Indices::new(device, &ids, &[m])?, y })
    }

    pub fn run(&self) -> kukri::Result<()> {
        let (Operands { subject: Subject { call, m, n, head_size, .. }, inputs, ids, .. }, x) = (self, &self.inputs[0]);
        let y = match &self.y {
            Written::Floats(y) => y,
            Written::Blocks(blocks) => return layer::scatter_blocks(x, ids, blocks),
            Written::Columns(columns) => return layer::top_k_into(x, columns),
            &Written::Choice(used) => return layer::route(x, used, true).map(drop),
        };
        match *call {
            Call::Map(expression) => layer::map_into(expression, &inputs.iter().collect::<Vec<_>>(), y),
            Call::Norm(kind) => {
                let norm = inputs.get(1).into_iter().fold(Norm::new(kind, EPSILON), Norm::weight);
                inputs.get(2).into_iter().fold(norm, Norm::bias).apply_into(x, y)
            }
            Call::Rope(options) => {
                let heads = |rows: &Tensor| rows.as_strided(&[*m, n / head_size, *head_size], &[*n, *head_size, 1], 0);
                Rope::new(ids, options).apply_into(&heads(x)?, &heads(y)?)
            }
            Call::Softmax => inputs.get(1).into_iter().fold(Softmax::new(), Softmax::mask).apply_into(x, y),
            Call::Gather => layer::gather_into(x, ids, y),
            Call::Scatter(_) => layer::scatter(x, ids, y),
            Call::Sum => layer::sum_rows_into(x, y),
            Call::Mix(used) => {
                let outputs = x.as_strided(&[*m, used, *n], &[used * n, *n, 1], 0)?;
                layer::mix_into(&outputs, &inputs[1], Some(&inputs[2]), y)
            }
            Call::Sort(_) | Call::Route(_) => unreachable!("it writes columns"),
        }
    }

    /// The worst of a sample of rows. For blocks and columns, which must be exact, it is the share that is wrong.
    pub fn error(&self) -> Result<f64> {
        let (Subject { op, call, m, n, .. }, ids) = (self.subject, self.ids.to_vec()?);
        spread(m, CHECKED_ROWS).try_fold(0.0, |worst: f64, row| {
            let (from, to) = match call {
                Call::Gather => (ids[row] as usize, row),
                Call::Scatter(_) => (row, ids[row] as usize),
                _ => (row, row),
            };
            let read = |input: &Tensor| {
                input
                    .broadcast(&[m, input.shape()[1].max(if op == Op::Div { n } else { 0 })])?
                    .narrow(0, from..from + 1)?
                    .to_f32()
            };
            let inputs = self.inputs.iter().map(read).collect::<Result<Vec<_>, _>>()?;
            let (inputs, to): (Vec<&[f32]>, _) = (inputs.iter().map(Vec::as_slice).collect(), to..to + 1);
            Ok(worst.max(match &self.y {
                Written::Floats(y) => {
                    let actual = y.narrow(0, to)?.to_f32()?;
                    reference::error(&actual, &self.expected(&inputs, ids[row]), actual.len(), y.dtype())
                }
                Written::Blocks(blocks) => {
                    let actual = blocks.narrow(0, to)?.as_weight().to_matrix()?;
                    wrong_share(actual.bytes(), Matrix::quantize(actual.format(), 1, n, inputs[0])?.bytes())
                }
                Written::Columns(columns) => {
                    wrong_share(&columns.narrow(0, to)?.to_vec()?, &reference::argsort(Order::Descending, inputs[0]))
                }
                &Written::Choice(used) => {
                    let (experts, weights) = layer::route(&self.inputs[0], used, true)?;
                    let (expected_experts, expected) = reference::route(inputs[0], used, true);
                    let error =
                        reference::error(&weights.narrow(0, to.clone())?.to_f32()?, &expected, used, weights.dtype());
                    error.max(wrong_share(&experts.narrow(0, to)?.to_vec()?, &expected_experts))
                }
            }))
        })
    }

    fn expected(&self, inputs: &[&[f32]], position: i32) -> Vec<f64> {
        let (x, other) = (inputs[0], |index: usize| inputs.get(index).copied());
        match self.subject.call {
            Call::Map(expression) => reference::map(&expression, inputs),
            Call::Norm(kind) => reference::norm(kind, EPSILON, x, other(1), other(2)),
            Call::Rope(options) => {
                let turned = |head| reference::rope(&options, head, [position; 4], None);
                x.chunks(self.subject.head_size).flat_map(turned).collect()
            }
            Call::Softmax => reference::softmax(1.0, x, other(1), 1.0, None),
            Call::Sum => vec![reference::sum(x)],
            Call::Mix(_) => reference::mix(x, inputs[1], inputs[2]),
            Call::Gather | Call::Scatter(_) | Call::Sort(_) | Call::Route(_) => {
                x.iter().copied().map(f64::from).collect()
            }
        }
    }
}

fn wrong_share<T: PartialEq>(actual: &[T], expected: &[T]) -> f64 {
    actual.iter().zip(expected).filter(|(actual, expected)| actual != expected).count() as f64 / actual.len() as f64
}
