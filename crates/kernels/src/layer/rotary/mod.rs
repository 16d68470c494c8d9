//! All that happens to Q, K and V between their products and attention, in one launch and with the same bits.
//!
//! Each of the three is a [`Chain`], and has blocks of its own. Their threads take RoPE's units. For a norm they also
//! read their heads as the norm's own kernel would, so that its sums have the same order. That takes planes of 32 or more.

mod chain;
mod kernel;

pub use chain::{Chain, Joined, Scatter};

use super::operands::{self, Form, Frame, Place};
use super::share::{PLANE, Pattern};
use super::{BUFFERS, rope};
use crate::arguments::{Argument, arguments};
use crate::quantize::{encode::BLOCK, levels};
use crate::target::memory::Count;
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_formats::{DType, Format};
use kukri_ops::layer::{Kind, Pairing, Ramp, Rotation, Table};

/// The most in a launch.
pub const CHAINS: usize = 3;
pub(super) const THREADS: u32 = 128;
/// The input after RoPE's own.
pub const WEIGHT: usize = rope::FACTORS + 1;
/// From one block of values to the next in shared memory. Odd, so that their threads' banks differ.
const PITCH: u32 = BLOCK as u32 + 1;

/// With it every unit is copied.
const NO_ROTATION: Rotation = Rotation {
    pairing: Pairing::Adjacent,
    sections: None,
    offset: 0,
    pairs: 0,
    ratio: 1.0,
    ramp: Ramp { start: 0.0, slope: 0.0, first: 0, len: 0 },
    magnitude: 1.0,
    coordinate_stride: 0,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel([Option<Part>; CHAINS]);

/// The code for one chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Part {
    rope: rope::Kernel,
    /// Where RoPE takes place, the type that it rounds to.
    turned: Option<DType>,
    norm: Option<Norm>,
    scatters: bool,
    blocks: Option<Blocks>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Norm {
    pattern: Pattern,
    x: Form,
    weight: Option<Form>,
    y: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Blocks {
    format: Format,
    /// The whole ones among a group's values.
    count: u32,
}

arguments! {
    pub struct Settings {
        pub first_block: u32,
        pub blocks: u32,
        pub columns: u32,
        pub per_column: f32,
        pub epsilon: f32,
        /// They are in the buffer that other kernels have for scratch.
        pub ids: Place,
        pub table_rows: u32,
        pub table_stride: Count,
    }
}

type Arguments = (Settings, rope::Arguments);

impl Part {
    fn weight(self) -> Option<Form> {
        self.norm?.weight
    }

    fn shared_bytes(self) -> u32 {
        let tile = |blocks: Blocks| THREADS / self.rope.units.lanes * blocks.count * PITCH * size_of::<f32>() as u32;
        self.blocks.map_or(0, |blocks| tile(blocks) + levels::TABLE_BYTES)
    }
}

impl Kernel {
    pub(super) fn define(self, builder: &mut KernelBuilder, target: Target) {
        let declared = self.0.map(|part| (part, operands::declare(builder), Arguments::declare(builder)));
        for (part, (operands, mut y), (settings, rope)) in declared {
            if let Some(part) = part {
                kernel::chain::expand(&builder.scope, &operands, &mut y, &settings, &rope, part, target);
            }
        }
    }
}

/// A launch that does the work of up to three chains, and its buffers; or None if they do not suit it.
///
/// Each has at least one value. No chain writes what another uses, or what an earlier step of its own reads.
pub fn launch(chains: &[Chain]) -> Option<(Launch, Vec<u64>)> {
    let mut first_block = 0;
    let mut planned = |chain: &Chain| {
        let joined = chain.joined()?;
        let (part, arguments @ (_, (settings, _))) = plan(&joined, first_block)?;
        first_block += settings.blocks;
        let [x, positions, factors, weight, y] = joined.call.addresses;
        let buffers: [u64; BUFFERS] = [x, positions, factors, weight, joined.ids.map_or(x, |(_, address)| address), y];
        Some((part, arguments, buffers))
    };
    let all: Vec<_> =
        chains.iter().map(&mut planned).collect::<Option<_>>().filter(|_| (1..=CHAINS).contains(&chains.len()))?;
    let kernel = Kernel(std::array::from_fn(|index| Some(all.get(index)?.0)));
    let [a, b, c] = std::array::from_fn(|index| all[index % all.len()].1);
    let shared_bytes = all.iter().map(|(part, ..)| part.shared_bytes()).sum();
    let launch =
        Launch::new(crate::Kernel::Layer(super::Kernel::Rotary(kernel)), first_block, shared_bytes, &(a, (b, c)));
    Some((launch, all.iter().cycle().take(CHAINS).flat_map(|(.., buffers)| *buffers).collect()))
}

fn plan(joined: &Joined, first_block: u32) -> Option<(Part, (Frame, Arguments))> {
    let Joined { call, rotation, turned, norm, ids, format } = joined;
    let (op, columns) = (&call.op, call.op.columns as u32);
    let heads = if ids.is_some_and(|(ids, _)| ids.strides[0] != 0) { 1 } else { rope::heads_at_once(op) };
    let least_lanes = if format.is_some() { PLANE } else { norm.as_ref().map_or(1, |norm| norm.pattern.lanes) };
    let (rope, deal, rope_arguments) = rope::plan(call, &rotation.unwrap_or(NO_ROTATION), heads, least_lanes);

    // A group's values are whole blocks if they are a whole head, or if they are neighbours.
    let window =
        if deal.segments.value == 1 { Some(columns) } else { rotation.is_none().then_some(PLANE * rope.pieces.len) };
    let blocks = match *format {
        Some(format) => {
            Some(Blocks { format, count: window.filter(|_| columns.is_multiple_of(BLOCK as u32))? / BLOCK as u32 })
        }
        None => None,
    };
    let part = Part {
        rope,
        turned: rotation.and(Some(*turned)),
        norm: norm.as_ref().map(|&chain::Norm { pattern, y, .. }| Norm {
            pattern,
            x: call.own_form(0, pattern),
            weight: call.form(WEIGHT, rope.pieces),
            y,
        }),
        scatters: ids.is_some(),
        blocks,
    };
    let table = if let Kind::Scatter(table) = op.kind { table } else { Table { rows: 0, row_stride: 0 } };
    let settings = Settings {
        first_block,
        blocks: deal.blocks(rope.units, THREADS),
        columns,
        per_column: (columns as f32).recip(),
        epsilon: norm.as_ref().map_or(0.0, |norm| norm.epsilon),
        ids: ids.map(|(ids, _)| ids.into()).unwrap_or_default(),
        table_rows: table.rows as u32,
        table_stride: (table.row_stride * op.y.dtype.size()).into(),
    };
    Some((part, (call.frame(deal), (settings, rope_arguments))))
}
