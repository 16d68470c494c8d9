//! Between a thread's share of an operand and its values in f32.

use super::share::{Deal, Pattern, Share, Walk};
use crate::arguments::{Argument, List, arguments};
use crate::compile::slice;
use crate::target::memory::{Count, load_if, load_word_if, prefetch_if, store_if};
use crate::target::{Target, narrow, narrow_pair, widen};
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::layer::{INPUTS, Operand};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// A piece at a time.
    Wide,
    /// A value at a time, at any stride.
    Narrow,
    /// A row has one value.
    Repeated,
    /// A column at a time, where a share is a square whose columns lie as pieces do.
    Transposed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub dtype: DType,
    pub access: Access,
}

impl Form {
    /// The values of a piece that one access moves.
    fn run(self, len: u32) -> u32 {
        if matches!(self.access, Access::Wide | Access::Transposed) {
            len.min(16 / self.dtype.size() as u32)
        } else {
            1
        }
    }
}

arguments! {
    /// An [`Operand`], in bytes.
    pub struct Place {
        pub offset: Count,
        pub stride_0: Count,
        pub stride_1: Count,
        pub stride_2: Count,
        pub stride_3: Count,
        pub column_stride: Count,
    }
}

/// What DRAM delivers between the end of one kernel and the start of the next. More slows the one ahead.
pub const EARLY_BYTES: usize = 4 << 20;

arguments! {
    /// The rows along the first axis that threads ask for before they need them.
    pub struct Ahead {
        /// This many ask for their own while the kernel ahead ends.
        pub early: u32,
        /// This many ask for a later one.
        pub leading: u32,
        pub distance: u32,
    }
}

impl Ahead {
    /// Rows that make up no more than `early_bytes` are likely to be in the cache, and ask for nothing.
    pub fn new(rows: usize, row_bytes: usize, early_bytes: usize, distance_bytes: usize) -> Ahead {
        let [early, distance] = [early_bytes, distance_bytes].map(|bytes| bytes / row_bytes.max(1));
        if rows <= early {
            return Ahead::default();
        }
        let leading = if distance == 0 { 0 } else { rows.saturating_sub(distance) };
        Ahead { early: early as u32, leading: leading as u32, distance: distance as u32 }
    }
}

/// The scalars that every layer kernel starts with.
pub type Frame = (List<Place, INPUTS>, (Place, Deal));

impl From<Operand> for Place {
    fn from(operand: Operand) -> Place {
        let bytes = |elements: usize| Count::from(elements * operand.dtype.size());
        let [stride_0, stride_1, stride_2, stride_3] = operand.strides.map(bytes);
        let (offset, column_stride) = (bytes(operand.offset), bytes(operand.column_stride));
        Place { offset, stride_0, stride_1, stride_2, stride_3, column_stride }
    }
}

pub fn frame(operands: [Option<Operand>; INPUTS + 1], deal: Deal) -> Frame {
    let [inputs @ .., y] = operands.map(|operand| operand.map(Place::from).unwrap_or_default());
    (List(inputs), (y, deal))
}

#[derive(CubeType)]
pub struct Input {
    pub words: Box<[u32]>,
    pub place: Place,
}

#[derive(CubeType)]
pub struct Output {
    pub halves: Box<[u16]>,
    pub place: Place,
}

#[derive(CubeType)]
pub struct Operands {
    pub inputs: Sequence<Input>,
    /// What the launch before wrote to scratch.
    pub earlier: Box<[u32]>,
    pub deal: Deal,
}

/// Declares the buffers and the [`frame`].
pub fn declare(b: &mut KernelBuilder) -> (OperandsExpand, OutputExpand) {
    let buffers = [(); INPUTS].map(|()| slice::<u32>(b));
    let (earlier, halves) = (slice::<u32>(b).expand.into(), slice::<u16>(b).expand.into());
    let (places, (place, deal)) = Frame::declare(b);
    let mut inputs = Sequence::<Input>::__expand_new(&b.scope);
    for (words, place) in buffers.into_iter().zip(places) {
        inputs.__expand_push_method(&b.scope, InputExpand { words: words.expand.into(), place });
    }
    (OperandsExpand { inputs, earlier, deal }, OutputExpand { halves, place })
}

#[cube]
impl Place {
    /// Where the share's row starts.
    pub fn row(&self, share: &Share) -> usize {
        let target = comptime![share.target];
        self.offset.get(target)
            + share.at_0 as usize * self.stride_0.get(target)
            + share.at_1 as usize * self.stride_1.get(target)
            + share.at_2 as usize * self.stride_2.get(target)
            + share.at_3 as usize * self.stride_3.get(target)
    }

    /// Where one of its values lies, if its row starts at `row`.
    fn value(&self, row: usize, share: &Share, #[comptime] index: usize, #[comptime] form: Form) -> usize {
        let (pattern, target) = comptime![(share.pattern, share.target)];
        let column_stride = if comptime![form.access == Access::Wide] {
            comptime![form.dtype.size()].runtime()
        } else {
            self.column_stride.get(target)
        };
        let mut byte = row + share.first * column_stride + comptime![pattern.column(index) as usize] * column_stride;
        if comptime![pattern.walk == Walk::Down] {
            byte += comptime![index / pattern.len as usize] * self.stride_0.get(target);
        }
        byte
    }
}

#[cube]
impl Input {
    /// Where the share's row starts.
    pub fn row(&self, share: &Share) -> usize {
        self.place.row(share)
    }

    /// The share's values. Those that it does not have mean nothing.
    pub fn read(&self, share: &Share, #[comptime] form: Form) -> Sequence<f32> {
        self.read_at(self.place.row(share), share, form)
    }

    /// The same from a row that starts at byte `row`.
    pub fn read_at(&self, row: usize, share: &Share, #[comptime] form: Form) -> Sequence<f32> {
        let (pattern, target) = comptime![(share.pattern, share.target)];
        let (run, size) = comptime![(form.run(pattern.len), form.dtype.size() as u32)];
        let mut loaded = Sequence::<f32>::new();
        #[unroll]
        for load in 0..comptime![loads(share.pattern, form)] {
            let index = comptime![first_of_load(pattern, form, load)];
            let byte = self.place.value(row, share, index, form);
            let words = load_if(share.has(index), &self.words, byte, comptime![run * size], target);
            #[unroll]
            for i in 0..run {
                let bit = comptime![i * size * 8];
                let bits = words[comptime![bit as usize / 32]] >> comptime![bit % 32];
                loaded.push(widen(bits, comptime![form.dtype], target));
            }
        }
        let mut values = Sequence::<f32>::new();
        #[unroll]
        for index in 0..comptime![pattern.values()] {
            values.push(loaded[comptime![source(pattern, form, index)]]);
        }
        values
    }

    /// The one value of the share's row, whether or not the share has any.
    pub fn read_one(&self, share: &Share, #[comptime] dtype: DType) -> f32 {
        self.read_one_at(share.has_row, self.place.row(share), dtype, comptime![share.target])
    }

    pub fn read_one_at(&self, wanted: bool, byte: usize, #[comptime] dtype: DType, #[comptime] target: Target) -> f32 {
        let words = load_if(wanted, &self.words, byte, comptime![dtype.size() as u32], target);
        widen(words[0usize], dtype, target)
    }

    /// The bits of an integer, `skip` bytes from the start of the share's row.
    pub fn read_integer(&self, share: &Share, skip: usize) -> u32 {
        load_word_if(share.has_row, &self.words, self.place.row(share) + skip, comptime![share.target])
    }

    /// Brings the start of each piece to the last-level cache.
    pub fn prefetch(&self, share: &Share, #[comptime] form: Form) {
        let row = self.place.row(share);
        #[unroll]
        for turn in 0..comptime![share.pattern.turns] {
            let index = comptime![(turn * share.pattern.len) as usize];
            prefetch_if::<u32>(
                share.has(index),
                &self.words,
                self.place.value(row, share, index, form),
                comptime![share.target],
            );
        }
    }

    /// The same for a row that has one value.
    pub fn prefetch_one(&self, share: &Share) {
        prefetch_if::<u32>(share.has_row, &self.words, self.place.row(share), comptime![share.target]);
    }

    pub fn prefetch_ahead(&self, share: &Share, ahead: &Ahead, #[comptime] form: Form) {
        if share.at_0 < ahead.early {
            self.prefetch(share, form);
        }
        if share.at_0 < ahead.leading {
            self.prefetch(
                &share.moved(share.at_0 + ahead.distance, share.first, share.left, comptime![share.pattern]),
                form,
            );
        }
    }
}

/// The values that one load serves.
fn served(pattern: Pattern, form: Form) -> usize {
    match form.access {
        Access::Repeated if pattern.walk == Walk::Down => pattern.len as usize,
        Access::Repeated => pattern.values(),
        _ => form.run(pattern.len) as usize,
    }
}

fn loads(pattern: Pattern, form: Form) -> usize {
    pattern.values() / served(pattern, form)
}

/// A value's index in the order of the loads, or the reverse.
fn in_load_order(pattern: Pattern, form: Form, index: usize) -> usize {
    let len = pattern.len as usize;
    if form.access == Access::Transposed { index % len * len + index / len } else { index }
}

fn first_of_load(pattern: Pattern, form: Form, load: usize) -> usize {
    in_load_order(pattern, form, load * served(pattern, form))
}

/// Which of the loaded values is the share's `index`-th.
fn source(pattern: Pattern, form: Form, index: usize) -> usize {
    if form.access == Access::Repeated { index / served(pattern, form) } else { in_load_order(pattern, form, index) }
}

#[cube]
impl Output {
    pub fn write_at(&mut self, row: usize, share: &Share, values: &Sequence<f32>, #[comptime] form: Form) {
        let (pattern, target) = comptime![(share.pattern, share.target)];
        let run = comptime![form.run(pattern.len) as usize];
        #[unroll]
        for store in 0..comptime![pattern.values() / run] {
            let index = comptime![store * run];
            let words = pack(values, index, run, comptime![form.dtype], target);
            let byte = self.place.value(row, share, index, form);
            store_if(
                share.has(index),
                &mut self.halves,
                byte,
                &words,
                comptime![(run * form.dtype.size()) as u32],
                target,
            );
        }
    }

    /// Stores the low `bytes` of a word at one column of the share's row.
    pub fn write_one(&mut self, wanted: bool, share: &Share, column: u32, word: u32, #[comptime] bytes: u32) {
        let target = comptime![share.target];
        let mut words = Sequence::<u32>::new();
        words.push(word);
        let byte = self.place.row(share) + column as usize * self.place.column_stride.get(target);
        store_if(wanted, &mut self.halves, byte, &words, bytes, target);
    }

    /// Stores the `index`-th record of scratch, which is two or four words.
    pub fn write_record(&mut self, wanted: bool, index: usize, words: &Sequence<u32>, #[comptime] target: Target) {
        let count = words.len();
        let bytes = comptime![4 * count];
        store_if(wanted, &mut self.halves, index * bytes, words, comptime![bytes as u32], target);
    }
}

/// Rounds `count` values from `first` on.
#[cube]
fn pack(
    values: &Sequence<f32>,
    #[comptime] first: usize,
    #[comptime] count: usize,
    #[comptime] dtype: DType,
    #[comptime] target: Target,
) -> Sequence<u32> {
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for word in 0..comptime![(count * dtype.size()).div_ceil(4)] {
        if comptime![dtype == DType::F32 || count == 1] {
            words.push(narrow(values[comptime![first + word]], dtype, target));
        } else {
            let index = comptime![first + 2 * word];
            words.push(narrow_pair(values[index], values[comptime![index + 1]], dtype, target));
        }
    }
    words
}
