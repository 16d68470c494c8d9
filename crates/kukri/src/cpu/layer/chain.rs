//! A head's norm, RoPE and write to the cache in one pass, with the bits that they have apart.

use super::functions::join;
use super::reduce::norm_scale;
use super::rope::Angles;
use super::{Operands, Rows};
use crate::backend::Storage;
use crate::cpu::layout::CHUNK;
use crate::cpu::memory::zeroed;
use crate::cpu::pool::Turn;
use crate::cpu::rows::in_shares;
use crate::cpu::simd::Simd;
use crate::step::{Fused, Step};
use crate::{DType, Matrix, Result, fused};
use kukri_kernels::layer::rotary::{Joined, WEIGHT};
use kukri_ops::layer::{AXES, INPUTS, Kind, NormKind};

pub struct Chain {
    joined: Joined,
    /// Those of the joined operation.
    buffers: [Storage; INPUTS + 1],
    ids: Storage,
}

pub struct Chains<S>(pub S, pub Vec<Chain>);

impl<S: Simd> Fused for Chains<S> {
    fn run(&self, _: &Step) -> Result<()> {
        let (Chains(simd, chains), turn) = (self, Turn::wait());
        let ops = chains.iter().map(|chain| &chain.joined.call.op);
        let has_several_tokens = ops.clone().any(|op| op.rows() > op.lens[0]);
        let values = if has_several_tokens { ops.map(|op| op.rows() * op.columns).sum() } else { 1 };
        in_shares(&turn, values, |is_own| chains.iter().try_for_each(|chain| chain.run(*simd, is_own, &turn)))
    }
}

impl Chain {
    /// None if the steps round to a narrower type in between, or a block of the cache would span heads.
    pub fn new(steps: &[&Step]) -> Option<Chain> {
        let joined = fused::chain(steps.iter().copied(), |_| 0).joined()?;
        let between = [joined.norm.as_ref().map(|norm| norm.y), joined.ids.and(joined.rotation).map(|_| joined.turned)];
        let has_whole_blocks = joined.format.is_none() || joined.call.op.columns.is_multiple_of(CHUNK);
        let (first, rope, last) = (steps[0], steps[usize::from(joined.norm.is_some())], steps[steps.len() - 1]);
        let y = &last.outputs[0];
        let input = |step: &Step, slot| step.inputs.get(slot).and_then(Option::as_ref).unwrap_or(y).clone();
        let buffers = [input(first, 0), input(rope, 1), input(rope, 2), input(first, 1), y.clone()];
        let suits = has_whole_blocks && between.into_iter().flatten().all(|dtype| dtype == DType::F32);
        suits.then(|| Chain { joined, buffers, ids: input(last, 1) })
    }

    /// A task owns the heads of some ids, or where there are none of some tokens.
    fn run<S: Simd>(&self, simd: S, is_own: &dyn Fn(usize) -> bool, turn: &Turn) -> Result<()> {
        let Joined { call, rotation, norm, ids, .. } = &self.joined;
        let (op, operands) = (&call.op, Operands::new(&call.op, &self.buffers.each_ref(), turn));
        let ids = ids.map(|(ids, _)| Rows::new(ids, &self.ids, 1, turn));
        let mut angles = rotation.as_ref().map(|rotation| Angles::new(&operands, rotation)).transpose()?;
        let (mut values, mut weights) = (zeroed(op.columns)?, zeroed(op.columns)?);
        for token in 0..op.rows() / op.lens[0] {
            let (mut place, mut has_angles) = (op.place(token * op.lens[0]), false);
            for head in 0..op.lens[0] {
                place[0] = head;
                let (owner, row) = match (&ids, op.kind) {
                    (Some(ids), Kind::Scatter(table)) => match ids.grid.index(ids.operand.row(place)) {
                        Some(id) if id < table.rows => (id, id * table.row_stride),
                        _ => continue,
                    },
                    _ => (token, 0),
                };
                if !is_own(owner) {
                    continue;
                }
                operands.input(0).read(place, 0, &mut values);
                if let Some(norm) = norm {
                    let scale = norm_scale(NormKind::Rms, norm.epsilon, &values);
                    match &operands.inputs[WEIGHT] {
                        Some(weight) => weight.read(place, 0, &mut weights),
                        None => weights.fill(1.0),
                    }
                    join(&mut values, &weights, |x, weight| x * scale * weight);
                }
                if let Some(angles) = &mut angles {
                    if !std::mem::replace(&mut has_angles, true) {
                        angles.find(simd, &operands, place);
                    }
                    angles.rotate(simd, &mut values);
                }
                // SAFETY: validation leaves the output's rows apart, and no other task has this owner.
                unsafe { self.write(&operands.y, place, row, &values, turn) }?;
            }
        }
        Ok(())
    }

    /// Writes a head `row` elements on from its place.
    ///
    /// # Safety
    /// No other thread may use that part of the output meanwhile.
    unsafe fn write(&self, y: &Rows, place: [usize; AXES], row: usize, values: &[f32], turn: &Turn) -> Result<()> {
        let row = y.operand.row(place) + row;
        let Some(format) = self.joined.format else {
            // SAFETY: the caller's promise.
            unsafe { y.grid.write(row, 0, values) };
            return Ok(());
        };
        let start = (y.operand.offset + row) * y.operand.dtype.size();
        // SAFETY: as above.
        let bytes = unsafe { y.buffer.slice_mut(start..start + format.row_bytes(values.len())?, turn) };
        Ok(Matrix::quantize_row(format, values, bytes)?)
    }
}
