//! The launches of products of the same tokens.

use super::finish::{Epilogue, views};
use super::inline::Inline;
use super::kernel::{Deal, Extent, Kernel, Part};
use super::plan::{Problem, Tile};
use super::route::{self, Jobs, MOST_EXPERTS};
use super::stage::{RUN, Staging, Tokens};
use crate::arguments::{Argument, Scalars};
use crate::divisor::Divisor;
use crate::linear::{MAX_MEMBERS, Prologue};
use crate::packed::{self, CHUNK, Layout, STRIP};
use crate::portable::values::CELL_BYTES;
use crate::portable::{self, Gpu, Knobs, Program, splice};
use crate::{Launch, compile};
use kukri_formats::DType;
use kukri_ops::{LinearOp, WeightView};

/// Raw blocks are packed in runs of rows of about this size.
const PACKED_BYTES: usize = 64 << 20;
/// With no more tokens than this, each has a large block to itself.
const FEW_SLOTS: usize = 128;

/// The addresses of a weight's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Weights {
    /// Or raw blocks.
    pub tiles: u64,
    /// [`Layout::codebook`].
    pub codebook: u64,
    /// The word that [`packed::pack`] raised.
    pub reach: u64,
    /// Each stored column's own.
    pub columns: Option<u64>,
}

/// An operand that the op lacks may have the address of any other.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub op: LinearOp,
    pub weights: Weights,
    pub bias: u64,
    pub residual: u64,
    pub y: u64,
}

/// Several members are plain products of one view of `x`.
#[derive(Clone, Debug)]
pub struct Call {
    pub members: Vec<Member>,
    pub x: u64,
    pub ids: u64,
    pub prologue: Prologue,
    pub other: u64,
    /// Where a norm's weight starts in `other`.
    pub other_byte: usize,
    pub epsilon: f32,
}

/// What has been queued before the product itself.
struct Prepared {
    tile: Tile,
    deal: Deal,
    is_listed: bool,
    inline: Option<(Inline, Prologue)>,
    /// The runs, the records and the table of jobs.
    buffers: [u64; 3],
}

impl Member {
    fn layout(&self) -> Layout {
        Layout::new(self.op.weight.format())
    }

    fn is_raw(&self) -> bool {
        self.op.weight.raw_offset().is_some()
    }

    /// Whether both can read one staging.
    fn joins(&self, other: &Member) -> bool {
        let staging = |it: &Member| (it.layout().order(), it.weights.columns, it.op.options.precision);
        staging(self) == staging(other) && !self.is_raw() && !other.is_raw()
    }
}

impl Call {
    pub fn program(&self, gpu: Gpu, knobs: &Knobs) -> Program {
        let mut program = Program::default();
        for members in self.members.chunk_by(Member::joins) {
            let prepared = self.prepare(members, gpu, knobs, &mut program);
            match members {
                [member] if member.is_raw() => prepared.multiply_raw(member, &mut program),
                _ => prepared.multiply(members, 0, members[0].op.n(), &mut program),
            }
        }
        program
    }

    fn prepare(&self, members: &[Member], gpu: Gpu, knobs: &Knobs, program: &mut Program) -> Prepared {
        let (first, op) = (&members[0], as_packed(&members[0].op));
        let (slots, experts) = (op.products() * op.m(), op.weight.matrices());
        // A token seldom names an expert twice, and with few choices so do they all.
        let is_sorted =
            op.ids_offset.is_some() && op.batch[0].len > 1 && 2 * slots > experts && experts <= MOST_EXPERTS;
        let matrices = if is_sorted { experts.min(slots) } else { op.batch[0].len * op.batch[1].len };
        // Experts differ in popularity, so their tiles have room for more than the mean.
        let tokens = if is_sorted { (3 * slots).div_ceil(2 * experts).min(slots) } else { slots / matrices };
        let layouts = Vec::from_iter(members.iter().map(Member::layout));
        let rows = members.iter().map(|member| member.op.n()).sum();
        let (pairs, precision) = (self.pairs(first), op.options.precision);
        let has_pairs = pairs.is_some();
        let problem = Problem { layouts: &layouts, rows, k: op.k(), tokens, matrices, precision, has_pairs };
        let tile = problem.plan(gpu, knobs);

        let (chunks, tile_tokens) = (op.k().div_ceil(CHUNK as usize), tile.tokens as usize);
        let matrix_jobs = tokens.div_ceil(tile_tokens);
        let jobs = if is_sorted { slots.min(experts + 1 + slots / tile_tokens) } else { matrices * matrix_jobs };
        let deal = Deal {
            slots: slots as u32,
            chunks: chunks as u32,
            jobs: Divisor::new(jobs),
            is_sorted: is_sorted.into(),
            matrix_slots: tokens as u32,
            matrix_jobs: Divisor::new(matrix_jobs),
        };
        if tile.is_inline() {
            let (inline, buffers) = (pairs.map(|pairs| (pairs, self.prologue)), [self.x, self.other, self.x]);
            return Prepared { tile, deal, is_listed: false, inline, buffers };
        }

        let values = chunks * CHUNK as usize * slots + tile_tokens * RUN as usize;
        let runs = program.reserve(values * tile.staged().size());
        let records = program.reserve(slots * CELL_BYTES as usize);
        let (batch, mut choices, mut table) = (route::batch(&op), records, records);
        if is_sorted {
            (choices, table) =
                (program.reserve(slots * size_of::<u32>()), program.reserve(jobs * size_of::<[u32; 2]>()));
            let arguments = (batch, Jobs { tokens: tile.tokens, most: jobs as u32 });
            program.push(portable::Kernel::Route.launch(1, &arguments), [self.ids, choices, table]);
        }

        let staging = Staging {
            from: op.x.dtype,
            to: tile.staged(),
            order: first.layout().order(),
            is_permuted: first.weights.columns.is_some(),
            prologue: self.prologue,
            threads: if slots <= FEW_SLOTS && op.k() > 2048 { 1024 } else { 256 },
        };
        let source = Tokens {
            first: op.x.offset as u32,
            column_stride: op.x.column_stride as u32,
            k: op.k() as u32,
            first_weight: if let Prologue::Norm(dtype) = self.prologue { self.other_byte / dtype.size() } else { 0 }
                as u32,
            is_sorted: is_sorted.into(),
            epsilon: self.epsilon,
        };
        let buffers = [self.x, self.other, first.weights.columns.unwrap_or(self.x), self.ids, choices, runs, records];
        program.push(portable::Kernel::Stage(staging).launch(slots, &(batch, source)), buffers);

        Prepared { tile, deal, is_listed: !op.is_plain(), inline: None, buffers: [runs, records, table] }
    }

    /// See [`Problem::has_pairs`].
    fn pairs(&self, Member { op, weights, .. }: &Member) -> Option<Inline> {
        let (other_type, other_byte, other_stride) = match self.prologue {
            Prologue::Norm(dtype) => (dtype, self.other_byte, 0),
            _ => (op.x.dtype, op.x.offset * size_of::<f32>(), op.x.row_stride),
        };
        let places = [op.x.offset, op.x.row_stride, other_byte / size_of::<f32>(), other_stride, op.k()];
        let [first, stride, other_first, other_stride, pairs] = places.map(|place| (place / 2) as u32);
        let are_floats = [op.x.dtype, other_type] == [DType::F32; 2] && op.x.column_stride == 1;
        let is_plain = op.is_plain() && weights.columns.is_none() && pairs > 0;
        (is_plain && are_floats && places.iter().all(|place| place.is_multiple_of(2))).then_some(Inline {
            first,
            stride,
            other_first,
            other_stride,
            pairs,
            epsilon: self.epsilon,
        })
    }
}

/// The op, with strides that count the matrices of a packed stack.
fn as_packed(op: &LinearOp) -> LinearOp {
    let mut packed = *op;
    if op.ids_offset.is_none() {
        (packed.batch[0].weight, packed.batch[1].weight) = (op.weight.lens()[1], 1);
    }
    packed
}

impl Prepared {
    /// The first member has `rows` from `first_row` on, and any others have all theirs.
    fn multiply(&self, members: &[Member], first_row: usize, rows: usize, program: &mut Program) {
        let (mut scalars, mut buffers, mut blocks) = (Scalars::default(), self.buffers.to_vec(), 0);
        let (inline, prologue) = self.inline.unwrap_or_default();
        (self.deal, inline).push(&mut scalars);
        for (index, Member { op, weights, bias, residual, y }) in members.iter().enumerate() {
            let rows = if index == 0 { rows } else { op.n() } as u32;
            let own = rows.div_ceil(self.tile.rows()) * self.deal.jobs.value;
            (views(op, first_row), Extent { first_block: blocks, blocks: own, rows }).push(&mut scalars);
            buffers.extend([weights.tiles, weights.tiles, weights.codebook, weights.reach, *bias, *residual, *y]);
            blocks += own;
        }
        let part = |member: &Member| Part { layout: member.layout(), epilogue: Epilogue::of(&member.op) };
        let members: [_; MAX_MEMBERS] = std::array::from_fn(|index| members.get(index).map(part));
        let kernel =
            portable::Kernel::Product(Kernel { tile: self.tile, members, is_listed: self.is_listed, prologue });
        let launch = Launch {
            kernel: crate::Kernel::Portable(kernel),
            blocks,
            shared_bytes: self.tile.shared_bytes(),
            tensor_maps: Vec::new(),
            scalars: scalars.laid_out(compile::METADATA_WORDS),
        };
        program.push(launch, buffers);
    }

    fn multiply_raw(&self, member: &Member, program: &mut Program) {
        let (view, layout) = (member.op.weight, member.layout());
        let strip_bytes = view.matrices() * layout.packed_bytes(STRIP as usize, view.columns());
        let strips = (PACKED_BYTES / strip_bytes).clamp(1, view.rows().div_ceil(STRIP as usize));
        let (tiles, reach) = (program.reserve(strips * strip_bytes), program.reserve(size_of::<u32>()));
        let ([outer, inner, all_rows], strides) = (view.lens(), view.strides());
        for first_row in (0..all_rows).step_by(strips * STRIP as usize) {
            let rows = (all_rows - first_row).min(strips * STRIP as usize);
            let (shape, offset) = ([outer, inner, rows, view.columns()], view.row_span(first_row).start);
            let run = WeightView::raw(view.format(), &shape, &strides, offset).expect("it is part of a valid view");
            program.push(splice::launch(0..size_of::<u32>(), Some(0)), [tiles, reach]);
            program.push(packed::pack(&run, rows), [member.weights.tiles, tiles, reach]);
            let weights = Weights { tiles, reach, ..member.weights };
            self.multiply(&[Member { weights, ..*member }], first_row, rows, program);
        }
    }
}
