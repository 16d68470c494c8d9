//! From validated attention and its plan to launches.

use super::halves::LINE_BYTES;
use super::merge::Combine;
use super::output::partial_bytes;
use super::plan::{Plan, Problem, Tile};
use super::survey::{self, summary_bytes};
use super::variant::{Mask, Operand, Route, Variant};
use super::{Arguments, Kernel, Rows};
use crate::{Launch, TensorMap};
use kukri_formats::DType;
use kukri_ops::{Alibi, AttentionOp};
use std::f32::consts::LOG2_E;

/// Where the buffers behind attention's views start on the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Addresses {
    pub q: u64,
    pub k: u64,
    pub v: u64,
    pub mask: u64,
    pub sinks: u64,
    pub key_lengths: u64,
    pub query_lengths: u64,
    pub y: u64,
}

/// Attention with at least one output, on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    op: AttentionOp,
    addresses: Addresses,
    pub problem: Problem,
}

/// Where a mask's summaries lie.
struct Summaries {
    rows: Rows,
    /// In each row, and the logarithm of the tiles of keys that each stands for.
    count: u32,
    span_shift: u32,
}

impl Call {
    pub fn new(op: AttentionOp, addresses: Addresses) -> Call {
        let variant = Variant {
            q: operand(addresses.q, op.q, op.key_size),
            k: operand(addresses.k, op.k, op.key_size),
            v: operand(addresses.v, op.v, op.value_size),
            y: Some(operand(addresses.y, op.y, op.value_size)),
            mask: op.mask.filter(|_| op.keys > 0).map(|mask| Mask { dtype: mask.dtype(), is_coarse: false }),
            sloped_distance: matches!(op.options.alibi, Some(Alibi::Distance(_))),
            sloped_mask: matches!(op.options.alibi, Some(Alibi::Mask(_))),
            capped: op.options.soft_cap.is_some(),
        };
        let is_mappable = |rows: kukri_ops::Rows| {
            rows.strides.iter().all(|&stride| (stride as u64) < TensorMap::MAX_STRIDE)
                && (op.keys == 1 || rows.strides[2] > 0)
        };
        let keys = op.keys.min(op.reach().iter().sum::<usize>() + 1);
        let problem = Problem {
            variant,
            caches: (op.batch * op.kv_heads) as u32,
            group: op.group() as u32,
            queries: op.queries as u32,
            keys: keys as u32,
            likely_keys: op.key_lengths.map_or(keys, |_| op.options.likely_keys.min(keys)) as u32,
            mappable: op.keys > 0 && is_mappable(op.k) && is_mappable(op.v),
        };
        Call { op, addresses, problem }
    }

    /// The scratch that [`Call::launches`] needs. What it holds beforehand does not matter.
    pub fn scratch_bytes(&self, plan: &Plan) -> usize {
        self.partial_bytes(plan) + self.summary_bytes(plan)
    }

    /// What [`Call::survey`] writes.
    pub fn summary_bytes(&self, plan: &Plan) -> usize {
        self.op.batch * self.summaries(plan, 0).rows.entry_stride as usize
    }

    /// The scratch that [`Call::after_survey`] needs.
    pub fn partial_bytes(&self, plan: &Plan) -> usize {
        self.op.batch * self.partials(plan, 0).entry_stride as usize
    }

    /// Those of [`Call::launches`], in order.
    pub fn kernels(&self, plan: &Plan) -> impl Iterator<Item = crate::Kernel> + use<> {
        self.survey_kernel(plan).into_iter().chain(self.steps(plan)).map(crate::Kernel::Attention)
    }

    fn survey_kernel(&self, plan: &Plan) -> Option<Kernel> {
        self.problem.variant.mask.map(|mask| Kernel::Survey(mask.dtype, plan.tile.keys()))
    }

    fn steps(&self, plan: &Plan) -> impl Iterator<Item = Kernel> + use<> {
        let (variant, is_merged) = (self.problem.variant, plan.is_merged());
        let mask = variant.mask.map(|mask| Mask { is_coarse: self.summaries(plan, 0).span_shift > 0, ..mask });
        let own = Variant { mask, y: variant.y.filter(|_| is_merged), ..variant };
        let main = match plan.tile {
            Tile::Warps(tile) => Kernel::Warps(tile, own),
            Tile::Hopper(tile) => Kernel::Hopper(tile, own),
        };
        let combine = variant
            .y
            .filter(|_| !is_merged)
            .map(|y| Kernel::Combine(Combine::new(y, plan.splits, self.problem.rows())));
        [main].into_iter().chain(combine)
    }

    pub fn launches(&self, plan: &Plan, scratch: u64) -> impl Iterator<Item = Launch> {
        let summaries = scratch + self.partial_bytes(plan) as u64;
        self.survey(plan, summaries).into_iter().chain(self.after_survey(plan, scratch, summaries))
    }

    /// If there is a mask, the launch that sums it up at that address. Calls that have the same can share its result.
    pub fn survey(&self, plan: &Plan, summaries: u64) -> Option<Launch> {
        let (kernel, summaries) =
            (crate::Kernel::Attention(self.survey_kernel(plan)?), self.summaries(plan, summaries));
        let [q, k, v, y, sinks] = Default::default();
        let arguments = Arguments { q, k, v, y, sinks, ..self.arguments(plan, 0, &summaries) };
        let rows = arguments.batch * self.surveyed_heads() * arguments.row_tiles;
        Some(Launch::new(kernel, rows * summaries.count.div_ceil(survey::THREADS / 32), 0, &arguments))
    }

    /// The other launches.
    pub fn after_survey(&self, plan: &Plan, scratch: u64, summaries: u64) -> impl Iterator<Item = Launch> {
        let (problem, arguments) = (&self.problem, self.arguments(plan, scratch, &self.summaries(plan, summaries)));
        self.steps(plan).map(move |kernel| {
            let launch =
                |blocks, shared_bytes| Launch::new(crate::Kernel::Attention(kernel), blocks, shared_bytes, &arguments);
            match kernel {
                Kernel::Survey(..) => unreachable!("it is no step"),
                Kernel::Warps(tile, variant) => {
                    launch(arguments.items, tile.shared_bytes(variant).max(plan.reserved_bytes))
                }
                Kernel::Hopper(tile, variant) => {
                    let map = |(rows, operand)| self.map(rows, operand, tile.keys, arguments.q.address);
                    let tensor_maps = [(arguments.k, variant.k), (arguments.v, variant.v)].map(map).into();
                    Launch {
                        tensor_maps,
                        ..launch(
                            plan.blocks.map_or(arguments.items, |most| most.min(arguments.items)),
                            tile.shared_bytes(variant),
                        )
                    }
                }
                Kernel::Combine(Combine { merge, warps, .. }) => {
                    launch((problem.rows() * merge.parts()).div_ceil(warps), 0)
                }
            }
        })
    }

    /// A cache that is decoded reads no map, but the kernel still takes one: of one line at an aligned `spare` address.
    fn map(&self, rows: Rows, operand: Operand, keys: u32, spare: u64) -> TensorMap {
        let (op, line) = (&self.op, u64::from(LINE_BYTES));
        if operand.route() != Route::Copied {
            return TensorMap::new(spare / 16 * 16, line, &[(1, line, 1)]);
        }
        // An axis of one place, or of one that is repeated, has no stride of its own.
        let axis = |len: usize, stride: u64, in_box| (if stride == 0 { 1 } else { len as u64 }, stride.max(16), in_box);
        let axes = [
            axis(op.keys, rows.row_stride, keys),
            axis(op.kv_heads, rows.head_stride, 1),
            axis(op.kv_batch, rows.entry_stride, 1),
        ];
        TensorMap::new(rows.address, operand.row_bytes().into(), &axes)
    }

    fn partials(&self, plan: &Plan, address: u64) -> Rows {
        let step = if plan.is_merged() { 0 } else { partial_bytes(self.op.value_size as u32).into() };
        let row_stride = step * u64::from(plan.splits);
        let head_stride = row_stride * self.op.queries as u64;
        Rows { address, entry_stride: head_stride * self.op.heads as u64, head_stride, row_stride, step }
    }

    fn surveyed_heads(&self) -> u32 {
        if self.op.mask.is_some_and(|mask| mask.strides[1] > 0) { self.op.kv_heads as u32 } else { 1 }
    }

    fn summaries(&self, plan: &Plan, address: u64) -> Summaries {
        let (keys, heads, batch) = (plan.tile.keys(), u64::from(self.surveyed_heads()), self.op.batch as u64);
        let (tiles, row_tiles) = ((self.op.keys as u32).div_ceil(keys), u64::from(self.problem.row_tiles(plan.tile)));
        let step = if self.op.mask.is_some() { summary_bytes(keys).into() } else { 0 };
        let most = u64::from(plan.summary_bytes) / (batch * heads * row_tiles * step).max(1);
        let span = tiles.div_ceil(most.max(1) as u32).next_power_of_two();
        let count = tiles.div_ceil(span);
        let row_stride = step * u64::from(count);
        let head_bytes = row_stride * row_tiles;
        let (entry_stride, head_stride) = (head_bytes * heads, if heads > 1 { head_bytes } else { 0 });
        Summaries {
            rows: Rows { address, entry_stride, head_stride, row_stride, step },
            count,
            span_shift: span.ilog2(),
        }
    }

    fn arguments(&self, plan: &Plan, scratch: u64, summaries: &Summaries) -> Arguments {
        let (op, addresses, problem) = (&self.op, &self.addresses, &self.problem);
        let optional = |buffer, rows: Option<_>| rows.map(|rows| placed(buffer, rows)).unwrap_or_default();
        let ([before, after], partials) = (op.reach().map(|keys| keys as u32), self.partials(plan, scratch));
        let (scale, cap) = (op.scale() / problem.variant.k.gain(), op.options.soft_cap);
        let sink_type = op.sinks.and_then(|sinks| DType::ALL.iter().position(|&dtype| dtype == sinks.dtype()));
        let (readers, row_tiles) = (problem.caches * plan.splits, problem.row_tiles(plan.tile));
        Arguments {
            q: placed(addresses.q, op.q),
            k: placed(addresses.k, op.k),
            v: placed(addresses.v, op.v),
            y: placed(addresses.y, op.y),
            mask: optional(addresses.mask, op.mask),
            sinks: optional(addresses.sinks, op.sinks),
            key_lengths: optional(addresses.key_lengths, op.key_lengths),
            query_lengths: optional(addresses.query_lengths, op.query_lengths),
            summaries: summaries.rows,
            partials,
            sink_type: sink_type.unwrap_or(0) as u32,
            batch: op.batch as u32,
            sharers: ((op.batch / op.kv_batch) as u32).into(),
            kv_heads: (op.kv_heads as u32).into(),
            group: problem.group.into(),
            queries: problem.queries.into(),
            keys: op.keys as u32,
            before,
            after,
            factor: cap.map_or(scale * LOG2_E, |cap| scale / cap),
            cap: cap.unwrap_or(0.0) * LOG2_E,
            value_factor: problem.variant.v.gain().recip(),
            whole_heads: 1 << op.heads.ilog2(),
            slope_step: op.options.alibi.map_or(0.0, |alibi| alibi.slope_step(op.heads) as f32),
            items: readers * row_tiles,
            tile_rows: plan.tile.rows(),
            prefetched_tiles: plan.prefetched_tiles,
            span_shift: summaries.span_shift,
            row_tiles,
            splits: plan.splits.into(),
            walks: (plan.splits * plan.tile.teams()).into(),
            sections: readers.div_ceil(plan.section),
            section_items: (plan.section * row_tiles).into(),
            section: plan.section.into(),
            last_section: ((readers - 1) % plan.section + 1).into(),
        }
    }
}

fn placed(buffer: u64, rows: kukri_ops::Rows) -> Rows {
    let [entry_stride, head_stride, row_stride] = rows.strides.map(|stride| stride as u64);
    Rows { address: buffer + rows.offset as u64, entry_stride, head_stride, row_stride, step: rows.step as u64 }
}

pub(crate) fn operand(buffer: u64, rows: kukri_ops::Rows, size: usize) -> Operand {
    let unaligned = Operand { format: rows.format, size: size as u32, aligned: false };
    let mut places = rows.strides.into_iter().chain([buffer as usize + rows.offset]);
    let has_no_gaps = unaligned.dense().is_some_and(|dtype| dtype.size() == rows.step);
    Operand { aligned: has_no_gaps && places.all(|place| place.is_multiple_of(16)), ..unaligned }
}
