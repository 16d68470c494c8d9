//! The operations by name, and what each reads and writes.

use super::Args;
use crate::bench::flags::pairs;
use anyhow::{Result, ensure};
use clap::ValueEnum;
use kukri::layer::{Expression, NormKind, Pairing, RopeOptions};
use kukri::ops::layer::Router;
use kukri::{DType, Format};
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Op {
    RmsNorm,
    LayerNorm,
    L2Norm,
    Rope,
    RopeNeox,
    Softmax,
    MaskedSoftmax,
    Silu,
    Gelu,
    Relu,
    Sigmoid,
    Tanh,
    Softplus,
    Swiglu,
    Geglu,
    ClampedSwiglu,
    Add,
    Sub,
    Mul,
    Div,
    Scale,
    Clamp,
    Copy,
    Cast,
    Transpose,
    Gather,
    Scatter,
    #[value(name = "scatter-q8_0")]
    ScatterQ8,
    #[value(name = "scatter-q4_0")]
    ScatterQ4,
    Sum,
    Argmax,
    TopK,
    Argsort,
    Route,
    Mix,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("every op has a name").get_name())
    }
}

/// The call behind an [`Op`].
#[derive(Clone, Copy)]
pub enum Call {
    Map(Expression),
    Norm(NormKind),
    Rope(RopeOptions),
    Softmax,
    Gather,
    /// Into blocks, if there is a format.
    Scatter(Option<Format>),
    Sum,
    /// It keeps this many.
    Sort(usize),
    /// These two use this many experts.
    Route(usize),
    Mix(usize),
}

/// One operation on `m` rows of `n` values.
#[derive(Clone, Copy)]
pub struct Subject {
    pub op: Op,
    pub call: Call,
    pub m: usize,
    pub n: usize,
    pub dtype: DType,
    pub head_size: usize,
}

pub fn subjects(args: &Args) -> Result<Vec<Subject>> {
    let ops = if args.ops.is_empty() { Op::value_variants() } else { &args.ops };
    let sizes: Vec<_> = pairs(&args.n, &args.m).collect();
    let mut subjects = Vec::new();
    for (dtype, (n, m)) in pairs(&args.dtype, &sizes) {
        for &op in ops {
            let call = op.call(n, args.top);
            let unit = match call {
                Call::Rope(_) => args.head_size,
                Call::Scatter(Some(format)) => format.description().block_len as usize,
                _ => 1,
            };
            let suits = n.is_multiple_of(unit);
            ensure!(suits || args.ops.is_empty(), "{op} cannot cut rows of {n}: make --n a multiple of {unit}");
            // Asked for by name, a router that is too large explains itself.
            let is_left_out =
                args.ops.is_empty() && op == Op::Route && (n > Router::MAX_EXPERTS || args.top > Router::MAX_USED);
            subjects.extend((suits && !is_left_out).then_some(Subject {
                op,
                call,
                m,
                n,
                dtype,
                head_size: args.head_size,
            }));
        }
    }
    Ok(subjects)
}

impl Op {
    fn call(self, n: usize, top: usize) -> Call {
        let [a, b] = Expression::inputs();
        match self {
            Op::RmsNorm => Call::Norm(NormKind::Rms),
            Op::LayerNorm => Call::Norm(NormKind::Layer),
            Op::L2Norm => Call::Norm(NormKind::L2),
            Op::Rope => Call::Rope(RopeOptions::default()),
            Op::RopeNeox => Call::Rope(RopeOptions { pairing: Pairing::Neox, ..RopeOptions::default() }),
            Op::Softmax | Op::MaskedSoftmax => Call::Softmax,
            Op::Silu => Call::Map(a.silu()),
            Op::Gelu => Call::Map(a.gelu()),
            Op::Relu => Call::Map(a.relu()),
            Op::Sigmoid => Call::Map(a.sigmoid()),
            Op::Tanh => Call::Map(a.tanh()),
            Op::Softplus => Call::Map(a.softplus()),
            Op::Swiglu => Call::Map(a.silu() * b),
            Op::Geglu => Call::Map(a.gelu() * b),
            Op::ClampedSwiglu => Call::Map(a.clamped_swiglu(b, 1.702, 7.0)),
            Op::Add => Call::Map(a + b),
            Op::Sub => Call::Map(a - b),
            Op::Mul => Call::Map(a * b),
            Op::Div => Call::Map(a / b),
            Op::Scale => Call::Map(a * 0.3),
            Op::Clamp => Call::Map(a.clamp(-1.0, 1.0)),
            Op::Copy | Op::Cast | Op::Transpose => Call::Map(a),
            Op::Gather => Call::Gather,
            Op::Scatter => Call::Scatter(None),
            Op::ScatterQ8 => Call::Scatter(Some(Format::Q8_0)),
            Op::ScatterQ4 => Call::Scatter(Some(Format::Q4_0)),
            Op::Sum => Call::Sum,
            Op::Argmax => Call::Sort(1),
            Op::TopK => Call::Sort(top.min(n)),
            Op::Argsort => Call::Sort(n),
            Op::Route => Call::Route(top.min(n)),
            Op::Mix => Call::Mix(top.min(n)),
        }
    }
}

impl Subject {
    /// The shapes of the inputs of floats. Each has a row for every token, or one for all.
    pub fn inputs(&self) -> Vec<[usize; 2]> {
        let (all, row) = ([self.m, self.n], [1, self.n]);
        if let Call::Mix(used) = self.call {
            return vec![[self.m, used * self.n], [self.m, used], all];
        }
        match self.op {
            Op::MaskedSoftmax | Op::Swiglu | Op::Geglu | Op::ClampedSwiglu | Op::Add | Op::Sub => vec![all, all],
            Op::RmsNorm | Op::Mul => vec![all, row],
            Op::LayerNorm => vec![all, row, row],
            Op::Div => vec![all, [self.m, 1]],
            _ => vec![all],
        }
    }

    /// Of the output, if it holds floats.
    pub fn out_dtype(&self) -> DType {
        match (self.op, self.dtype) {
            (Op::Cast | Op::Scatter, DType::F32) => DType::F16,
            (Op::Cast, _) => DType::F32,
            _ => self.dtype,
        }
    }

    /// All that the call must read and write, but for ids that it reads.
    pub fn bytes(&self) -> usize {
        let output = match self.call {
            Call::Scatter(Some(format)) => format.row_bytes(self.n).expect("the rows hold whole blocks"),
            Call::Sum => self.dtype.size(),
            Call::Sort(keep) => keep * size_of::<i32>(),
            Call::Route(used) => used * (size_of::<i32>() + size_of::<f32>()),
            _ => self.n * self.out_dtype().size(),
        };
        let inputs = self.inputs().into_iter().map(|[rows, columns]| rows * columns * self.dtype.size());
        inputs.fold(self.m * output, usize::saturating_add)
    }
}
