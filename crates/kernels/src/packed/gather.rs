//! From a file's rows to the words that a lane holds of a tile, in a few instructions for each word.
//!
//! Every quad takes the same bits of its two rows, so a bit's place depends only on the lane's place in its quad.
//! A lane loads *windows*, each moved so that all four lanes have their bits in the same places. What is left is known
//! at compile time: a word is a few *layers*, each of them four of the windows' bytes, one shift and one mask.

use super::sources::SourceBit;
use super::{Layout, Stream};
use crate::Target;
use crate::ptx::{permute_bytes, unaligned};
use cubecl::prelude::*;
use kukri_formats::description::Home;

/// The words that a lane loads together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    Header,
    /// Of one quarter.
    Codes(u32),
}

/// One aligned load from one of a quad's two rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub row: u32,
    pub home: Home,
    pub bytes: u32,
    /// The lowest of the lanes' first bytes, from the start of the row's header or of the chunk's blocks.
    pub start: u32,
    /// How many bytes further on each lane loads.
    pub offsets: [u32; 4],
    /// How far each lane moves its bits down.
    shifts: [u32; 4],
}

/// A byte of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Byte {
    window: usize,
    index: u32,
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    bytes: [Option<Byte>; 4],
    /// Upwards, and never out of a byte.
    shift: i32,
    mask: u32,
}

#[derive(Clone, Debug, Default)]
struct Word {
    layers: Vec<Layer>,
    inverted: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Gather {
    pub windows: Vec<Window>,
    words: Vec<Word>,
}

impl Layout {
    pub(crate) fn streams(self, share: Share) -> Vec<Stream> {
        match share {
            Share::Header => self.header_streams(),
            Share::Codes(quarter) => vec![Stream { offset: quarter * self.quarter_bytes(), ..self.code_stream() }],
        }
    }

    /// `widths` are the bytes that a load may have, the widest first.
    pub(crate) fn gather(self, share: Share, widths: &[u32]) -> Gather {
        let (sources, mut gather) = (self.sources(), Gather::default());
        for stream in self.streams(share) {
            for bit in 0..stream.share_bytes * 8 {
                if bit % 32 == 0 {
                    gather.words.push(Word::default());
                }
                let source = |lane| sources[stream.tile_bit(lane * stream.holders / 4, bit) as usize];
                if let [Some(a), Some(b), Some(c), Some(d)] = [0, 1, 2, 3].map(source) {
                    gather.add([a, b, c, d], bit % 32, widths);
                }
            }
        }
        gather
    }
}

impl Window {
    /// The window of `bytes` that holds each lane's bit, and where the bit ends up in it.
    fn around(sources: [SourceBit; 4], bytes: u32) -> (Window, u32) {
        let above_least = |values: [u32; 4]| {
            let least = values.into_iter().fold(u32::MAX, u32::min);
            (least, values.map(|value| value - least))
        };
        let (start, offsets) = above_least(sources.map(|source| source.bit / (8 * bytes) * bytes));
        let (bit, shifts) = above_least(sources.map(|source| source.bit % (8 * bytes)));
        (Window { row: sources[0].row, home: sources[0].home, bytes, start, offsets, shifts }, bit)
    }
}

impl Gather {
    /// Makes each lane's source bit number `to` of the last word.
    fn add(&mut self, sources: [SourceBit; 4], to: u32, widths: &[u32]) {
        // A narrower load may do the moving for nothing.
        let unmoved = widths.iter().map(|&bytes| Window::around(sources, bytes)).find(|(it, _)| it.shifts == [0; 4]);
        let (window, from) = unmoved.unwrap_or_else(|| Window::around(sources, widths[0]));
        let window = find_or_push(&mut self.windows, |known| *known == window, window);

        let word = self.words.last_mut().expect("a word was begun");
        let (byte, slot, shift) = (Byte { window, index: from / 8 }, to as usize / 8, to as i32 % 8 - from as i32 % 8);
        let fits = |layer: &Layer| layer.shift == shift && layer.bytes[slot].is_none_or(|taken| taken == byte);
        let layer = find_or_push(&mut word.layers, fits, Layer { bytes: [None; 4], shift, mask: 0 });
        word.layers[layer].bytes[slot] = Some(byte);
        word.layers[layer].mask |= 1 << to;
        word.inverted |= u32::from(sources[0].inverted) << to;
    }
}

fn find_or_push<T>(items: &mut Vec<T>, wanted: impl Fn(&T) -> bool, new: T) -> usize {
    items.iter().position(wanted).unwrap_or_else(|| {
        items.push(new);
        items.len() - 1
    })
}

impl Layer {
    fn placed(&self) -> impl Iterator<Item = (u32, Byte)> + Clone {
        (0..).zip(self.bytes).filter_map(|(slot, byte)| Some((slot, byte?)))
    }

    /// The window to start from, the further windows to take bytes of, each with its selectors, and the last shift.
    fn recipe(&self) -> (usize, Vec<(usize, u32)>, i32) {
        let travel = |(slot, byte): (u32, Byte)| (byte.window, 8 * (slot as i32 - byte.index as i32));
        let (first, distance) = self.placed().map(travel).next().expect("a layer has a byte");
        if self.placed().all(|placed| travel(placed) == (first, distance)) {
            return (first, Vec::new(), distance + self.shift);
        }
        let mut others = Vec::new();
        for (_, byte) in self.placed().filter(|(_, byte)| byte.window != first) {
            find_or_push(&mut others, |&known| known == byte.window, byte.window);
        }
        if others.is_empty() {
            others.push(first);
        }
        let selectors = |step: usize| {
            let selector = |slot, byte: Byte| match byte.window {
                window if window == others[step] => 4 + byte.index,
                _ if step == 0 => byte.index,
                _ => slot,
            };
            self.placed().map(|(slot, byte)| selector(slot, byte) << (4 * slot)).sum()
        };
        (first, (0..others.len()).map(|step| (others[step], selectors(step))).collect(), self.shift)
    }
}

/// The value for a lane's `place` in its quad.
#[cube]
pub fn of_lane(place: u32, #[comptime] values: [u32; 4]) -> u32 {
    let [a, b, c, d] = comptime![values];
    if comptime![values == [0, b, 2 * b, 3 * b]] {
        place * b
    } else {
        select(place < 2, select(place == 0, a, b), select(place == 2, c, d))
    }
}

/// A lane's words, from what it `loaded` for each window. Bits of padding are arbitrary.
#[cube]
pub fn assemble(
    loaded: &Sequence<u32>,
    place: u32,
    #[comptime] gather: &Gather,
    #[comptime] target: Target,
) -> Sequence<u32> {
    let mut windows = Sequence::<u32>::new();
    #[unroll]
    for index in 0..comptime![gather.windows.len()] {
        let shifts = comptime![gather.windows[index].shifts];
        windows.push(if comptime![shifts == [0; 4]] { loaded[index] } else { loaded[index] >> of_lane(place, shifts) });
    }
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for index in 0..comptime![gather.words.len()] {
        let mut word = layer_bits(&windows, comptime![gather.words[index].layers[0]], target);
        #[unroll]
        for layer in 1..comptime![gather.words[index].layers.len()] {
            let layer = comptime![gather.words[index].layers[layer]];
            word = blend(word, layer_bits(&windows, layer, target), comptime![layer.mask], target);
        }
        words.push(word ^ comptime![gather.words[index].inverted]);
    }
    words
}

#[cube]
fn layer_bits(windows: &Sequence<u32>, #[comptime] layer: Layer, #[comptime] target: Target) -> u32 {
    let (first, steps, shift) = comptime![(layer.recipe().0, layer.recipe().1.len(), layer.recipe().2)];
    let mut bits = windows[first];
    #[unroll]
    for step in 0..steps {
        let (window, selectors) = comptime![layer.recipe().1[step]];
        bits = pick_bytes(bits, windows[window], selectors, target);
    }
    shifted(bits, shift)
}

/// Each nibble of `selectors` picks one of the eight bytes.
#[cube]
fn pick_bytes(low: u32, high: u32, #[comptime] selectors: u32, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] {
        permute_bytes(low, high, selectors)
    } else {
        picked_byte(low, high, selectors, 0u32)
            | picked_byte(low, high, selectors, 1u32)
            | picked_byte(low, high, selectors, 2u32)
            | picked_byte(low, high, selectors, 3u32)
    }
}

#[cube]
fn picked_byte(low: u32, high: u32, #[comptime] selectors: u32, #[comptime] slot: u32) -> u32 {
    let selector = comptime![selectors >> (4 * slot) & 7];
    let word = if comptime![selector < 4] { low } else { high };
    shifted(word, comptime![8 * (slot as i32 - selector as i32 % 4)]) & comptime![0xffu32 << (8 * slot)]
}

#[cube]
fn shifted(word: u32, #[comptime] up: i32) -> u32 {
    if comptime![up < 0] {
        word >> comptime![up.unsigned_abs()]
    } else if comptime![up > 0] {
        word << comptime![up as u32]
    } else {
        word
    }
}

/// `over` where the mask is set, and `under` elsewhere.
#[cube]
fn blend(under: u32, over: u32, #[comptime] mask: u32, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] {
        unaligned::blend(under, over, mask)
    } else {
        (under & comptime![!mask]) | (over & mask)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use kukri_formats::Format;

    /// A word whose bits are known by where they came from: their row, their home and their place there.
    type Traced = [Option<(u32, Home, u32)>; 32];

    fn load(window: Window, lane: usize) -> Traced {
        let first = 8 * (window.start + window.offsets[lane]);
        assert_eq!(first % (8 * window.bytes), 0, "{window:?} is not aligned");
        let bits = std::array::from_fn(|bit| bit as u32 + window.shifts[lane]);
        bits.map(|bit| (bit < 8 * window.bytes).then_some((window.row, window.home, first + bit)))
    }

    fn follow(layer: Layer, windows: &[Traced]) -> Traced {
        let (first, steps, shift) = layer.recipe();
        let picked = steps.iter().fold(windows[first], |low, &(high, selectors)| {
            let both = [low, windows[high]].concat();
            std::array::from_fn(|bit| both[(selectors as usize >> (bit / 8 * 4) & 7) * 8 + bit % 8])
        });
        std::array::from_fn(|bit| *picked.get(bit.checked_add_signed(-shift as isize)?)?)
    }

    #[test]
    fn every_width_of_load_brings_each_bit_to_its_place() {
        for layout in Format::variety().map(Layout::new) {
            let sources = layout.sources();
            for (share, widths) in [Share::Header, Share::Codes(3)]
                .into_iter()
                .flat_map(|share| [&[4, 2, 1][..], &[2, 1], &[1]].map(|widths| (share, widths)))
            {
                let gather = layout.gather(share, widths);
                for lane in 0..4 {
                    let windows: Vec<_> = gather.windows.iter().map(|&window| load(window, lane as usize)).collect();
                    let mut words = gather.words.iter();
                    for stream in layout.streams(share) {
                        for (first, word) in (0..stream.share_bytes * 8).step_by(32).zip(&mut words) {
                            for &layer in &word.layers {
                                let traced = follow(layer, &windows);
                                for bit in (0..32).filter(|bit| layer.mask >> bit & 1 == 1) {
                                    let source =
                                        sources[stream.tile_bit(lane * stream.holders / 4, first + bit) as usize];
                                    let expected = source.map(|source| (source.row, source.home, source.bit));
                                    assert_eq!(traced[bit as usize], expected, "{layout:?}, {share:?}, {widths:?}");
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
