//! The layout of weights on a GPU, and the portable kernels that write, invert and decode it.

pub(crate) mod decode;
pub(crate) mod exact;
mod expand;
pub(crate) mod gather;
pub(crate) mod grid;
mod header;
mod layout;
pub(crate) mod lookup;
mod pack;
pub(crate) mod rows;
mod sources;
mod unpack;

pub(crate) use header::{Field, Stream};
pub(crate) use layout::QUARTER;
pub use layout::{CHUNK, Layout, Order, STRIP};
pub use lookup::Lookup;

use crate::arguments::Argument;
use crate::compile::slice;
use crate::{Launch, Shape, Target};
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::{LookupOp, WeightView};
use lookup::Selection;
use rows::Rows;

/// In a block that unpacks or looks up.
const THREADS: u32 = 128;

/// The portable backends allow no more blocks along an axis, so blocks loop over their work.
const MAX_BLOCKS: usize = 65535;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Pack(Layout),
    Unpack(Layout),
    Lookup(Lookup),
    Expand(Lookup),
}

impl Kernel {
    pub(crate) fn shape(&self) -> Shape {
        let (shape, buffers) = match self {
            Kernel::Pack(layout) => (layout.packing_shape(), 3),
            Kernel::Unpack(_) => (Shape::new("kukri_unpack", THREADS, 1), 3),
            Kernel::Lookup(_) => (Shape::new("kukri_lookup", THREADS, 1), 5),
            Kernel::Expand(_) => (Shape::new("kukri_expand", THREADS, 1), 4),
        };
        Shape { buffers, ..shape }
    }

    pub(crate) fn define(&self, b: &mut KernelBuilder, target: Target) {
        match *self {
            Kernel::Pack(layout) => {
                let (file, mut tiles, mut reach, rows) = (slice(b), slice(b), slice(b), Rows::declare(b));
                pack::pack::expand(&b.scope, &file, &mut tiles, &mut reach, &rows, layout, target);
            }
            Kernel::Unpack(layout) => {
                let (tiles, table, mut file, rows) = (slice(b), slice(b), slice(b), Rows::declare(b));
                unpack::unpack::expand(&b.scope, &tiles, &table, &mut file, &rows, layout);
            }
            Kernel::Lookup(kernel) if kernel.y == DType::F32 => define_lookup::<u32>(b, kernel, target),
            Kernel::Lookup(kernel) => define_lookup::<u16>(b, kernel, target),
            Kernel::Expand(kernel) => {
                let (weights, codebook, ids, mut y) = (slice(b), slice(b), slice(b), slice(b));
                let selection = Selection::declare(b);
                expand::expand::expand(&b.scope, &weights, &codebook, &ids, &mut y, &selection, kernel, target);
            }
        }
    }

    fn launch(self, blocks: usize, shared_bytes: u32, arguments: &impl Argument) -> Launch {
        Launch::new(crate::Kernel::Packed(self), blocks.clamp(1, MAX_BLOCKS) as u32, shared_bytes, arguments)
    }
}

fn define_lookup<Y: Int>(b: &mut KernelBuilder, kernel: Lookup, target: Target) {
    let (weights, codebook, ids, order, mut y) = (slice(b), slice(b), slice(b), slice(b), slice(b));
    let selection = Selection::declare(b);
    lookup::lookup::expand::<Y>(&b.scope, &weights, &codebook, &ids, &order, &mut y, &selection, kernel, target);
}

/// Packs raw `rows`. Buffers: the words that hold them, the tiles, and a word that is raised to their reach.
/// On CUDA the next word is raised too; see [`crate::linear::Gain::packed`].
///
/// They may be a run of each matrix's `all_rows`, from the start of a strip; the tiles then start at that strip's first.
pub fn pack(rows: &WeightView, all_rows: usize) -> Launch {
    let layout = Layout::new(rows.format());
    let runs = rows.columns().div_ceil((CHUNK * layout.packing_warps()) as usize);
    let blocks = rows.matrices() * rows.rows().div_ceil(STRIP as usize) * runs;
    Kernel::Pack(layout).launch(blocks, layout.packing_bytes(), &run_of(rows, all_rows))
}

/// The inverse, for contiguous `rows`. Buffers: the tiles, [`Layout::unpack_table`], the rows rounded up to whole words.
pub fn unpack(rows: &WeightView, all_rows: usize) -> Launch {
    let blocks = rows.byte_span().len().div_ceil(4 * THREADS as usize);
    Kernel::Unpack(Layout::new(rows.format())).launch(blocks, 0, &run_of(rows, all_rows))
}

/// Buffers: the tiles or the words that hold raw rows, [`Layout::codebook`], the ids, the order of the columns, and Y.
pub fn lookup(op: &LookupOp, ordered: bool) -> Launch {
    lookup_at(op, ordered, 0)
}

/// The same where the last buffer is the whole one that Y is a view of.
pub fn lookup_within(op: &LookupOp, ordered: bool) -> Launch {
    lookup_at(op, ordered, op.y.offset as u32)
}

fn lookup_at(op: &LookupOp, ordered: bool, first: u32) -> Launch {
    let (layout, raw) = (Layout::new(op.weight.format()), op.weight.raw_offset().is_some());
    let blocks = (op.y.rows * op.y.columns.div_ceil(CHUNK as usize)).div_ceil(lookup::UNITS as usize);
    let kernel = Kernel::Lookup(Lookup { layout, raw, y: op.y.dtype });
    kernel.launch(blocks, 0, &Selection { first, ..Selection::new(op, ordered) })
}

/// The same, faster, where the rows are several, of halves in their own order. Y starts on a word, and is the fourth buffer.
pub fn expand(op: &LookupOp) -> Option<Launch> {
    let (layout, raw, y) = (Layout::new(op.weight.format()), op.weight.raw_offset().is_some(), op.y);
    let has_pairs = y.dtype != DType::F32 && y.columns.is_multiple_of(2) && layout.order() != Order::Interleaved;
    let blocks = y.rows.div_ceil(lookup::UNITS as usize) * y.columns.div_ceil(CHUNK as usize);
    let has_header = raw && layout.description().row_header_bytes > 0;
    let (kernel, is_many) = (Lookup { layout, raw, y: y.dtype }, y.rows.min(op.weight.row_count()) > 1);
    (has_pairs && is_many && !has_header)
        .then(|| Kernel::Expand(kernel).launch(blocks, kernel.expanding_bytes(), &Selection::new(op, false)))
}

fn run_of(rows: &WeightView, all_rows: usize) -> Rows {
    Rows { all_strips: all_rows.div_ceil(STRIP as usize) as u32, ..Rows::new(rows) }
}
