//! The decoder of formats whose codes name entries of a codebook.
//!
//! A lane has whole entries, so a look-up of one or two words gives it four or eight weights.

use super::decode::{alternate_bytes, field_at};
use super::{Field, Layout};
use crate::Target;
use cubecl::prelude::*;
use kukri_formats::description::{Grid, Meaning, Signing};

impl Layout {
    pub(crate) fn grid(self) -> Option<Grid> {
        if let Meaning::Grid(grid) = self.description().meaning { Some(grid) } else { None }
    }

    /// Whether an entry's numbers are 0 to 2, to be moved by an eighth, rather than magnitudes.
    pub(crate) fn is_nudged(self) -> bool {
        self.grid().is_some_and(|grid| grid.signing == Signing::Nudge)
    }

    /// The codebook as kernels read it, with a pair's numbers 16 bits apart. It is empty where there is none.
    pub fn codebook(self) -> Vec<u32> {
        let (per_word, width) = if self.is_nudged() { (8, 2) } else { (4, 8) };
        let place = |(i, &number): (usize, &u8)| u32::from(number) << (i % 2 * 16 + i / 2 * width);
        let entries = self.grid().map_or(&[][..], |grid| grid.entries);
        entries.chunks(per_word).map(|numbers| numbers.iter().enumerate().map(place).sum()).collect()
    }

    pub fn codebook_bytes(self) -> u32 {
        self.grid().map_or(0, |grid| grid.entries.len() as u32 / self.description().code.every * self.entry_words() * 4)
    }

    pub(crate) fn entry_words(self) -> u32 {
        if self.is_nudged() { 1 } else { self.description().code.every / 4 }
    }

    /// The entries that a lane looks up for a quarter: each of the first row's is followed by the second row's.
    pub(crate) fn quarter_entries(self) -> u32 {
        32 / self.description().code.every
    }

    /// Where a pair lies in the words of a quarter's entries: the word, and its place there.
    fn grid_position(self, pair: u32) -> (usize, u32) {
        let (index, every) = (Layout::pair_index(0, pair), self.description().code.every);
        let (first_word, per_word) = ((index / every * 2 + pair % 2) * self.entry_words(), every / self.entry_words());
        ((first_word + index % every / per_word) as usize, index % per_word / 2)
    }

    /// How far up [`grid_pair`] leaves a pair's numbers.
    pub(crate) fn grid_lift(self, pair: u32) -> u32 {
        if self.is_nudged() { 2 * self.grid_position(pair).1 } else { 0 }
    }

    /// Where the first sign bit for a pair's eight weights lies in the header's words.
    fn sign_start(self, quarter: u32, pair: u32) -> u32 {
        let place = self.place(Field::Signs);
        place.start(pair % 2, Layout::pair_index(quarter, pair) / place.integer.every)
    }
}

/// The first word in the codebook of one of a quarter's entries.
#[cube]
pub fn entry_word(
    header: &Sequence<u32>,
    #[comptime] quarter: u32,
    #[comptime] entry: u32,
    #[comptime] layout: Layout,
) -> u32 {
    let place = comptime![layout.place(Field::Code)];
    let start = comptime![place.start(entry % 2, (quarter * layout.quarter_entries() + entry) / 2)];
    field_at(header, start, comptime![place.integer.bits()]) * comptime![layout.entry_words()]
}

/// A pair's numbers, one in each half of the result, from the words of a quarter's entries.
#[cube]
pub fn grid_pair(
    entries: &Sequence<u32>,
    #[comptime] pair: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> u32 {
    let (word, place) = comptime![layout.grid_position(pair)];
    if comptime![layout.is_nudged()] {
        entries[word] & comptime![0x0003_0003u32 << layout.grid_lift(pair)]
    } else {
        alternate_bytes(entries[word], place, target)
    }
}

/// A pair's signs, at the top of each half of the result.
#[cube]
pub fn sign_pair(
    header: &Sequence<u32>,
    #[comptime] quarter: u32,
    #[comptime] pair: u32,
    #[comptime] layout: Layout,
) -> u32 {
    // The signs come first, and a word has one pair of each of the lane's 16 sets.
    let which = comptime![Layout::pair_index(quarter, pair) as usize % 8 / 2];
    let mut word = header[which];
    if comptime![which == 3 && layout.grid().unwrap().signing == Signing::Even] {
        let (others, seventh) = (header[0usize] ^ header[1usize] ^ header[2usize], word & 0xffff);
        word = seventh | ((others ^ ((others ^ seventh) << 16)) & 0xffff_0000u32);
    }
    (word << comptime![15 - layout.sign_start(quarter, pair)]) & 0x8000_8000u32
}

/// One if a pair is nudged down, and otherwise zero.
#[cube]
pub fn nudge(
    header: &Sequence<u32>,
    #[comptime] quarter: u32,
    #[comptime] pair: u32,
    #[comptime] layout: Layout,
) -> u32 {
    field_at(header, comptime![layout.sign_start(quarter, pair)], 1u32)
}
