//! From an operation to its launches.

use super::output::{HEADER_CELLS, Merge, Shape};
use super::plan::Plan;
use super::source::CHUNK;
use super::{Arguments, Kernel, Place, Variant};
use crate::arguments::List;
use crate::attention::{Addresses, Call, Operand, operand};
use crate::divisor::Divisor;
use crate::portable::values::CELL_BYTES;
use crate::portable::{self, Gpu, Knobs, Program};
use kukri_formats::DType;
use kukri_ops::{Alibi, AttentionOp, Rows};

/// Up to this many splits are merged by one thread, and more by a plane's worth.
const LANE_SPLITS: u32 = 4;

/// For attention with at least one output. An operand that is absent has any other's address.
pub fn program(op: &AttentionOp, addresses: Addresses, gpu: Gpu, knobs: &Knobs) -> Program {
    let problem = Call::new(*op, addresses).problem;
    let plan = Plan::new(&problem, variant(op, &addresses), gpu, knobs);
    let (rows, cells) = (op.batch * op.heads * op.queries, op.value_size / 4);
    let shape = Shape {
        y: place(Some(op.y), op.value_size),
        sinks: place(op.sinks, 1),
        sink_type: DType::ALL.iter().position(|&it| op.sinks.is_some_and(|sinks| sinks.dtype() == it)).unwrap_or(0)
            as u32,
        rows: rows as u32,
        heads: Divisor::new(op.heads),
        queries: Divisor::new(op.queries),
        cells: Divisor::new(cells),
        splits: plan.splits.into(),
    };
    let AttentionOp { key_size, value_size, options, .. } = *op;
    let [before, after] = op.reach().map(|keys| keys as u32);
    let arguments = Arguments {
        key_lengths: place(op.key_lengths, 1),
        query_lengths: place(op.query_lengths, 1),
        sharers: Divisor::new(op.batch / op.kv_batch),
        kv_heads: Divisor::new(op.kv_heads),
        group: problem.group.into(),
        row_tiles: plan.row_tiles(&problem).into(),
        tile_rows: plan.rows,
        walker_shift: plan.walkers.ilog2(),
        keys: op.keys as u32,
        before,
        after,
        factor: op.scale() / options.soft_cap.unwrap_or(1.0),
        cap: options.soft_cap.unwrap_or(0.0),
        whole_heads: 1 << op.heads.ilog2(),
        slope_step: options.alibi.map_or(0.0, |alibi| (alibi.slope_step(op.heads) * std::f64::consts::LN_2) as f32),
        slopes_distance: matches!(options.alibi, Some(Alibi::Distance(_))).into(),
        slopes_mask: matches!(options.alibi, Some(Alibi::Mask(_))).into(),
    };
    let sources = [(Some(op.q), key_size), (Some(op.k), key_size), (Some(op.v), value_size), (op.mask, op.keys)];
    let sources = List(sources.map(|(rows, columns)| place(rows, columns)));

    let mut program = Program::default();
    let slots = if plan.splits > 1 { rows * plan.splits as usize } else { 0 };
    let partials = program.reserve(slots * (HEADER_CELLS as usize + cells) * CELL_BYTES as usize);
    let Addresses { q, k, v, mask, sinks, key_lengths, query_lengths, y } = addresses;
    let outputs = [y, y, sinks, partials];
    let kernel = portable::Kernel::Attention(Kernel { tile: plan.tile, variant: plan.variant });
    let launch = kernel.launch(plan.blocks(&problem) as usize, &(sources, (arguments, shape)));
    program.push(launch, [&[q, k, v, mask, key_lengths, query_lengths][..], &outputs].concat());
    if plan.splits > 1 {
        let lanes = if plan.splits > LANE_SPLITS { Gpu::LEAST.least_plane } else { 1 };
        let blocks = (rows * cells * lanes as usize).div_ceil(Merge::THREADS as usize);
        program.push(portable::Kernel::Merge(Merge { y: plan.variant.y, lanes }).launch(blocks, &shape), outputs);
    }
    program
}

fn variant(op: &AttentionOp, addresses: &Addresses) -> Variant {
    // Only f32 is stored a cell at a time, and a mask's last chunk must be whole to be loaded so.
    let (y, has_whole_chunks) = (operand(addresses.y, op.y, 0), op.keys.is_multiple_of(CHUNK as usize));
    let mask = op.mask.map(|mask| operand(addresses.mask, mask, 0));
    Variant {
        q: operand(addresses.q, op.q, op.key_size),
        k: operand(addresses.k, op.k, op.key_size),
        v: operand(addresses.v, op.v, op.value_size),
        y: Operand { aligned: y.aligned && op.y.dtype() == DType::F32, ..y },
        mask: mask.map(|mask| Operand { aligned: mask.aligned && has_whole_chunks, ..mask }),
        is_bent: op.options.soft_cap.is_some() || op.options.alibi.is_some(),
    }
}

fn place(rows: Option<Rows>, columns: usize) -> Place {
    rows.map_or(Place::default(), |Rows { offset, strides, step, .. }| {
        let [entry_stride, head_stride, row_stride] = strides.map(|stride| stride as u32);
        let [columns, offset, step] = [columns, offset, step].map(|number| number as u32);
        Place { columns, offset, entry_stride, head_stride, row_stride, step }
    })
}
