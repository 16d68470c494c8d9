//! A team's way through its tiles. The next one is always on its way.
//!
//! NVIDIA's driver moves a lone load to just before its use, as if it came from the cache. It leaves a whole tile's where
//! they are, behind their branch, so that is how they are asked for wherever there are registers for two tiles.

use super::kernel::Work;
use super::plan::{Arithmetic, TEAM, held_words};
use crate::compile::slice;
use crate::linear::fragment::{Decoder, Factors, decode, factors_of, with_factors};
use crate::linear::gain::{gain_exponent, power_of_two};
use crate::packed::decode::holder;
use crate::packed::exact::grid_entries;
use crate::packed::{Layout, Stream};
use crate::ptx::U32x4;
use cubecl::prelude::*;

#[derive(CubeType)]
pub(super) struct Packed {
    /// The tiles, twice.
    cells: Box<[U32x4]>,
    pub words: Box<[u32]>,
    pub codebook: Box<[u32]>,
    reach: Box<[u32]>,
}

impl Packed {
    pub fn declare(b: &mut KernelBuilder) -> PackedExpand {
        let cells = slice::<U32x4>(b).expand.into();
        let [words, codebook, reach] = [(); 3].map(|()| slice::<u32>(b).expand.into());
        PackedExpand { cells, words, codebook, reach }
    }
}

fn header_words(layout: Layout) -> usize {
    layout.header_streams().iter().map(|stream| stream.words() as usize).sum()
}

/// The offset and the bytes of each load of some streams.
fn loads_of(streams: &[Stream]) -> Vec<(Stream, u32, u32)> {
    streams.iter().flat_map(|&it| it.loads().into_iter().map(move |(offset, bytes)| (it, offset, bytes))).collect()
}

#[cube]
impl Packed {
    /// The weights are decoded 2 to this power too large.
    pub fn exponent(&self, work: &Work) -> i32 {
        let decoder = comptime![Decoder::portable(work.part.layout, work.target)];
        if comptime![work.tile.arithmetic == Arithmetic::Floats] {
            0i32.runtime()
        } else if comptime![decoder.takes_gain()] {
            gain_exponent(self.reach[0usize]) - comptime![decoder.lost_exponent()]
        } else {
            0i32.runtime()
        }
    }

    /// Appends the words with a lane's share of the stream that starts at byte `start`. They are yet to be [`aligned`].
    fn load(&self, words: &mut Sequence<u32>, start: u32, #[comptime] stream: Stream) {
        #[unroll]
        for load in 0..comptime![stream.loads().len()] {
            let (offset, bytes) = comptime![stream.loads()[load]];
            let own = holder(UNIT_POS % TEAM, stream) * bytes + offset;
            if comptime![bytes == 16] {
                let cell = self.cells[((start + own) / 16) as usize];
                #[unroll]
                for word in 0..4usize {
                    words.push(cell.extract(word));
                }
            } else {
                #[unroll]
                for word in 0..comptime![bytes.div_ceil(4) as usize] {
                    words.push(self.words[((start + own) / 4) as usize + word]);
                }
            }
        }
    }

    fn codes(&self, tile: u32, #[comptime] quarter: u32, #[comptime] layout: Layout) -> Sequence<u32> {
        let mut words = Sequence::<u32>::new();
        let start = tile * comptime![layout.tile_bytes()] + comptime![quarter * layout.quarter_bytes()];
        self.load(&mut words, start, comptime![layout.code_stream()]);
        words
    }

    fn header(&self, tile: u32, #[comptime] layout: Layout) -> Sequence<u32> {
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for stream in 0..comptime![layout.header_streams().len()] {
            self.load(&mut words, tile * comptime![layout.tile_bytes()], comptime![layout.header_streams()[stream]]);
        }
        words
    }
}

/// Shifts the shares that are less than a word into place. Done at the load, that would wait for it.
#[cube]
#[allow(clippy::needless_range_loop)]
fn aligned(words: &Sequence<u32>, #[comptime] loads: Vec<(Stream, u32, u32)>) -> Sequence<u32> {
    let mut shifted = Sequence::<u32>::new();
    #[unroll]
    for load in 0..comptime![loads.len()] {
        let (stream, offset, bytes) = comptime![loads[load]];
        let shift = (holder(UNIT_POS % TEAM, stream) * bytes + offset) % 4 * 8;
        #[unroll]
        for _ in 0..comptime![bytes.div_ceil(4)] {
            let word = words[shifted.len()];
            shifted.push(if comptime![bytes % 4 == 0] { word } else { word >> shift });
        }
    }
    shifted
}

/// One strip's words.
#[derive(CubeType)]
pub(super) struct Held {
    header: Array<u32>,
    codes: Array<u32>,
    /// The present tile's codes, where [`Tile::holds_two`](super::Tile::holds_two) and the others are the next one's.
    present: Array<u32>,
    gain: f32,
    #[cube(comptime)]
    strip: u32,
    #[cube(comptime)]
    decoder: Decoder,
}

#[cube]
pub(super) fn hold(packed: &Packed, work: &Work) -> Sequence<Held> {
    let (layout, mut strips) = (comptime![work.part.layout], Sequence::<Held>::new());
    #[unroll]
    for strip in 0..comptime![work.tile.team_strips()] {
        let mut held = Held {
            header: Array::<u32>::new(comptime![header_words(layout).max(1)]),
            codes: Array::<u32>::new(comptime![(4 * layout.code_words() as usize).max(1)]),
            present: Array::<u32>::new(comptime![(4 * layout.code_words() as usize).max(1)]),
            gain: power_of_two(gain_exponent(packed.reach[0usize])),
            strip,
            decoder: comptime![Decoder::portable(layout, work.target)],
        };
        held.fetch(packed, work.slice, work, true);
        strips.push(held);
    }
    strips
}

#[cube]
impl Held {
    fn fetch(&mut self, packed: &Packed, chunk: u32, work: &Work, #[comptime] with_codes: bool) {
        let (layout, tile) = (comptime![self.decoder.layout], work.tile_at(chunk, comptime![self.strip]));
        put(&mut self.header, 0usize, &packed.header(tile, layout));
        #[unroll]
        for quarter in 0..comptime![if with_codes && held_words(layout) > 0 { 4 } else { 0u32 }] {
            let first = comptime![(quarter * layout.code_words()) as usize];
            put(&mut self.codes, first, &packed.codes(tile, quarter, layout));
        }
    }

    /// Asks for the tile after this chunk's.
    pub fn advance(&mut self, packed: &Packed, chunk: u32, work: &Work) {
        let next = chunk + comptime![work.tile.slices];
        if next < work.chunks {
            self.fetch(packed, next, work, comptime![work.tile.holds_two()]);
        }
    }

    /// Starts on a chunk. Unless it `advances`, the caller does so before the next.
    pub fn factors(&mut self, packed: &Packed, chunk: u32, work: &Work, #[comptime] advances: bool) -> Factors {
        let decoder = comptime![self.decoder];
        let (layout, holds_two) = comptime![(decoder.layout, work.tile.holds_two())];
        let header = take(&self.header, 0usize, comptime![header_words(layout)]);
        if comptime![holds_two && held_words(layout) > 0] {
            put(&mut self.present, 0usize, &take(&self.codes, 0usize, comptime![4 * layout.code_words() as usize]));
        }
        if comptime![advances] {
            self.advance(packed, chunk, work);
        }
        factors_of(aligned(&header, comptime![loads_of(&layout.header_streams())]), 0u32, self.gain, decoder)
    }

    /// The lane's 32 weights of a quarter, in pairs that are of its two rows by turns.
    pub fn quarter(
        &mut self,
        packed: &Packed,
        factors: &Factors,
        chunk: u32,
        work: &Work,
        #[comptime] quarter: u32,
    ) -> Sequence<u32> {
        let (decoder, layout, strip) = comptime![(self.decoder, self.decoder.layout, self.strip)];
        let (count, is_held) = comptime![(layout.code_words() as usize, held_words(layout) > 0)];
        let (first, holds_two) = comptime![(quarter as usize * count, work.tile.holds_two())];
        let codes = if comptime![layout.grid().is_some()] {
            grid_entries(&factors.header, &packed.codebook, quarter, layout)
        } else {
            let words = if comptime![!is_held] {
                packed.codes(work.tile_at(chunk, strip), quarter, layout)
            } else if comptime![holds_two] {
                take(&self.present, first, count)
            } else {
                take(&self.codes, first, count)
            };
            aligned(&words, comptime![loads_of(&[layout.code_stream()])])
        };
        let fragments = decode(&with_factors(codes, factors, quarter, decoder), decoder);
        if comptime![is_held && !holds_two && count > 0] {
            let next = chunk + comptime![work.tile.slices];
            if next < work.chunks {
                let words = packed.codes(work.tile_at(next, strip), quarter, layout);
                put(&mut self.codes, first, &words);
            }
        }
        let mut pairs = Sequence::<u32>::new();
        #[unroll]
        for pair in 0..16usize {
            pairs.push(fragments[comptime![pair / 4]].extract(comptime![pair % 4]));
        }
        pairs
    }
}

#[cube]
fn put(registers: &mut Array<u32>, #[comptime] first: usize, words: &Sequence<u32>) {
    #[unroll]
    for index in 0..words.len() {
        registers[comptime![first + index]] = words[index];
    }
}

#[cube]
fn take(registers: &Array<u32>, #[comptime] first: usize, #[comptime] count: usize) -> Sequence<u32> {
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for index in 0..count {
        words.push(registers[comptime![first + index]]);
    }
    words
}
