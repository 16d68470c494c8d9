//! From sums to outputs: the bias, the activation, the residual and the store.
//!
//! Sums come in pieces of 16 rows by 8 tokens. A lane holds the tokens `2t` and `2t + 1` of its quad's
//! first row, then the same tokens of the second.

use crate::Target;
use crate::arguments::arguments;
use crate::functions::activate;
use crate::packed::STRIP;
use crate::ptx::*;
use crate::target::widen;
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::Activation;

/// Tokens in a piece.
pub const PIECE_TOKENS: u32 = 8;
pub const PIECE_BYTES: u32 = STRIP * PIECE_TOKENS * 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    pub y: DType,
    pub bias: Option<DType>,
    pub residual: Option<DType>,
    pub activation: Option<Activation>,
    /// The sums are those of a [`super::Gate`], which is applied where its two matrices meet.
    pub gate: Option<Activation>,
    /// N is even, and two neighbouring outputs, or residuals, make one aligned access.
    pub paired: bool,
    /// The jobs come from a table, and [`Output::rows`] says where each token goes.
    pub listed: bool,
}

impl Epilogue {
    /// The pieces whose residuals fill 16 registers. They load before any store, since no load may pass one.
    fn batch_pieces(self) -> usize {
        if self.paired && self.residual != Some(DType::F32) { 8 } else { 4 }
    }
}

arguments! {
    /// A matrix with a row for each token; strides are in bytes.
    pub struct Strided {
        pub address: u64,
        pub token_stride: u64,
        pub value_stride: u64,
    }
}

arguments! {
    pub struct Output {
        pub m: u32,
        pub n: u32,
        pub y: Strided,
        pub bias: Strided,
        pub residual: Strided,
        /// With listed jobs, a word for each token: its row of `y` and of the residual.
        pub rows: u64,
    }
}

#[cube]
impl Strided {
    pub fn at(&self, token: u32, index: u32) -> u64 {
        self.address + u64::cast_from(index) * self.value_stride + u64::cast_from(token) * self.token_stride
    }
}

#[cube]
impl Output {
    /// Finishes one strip's pieces for consecutive tokens from `first_token` on, where they exist.
    pub fn store(&self, pieces: &Sequence<F32x4>, strip: u32, first_token: u32, #[comptime] epilogue: Epilogue) {
        let row = strip * STRIP + lane_index() / 4 * 2;
        let token = first_token + lane_index() % 4 * 2;
        let mut bias = Sequence::<f32>::new();
        if comptime![epilogue.bias.is_some()] {
            self.load_rows(&mut bias, &self.bias, 0u32, row, comptime![epilogue.bias.unwrap()], false);
        }
        let count = pieces.len();
        let mut dealt_rows = Sequence::<u32>::new();
        #[unroll]
        for word in 0..comptime![if epilogue.listed { (count as u32 * PIECE_TOKENS).div_ceil(32) } else { 0 }] {
            let nearest = min(first_token + lane_index() + comptime![word * 32], self.m - 1);
            dealt_rows.push(load::<u64, u32>(self.rows + u64::cast_from(nearest) * 4, 4u32));
        }
        #[unroll]
        for batch in 0..comptime![count.div_ceil(epilogue.batch_pieces())] {
            let first = comptime![batch * epilogue.batch_pieces()];
            let tokens = comptime![(count - first).min(epilogue.batch_pieces()) * 2];
            let mut residuals = Sequence::<f32>::new();
            #[unroll]
            for i in 0..comptime![if epilogue.residual.is_some() { tokens } else { 0 }] {
                let own = own_row(&dealt_rows, token, comptime![token_offset(first, i)]);
                let nearest = if comptime![epilogue.listed] { own } else { min(own, self.m - 1) };
                let (dtype, paired) = comptime![(epilogue.residual.unwrap(), epilogue.paired)];
                self.load_rows(&mut residuals, &self.residual, nearest, row, dtype, paired);
            }
            #[unroll]
            for i in 0..tokens {
                let mut values = Sequence::<f32>::new();
                #[unroll]
                for half in 0..2usize {
                    let mut y = pieces[comptime![first + i / 2]].extract(comptime![half * 2 + i % 2]);

                    if comptime![epilogue.bias.is_some()] {
                        y += bias[half];
                    }
                    if comptime![epilogue.activation.is_some()] {
                        y = activate(y, comptime![epilogue.activation.unwrap()], Target::Cuda);
                    }
                    if comptime![epilogue.residual.is_some()] {
                        y += residuals[comptime![i * 2 + half]];
                    }
                    values.push(y);
                }
                let offset = comptime![token_offset(first, i)];
                let address = self.y.at(own_row(&dealt_rows, token, offset), row);
                let (exists, step) = (token + offset < self.m && row < self.n, self.y.value_stride);
                let (dtype, paired) = comptime![(epilogue.y, epilogue.paired)];
                let has_second = exists && row + 1 < self.n;
                store_pair::<u64>(values[0usize], values[1usize], exists, has_second, address, step, dtype, paired);
            }
        }
    }

    /// The whole block writes zeros to one token's outputs from `first` to `end`.
    pub fn clear(&self, token: u32, first: u32, end: u32, #[comptime] dtype: DType) {
        for row in range_stepped(first + UNIT_POS, min(end, self.n), CUBE_DIM) {
            store::<u64, u32>(self.y.at(token, row), 0u32, comptime![dtype.size() as u32]);
        }
    }

    /// Appends the values at `row` and the next. Past the edge it reads the last ones, which nobody stores.
    fn load_rows(
        &self,
        values: &mut Sequence<f32>,
        from: &Strided,
        token: u32,
        row: u32,
        #[comptime] dtype: DType,
        #[comptime] paired: bool,
    ) {
        let bytes = comptime![dtype.size() as u32];
        if comptime![paired] {
            load_values(values, from.at(token, min(row, self.n - 2)), 2u32, dtype);
        } else {
            #[unroll]
            for half in 0..2u32 {
                let bits = load::<u64, u32>(from.at(token, min(row + half, self.n - 1)), bytes);
                values.push(widen(bits, dtype, Target::Cuda));
            }
        }
    }
}

/// `activation(gate) · up`.
#[cube]
pub fn gated(gate: F32x4, up: F32x4, #[comptime] epilogue: Epilogue) -> F32x4 {
    let mut unit = F32x4::empty();
    #[unroll]
    for i in 0..4usize {
        unit.insert(i, activate(gate.extract(i), comptime![epilogue.gate.unwrap()], Target::Cuda) * up.extract(i));
    }
    unit
}

/// Writes two values `step` bytes apart, where they exist. If they are `paired`, they make one aligned access.
#[cube]
pub fn store_pair<A: Int>(
    first: f32,
    second: f32,
    exists: bool,
    has_second: bool,
    address: A,
    step: A,
    #[comptime] dtype: DType,
    #[comptime] paired: bool,
) {
    let bytes = comptime![dtype.size() as u32];
    let mut bits = U32x2::empty();
    if comptime![dtype == DType::F32] {
        bits.insert(0usize, u32::reinterpret(first));
        bits.insert(1usize, u32::reinterpret(second));
    } else {
        let both = narrow_pair(first, second, dtype);
        bits.insert(0usize, both);
        bits.insert(1usize, both >> 16);
    }
    if comptime![!paired] {
        store_if::<A, u32>(exists, address, bits.extract(0usize), bytes);
        store_if::<A, u32>(has_second, address + step, bits.extract(1usize), bytes);
    } else if comptime![dtype == DType::F32] {
        store_if::<A, U32x2>(exists, address, bits, 8u32);
    } else {
        store_if::<A, u32>(exists, address, bits.extract(0usize), 4u32);
    }
}

/// The row of the output for the token `offset` after a lane's first: that token's number, unless rows were dealt.
#[cube]
fn own_row(dealt_rows: &Sequence<u32>, token: u32, #[comptime] offset: u32) -> u32 {
    let words = dealt_rows.len();
    if comptime![words == 0] {
        token + offset
    } else {
        shuffle(dealt_rows[comptime![offset as usize / 32]], lane_index() % 4 * 2 + comptime![offset % 32], 32u32)
    }
}

/// How far a lane's `i`-th token of a batch lies from its first token of all.
fn token_offset(first_piece: usize, i: usize) -> u32 {
    ((first_piece + i / 2) * PIECE_TOKENS as usize + i % 2) as u32
}

/// Appends `count` neighbouring values from one aligned load.
#[cube]
pub fn load_values(values: &mut Sequence<f32>, address: u64, #[comptime] count: u32, #[comptime] dtype: DType) {
    let bits = comptime![dtype.size() as u32 * 8];
    let mut words = Sequence::<u32>::new();
    load_words::<u64>(&mut words, address, comptime![count * bits / 8]);
    #[unroll]
    for i in 0..count {
        values.push(widen(words[comptime![(i * bits / 32) as usize]] >> comptime![i * bits % 32], dtype, Target::Cuda));
    }
}
