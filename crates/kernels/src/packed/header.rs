//! The header of a tile: every number that several weights share.
//!
//! Lane `t` of a quad holds the numbers of the tile's `t`-th 64 columns alone, so that a quad decodes each once.

use super::{CHUNK, Layout, Order};
use kukri_formats::description::{Factor, Home, Integer, Meaning};

/// Equal shares of bits, one for each holder, laid out for the widest loads without bank conflicts.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    /// Bytes from the start of the tile.
    pub(super) offset: u32,
    /// Holders in a quad: 4, or fewer where its lanes need the same bits.
    pub holders: u32,
    pub(super) share_bytes: u32,
}

/// One kind of number in a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// A grid's. Bit `b` of all its entries lies together, so that one shift finds the signs of a pair.
    Signs,
    Code,
    Float {
        of_offset: bool,
    },
    Multiplier {
        of_offset: bool,
    },
    Zero,
}

/// Where a field's numbers lie. A holder has `entries` of them for each of its two rows.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub field: Field,
    pub integer: Integer,
    pub entries: u32,
    pub stream: Stream,
    /// The bit of a share at which the field starts.
    share_bit: u32,
    /// The words of the streams before its own.
    earlier_words: u32,
}

impl Stream {
    /// The loads that fetch a share, as `(offset, bytes)`. Holder `h` reads at `offset + h * bytes`.
    pub fn loads(self) -> Vec<(u32, u32)> {
        let (mut loads, mut done) = (Vec::new(), 0);
        while done < self.share_bytes {
            let bytes = 1 << (self.share_bytes - done).min(16).ilog2();
            loads.push((self.offset + done * 8 * self.holders, bytes));
            done += bytes;
        }
        loads
    }

    pub fn words(self) -> u32 {
        self.share_bytes.div_ceil(4)
    }

    pub(super) fn end(self) -> u32 {
        self.offset + self.share_bytes * 8 * self.holders
    }

    /// The tile's bit that is `bit` of a holder's share.
    pub(super) fn tile_bit(self, holder: u32, mut bit: u32) -> u32 {
        for (offset, bytes) in self.loads() {
            if bit < bytes * 8 {
                return (offset + holder * bytes) * 8 + bit;
            }
            bit -= bytes * 8;
        }
        unreachable!("the bit lies in the share")
    }
}

impl Place {
    /// Where one bit of an entry lies in a share.
    pub(super) fn share_bit(&self, row: u32, entry: u32, bit: u32) -> u32 {
        let slot = entry * 2 + row;
        self.share_bit
            + if self.field == Field::Signs { bit * 2 * self.entries + slot } else { slot * self.integer.bits() + bit }
    }

    /// Where an entry starts in the words of all the header's streams.
    pub fn start(&self, row: u32, entry: u32) -> u32 {
        self.earlier_words * 32 + self.share_bit(row, entry, 0)
    }
}

impl Layout {
    pub(crate) fn factor(self, of_offset: bool) -> Option<Factor> {
        if of_offset { self.description().offset } else { self.description().scale }
    }

    /// Runs of a holder's columns that share a zero, a scale and an offset.
    pub(crate) fn groups_per_quarter(self) -> u32 {
        let of_groups = self.places().into_iter().filter(|place| !matches!(place.field, Field::Signs | Field::Code));
        of_groups.map(|place| place.entries).fold(1, u32::max)
    }

    /// Which of those groups a pair belongs to. In the natural order a quarter is one holder's columns.
    pub(crate) fn group(self, quarter: u32, pair: u32) -> u32 {
        let groups = self.groups_per_quarter();
        if self.order() == Order::Natural {
            pair * groups / 16
        } else {
            Layout::pair_index(quarter, pair) * groups / 64
        }
    }

    /// For each code of a lane's row, in turn, the first of its weights that has it.
    fn shared_codes(self) -> Vec<u32> {
        let code = self.description().code;
        let (mut firsts, mut seen) = (Vec::new(), Vec::new());
        for index in 0..CHUNK / 4 {
            let position = (code.parts[0].at)(self.order().column(0, index) / code.every);
            if !seen.contains(&position) {
                seen.push(position);
                firsts.push(index);
            }
        }
        firsts
    }

    /// Which entry of [`Field::Code`] a lane's weight number `index` has.
    pub(crate) fn code_entry(self, index: u32) -> u32 {
        let code = self.description().code;
        let position = |index| (code.parts[0].at)(self.order().column(0, index) / code.every);
        self.shared_codes().into_iter().position(|first| position(first) == position(index)).expect("it has one") as u32
    }

    /// A column that one of a holder's entries applies to.
    pub(super) fn entry_column(self, place: &Place, holder: u32, entry: u32) -> u32 {
        match place.field {
            Field::Code => self.order().column(holder, self.shared_codes()[entry as usize]),
            _ => (holder * place.entries + entry) * CHUNK / (place.entries * place.stream.holders),
        }
    }

    /// The fields that the format has, each with its count in a row of a tile.
    fn fields(self) -> Vec<(Field, Integer, u32)> {
        let description = self.description();
        let signs = if let Meaning::Grid(grid) = description.meaning { Some(grid.signs) } else { None };
        let mut fields =
            vec![(Field::Signs, signs), (Field::Code, (self.order() != Order::Natural).then_some(description.code))];
        for of_offset in [false, true] {
            let factor = self.factor(of_offset);
            fields.push((Field::Float { of_offset }, factor.map(|factor| factor.float.bits)));
            fields.push((Field::Multiplier { of_offset }, factor.and_then(|factor| factor.multiplier)));
        }
        fields.push((Field::Zero, description.zero));
        let count = |field, integer: Integer| match (field, integer.home) {
            (Field::Code, _) => 4 * self.shared_codes().len() as u32,
            (_, Home::Block) => CHUNK / integer.every,
            (_, Home::RowHeader) => 1,
        };
        fields.into_iter().filter_map(|(field, integer)| Some((field, integer?, count(field, integer?)))).collect()
    }

    pub(super) fn places(self) -> Vec<Place> {
        let (fields, mut places) = (self.fields(), Vec::new());
        let (mut offset, mut earlier_words) = (4 * self.quarter_bytes(), 0);
        for holders in [4, 2, 1] {
            let held = || fields.iter().filter(|field| field.2.min(4) == holders);
            let bits = |&(_, integer, count): &(Field, Integer, u32)| count / holders * 2 * integer.bits();
            let stream = Stream { offset, holders, share_bytes: held().map(bits).sum::<u32>().div_ceil(16) * 2 };
            let mut share_bit = 0;
            for held @ &(field, integer, count) in held() {
                places.push(Place { field, integer, entries: count / holders, stream, share_bit, earlier_words });
                share_bit += bits(held);
            }
            (offset, earlier_words) = (stream.end(), earlier_words + stream.words());
        }
        places
    }

    pub(crate) fn place(self, field: Field) -> Place {
        self.places().into_iter().find(|place| place.field == field).expect("the format has the field")
    }

    pub(crate) fn header_streams(self) -> Vec<Stream> {
        self.places().into_iter().filter(|place| place.share_bit == 0).map(|place| place.stream).collect()
    }

    /// Where the number for one of a holder's groups starts in the words of all the header's streams.
    pub(crate) fn group_start(self, field: Field, row: u32, group: u32) -> u32 {
        let place = self.place(field);
        place.start(row, group * place.entries / self.groups_per_quarter())
    }
}
