//! Operations that each read what the one before wrote, as one operation on the same rows.

use super::WEIGHT;
use crate::layer::share::{FEW_VALUES, PLANE, Pattern};
use crate::layer::{Call, reduce};
use crate::quantize::encode::BLOCK;
use kukri_formats::{DType, Format};
use kukri_ops::layer::{AXES, INPUTS, Kind, LayerOp, NormKind, Operand, Reduction, Rotation, Table};
use kukri_ops::{QuantizeOp, View};

/// An RMS norm, RoPE and a scatter, in that order. Each reads the buffer that the one before it writes.
///
/// A norm needs RoPE after it. Nothing else may need what lies between them, since it is never written.
#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub norm: Option<Call>,
    pub rope: Option<Call>,
    pub scatter: Option<Scatter>,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a launch has three at most")]
pub enum Scatter {
    Rows(Call),
    /// With the addresses of `x`, the ids and the blocks.
    Blocks(QuantizeOp, [u64; 3]),
}

/// A chain as one call: that of RoPE, with the norm's weight as its last input, and the scatter's kind and output.
pub struct Joined {
    pub call: Call,
    pub rotation: Option<Rotation>,
    /// The type that RoPE would have written.
    pub turned: DType,
    pub norm: Option<Norm>,
    /// With their address.
    pub ids: Option<(Operand, u64)>,
    /// Where there is one, the output counts pairs of bytes, and its columns are blocks.
    pub format: Option<Format>,
}

pub struct Norm {
    pub epsilon: f32,
    pub pattern: Pattern,
    /// The type that it would have written.
    pub y: DType,
}

impl Chain {
    pub fn joined(&self) -> Option<Joined> {
        let (scatter, format) = match &self.scatter {
            None => (None, None),
            Some(Scatter::Rows(call)) => (Some(matches!(call.op.kind, Kind::Scatter(_)).then_some(*call)?), None),
            Some(Scatter::Blocks(op, addresses)) => (Some(of_blocks(op, *addresses)?), Some(op.blocks.format())),
        };
        let Some(mut call) = self.rope else {
            return scatter.filter(|_| self.norm.is_none()).and_then(|call| alone(call, format));
        };
        let (Kind::Rope(rotation), rope) = (call.op.kind, call.op) else { return None };
        let mut joined = Joined { call, rotation: Some(rotation), turned: rope.y.dtype, norm: None, ids: None, format };

        if let Some(norm @ Call { op, addresses }) = self.norm {
            let (Kind::Reduce(rms @ Reduction::Norm(NormKind::Rms), epsilon), [x, weight, None, _]) =
                (op.kind, op.inputs)
            else {
                return None;
            };
            let axes = Axes::new(&op, op.y, &rope, rope.inputs[0]?).filter(|_| op.columns == rope.columns)?;
            let (pattern, weight) = (reduce::whole_pattern(&norm, rms), weight.map(|weight| axes.carry(weight, 1)));
            if pattern.lanes > PLANE || weight.is_some_and(|weight| weight.strides[0] != 0) {
                return None;
            }
            (call.op.inputs[0], call.op.inputs[WEIGHT]) = (Some(axes.carry(x?, 1)), weight);
            (call.addresses[0], call.addresses[WEIGHT]) = (addresses[0], addresses[1]);
            joined.norm = Some(Norm { epsilon, pattern, y: op.y.dtype });
        }
        if let Some(Call { op, addresses }) = scatter {
            let (axes, unit) =
                (Axes::new(&op, op.inputs[0]?, &rope, rope.y)?, if format.is_some() { BLOCK } else { 1 });
            (call.op.kind, call.op.y, call.addresses[INPUTS]) = (op.kind, axes.carry(op.y, unit), addresses[INPUTS]);
            joined.ids = Some((axes.carry(op.inputs[1]?, 1), addresses[1]));
        }
        Some(Joined { call, ..joined })
    }
}

/// A scatter with no RoPE. Rows that share an id take the place of the heads.
fn alone(mut call: Call, format: Option<Format>) -> Option<Joined> {
    let (op, ids) = (&mut call.op, call.addresses[1]);
    let shares_ids = |&axis: &usize| op.lens[axis] > 1 && op.inputs[1].is_some_and(|ids| ids.strides[axis] == 0);
    *op = op.with_first_axis((0..AXES).find(shares_ids).unwrap_or(0));
    let (turned, ids) = (op.inputs[0]?.dtype, Some((op.inputs[1].take()?, ids)));
    op.columns.is_multiple_of(2).then_some(Joined { call, rotation: None, turned, norm: None, ids, format })
}

/// A scatter into blocks as one into pairs of bytes. Such narrow stores suit only a few tokens.
fn of_blocks(op: &QuantizeOp, [x, ids, blocks]: [u64; 3]) -> Option<Call> {
    let ([outer, inner, rows], [outer_bytes, inner_bytes, row_bytes]) = (op.lens(), op.blocks.strides());
    let (offset, block_bytes) = (op.blocks.raw_offset()?, op.blocks.format().description().block_bytes as usize);
    let is_even =
        [blocks as usize, offset, outer_bytes, inner_bytes, row_bytes].iter().all(|bytes| bytes.is_multiple_of(2));
    let operand = |view: &View| {
        let mut strides = view.strides().iter().rev().copied().chain(std::iter::repeat(0));
        let column_stride = strides.next().unwrap_or(0);
        let strides = std::array::from_fn(|_| strides.next().unwrap_or(0));
        Operand { dtype: view.dtype(), offset: view.offset(), strides, column_stride }
    };
    let strides = [0, inner_bytes / 2, outer_bytes / 2, 0];
    let op = LayerOp {
        kind: Kind::Scatter(Table { rows: op.blocks.rows(), row_stride: row_bytes / 2 }),
        lens: [rows, inner, outer, 1],
        columns: op.blocks.columns(),
        inputs: [Some(operand(&op.x)), Some(operand(&op.ids.as_ref()?.with_last_axis())), None, None],
        y: Operand { dtype: DType::F16, offset: offset / 2, strides, column_stride: block_bytes / 2 },
    };
    (is_even && op.rows() * op.columns < FEW_VALUES).then_some(Call { op, addresses: [x, ids, x, x, blocks] })
}

/// For RoPE's columns and then each of its axes: the one of another op that it lies along, and its step there.
struct Axes([(usize, usize); AXES + 1]);

impl Axes {
    /// None unless the two operands are the same values, and the other op's axes are RoPE's in some order, or merged.
    fn new(op: &LayerOp, operand: Operand, rope: &LayerOp, ropes_operand: Operand) -> Option<Axes> {
        let axes = |op: &LayerOp, operand: Operand| -> Vec<(usize, usize)> {
            [(op.columns, operand.column_stride)].into_iter().chain(op.lens.into_iter().zip(operand.strides)).collect()
        };
        let (mut left, mut found) = (axes(rope, ropes_operand), [(0, 0); AXES + 1]);
        for (axis, (len, stride)) in axes(op, operand).into_iter().enumerate() {
            let mut step = 1;
            while step != len {
                let next = left.iter().position(|&(len, own)| len > 1 && own == stride * step)?;
                found[next] = (axis, step);
                step *= std::mem::replace(&mut left[next].0, 1);
            }
        }
        let starts_alike = (operand.dtype, operand.offset) == (ropes_operand.dtype, ropes_operand.offset);
        (starts_alike && found[0] == (0, 1) && left.iter().all(|&(len, _)| len == 1)).then_some(Axes(found))
    }

    /// An operand of the other op along RoPE's axes. Its stride for columns is that of `unit` of them.
    fn carry(&self, operand: Operand, unit: usize) -> Operand {
        let stride = |index: usize| match self.0[index + 1] {
            (0, step) => step / unit * operand.column_stride,
            (axis, step) => step * operand.strides[axis - 1],
        };
        Operand { strides: std::array::from_fn(stride), ..operand }
    }
}
