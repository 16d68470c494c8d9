//! A block's unit of work: a tile of rows, one split of the keys, and which keys the rows can see.

use super::{Arguments, Rows};
use crate::ptx::*;
use cubecl::prelude::*;

/// A run of keys, which may be empty but does not end before it starts.
#[derive(CubeType)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

/// One query of one head.
#[derive(CubeType)]
pub struct Row {
    pub entry: u32,
    pub head: u32,
    pub query: u32,
}

/// How many queries and keys an entry has, as one thread has read them. They may be out of range.
#[derive(CubeType)]
pub struct Lengths {
    pub queries: u32,
    pub keys: u32,
}

/// Which item it is.
#[derive(CubeType)]
pub struct Place {
    pub entry: u32,
    pub kv_head: u32,
    pub row_tile: u32,
    pub split: u32,
}

#[derive(CubeType)]
pub struct Item {
    pub entry: u32,
    pub kv_head: u32,
    pub row_tile: u32,
    pub split: u32,
    /// The entry's own lengths.
    pub queries: u32,
    pub keys: u32,
    /// The tile's queries that lie within that length.
    pub first_query: u32,
    pub end_query: u32,
}

#[cube]
impl Lengths {
    /// Until the previous kernel has ended they are only a guess.
    pub fn read(entry: u32, arguments: &Arguments) -> Lengths {
        let queries = length(&arguments.query_lengths, entry, arguments.queries.value);
        Lengths { queries, keys: length(&arguments.key_lengths, entry, arguments.keys) }
    }

    /// It is apart from the reading, so that other loads can set out in between.
    pub fn clamped(&self, arguments: &Arguments) -> Lengths {
        Lengths { queries: clamped(self.queries, arguments.queries.value), keys: clamped(self.keys, arguments.keys) }
    }
}

#[cube]
impl Place {
    /// Neighbours read the same keys, in sections that stay in L2. Later rows see more keys, so the sections run
    /// through them up and down in turn, and the last ends on the shortest.
    pub fn numbered(index: u32, arguments: &Arguments) -> Place {
        let (section, within) =
            (arguments.section_items.wide_quotient(index), arguments.section_items.wide_remainder(index));
        let (later, full, last) = (arguments.sections - 1 - section, &arguments.section, &arguments.last_section);
        let rank = select(later > 0, full.wide_quotient(within), last.wide_quotient(within));
        let reader = section * full.value + within - rank * select(later > 0, full.value, last.value);
        let row_tile = select(later.is_multiple_of(2), arguments.row_tiles - 1 - rank, rank);
        let (kv_head, outer) = (arguments.kv_heads.wide_remainder(reader), arguments.kv_heads.wide_quotient(reader));
        let (entry, split) = (arguments.splits.wide_quotient(outer), arguments.splits.wide_remainder(outer));
        Place { entry, kv_head, row_tile, split }
    }

    /// Where a cache's rows are one tile, and its splits are neighbours.
    pub fn among_splits(index: u32, arguments: &Arguments) -> Place {
        let (split, cache) = (arguments.splits.wide_remainder(index), arguments.splits.wide_quotient(index));
        let (entry, kv_head) = (arguments.kv_heads.wide_quotient(cache), arguments.kv_heads.wide_remainder(cache));
        Place { entry, kv_head, row_tile: 0u32, split }
    }

    /// How many of the tile's rows have a place in the output.
    pub fn rows(&self, arguments: &Arguments) -> u32 {
        min(arguments.queries.value * arguments.group.value - self.row_tile * arguments.tile_rows, arguments.tile_rows)
    }

    /// The previous kernel has ended.
    pub fn item(&self, arguments: &Arguments) -> Item {
        Item::new(self, &Lengths::read(self.entry, arguments), arguments)
    }
}

#[cube]
impl Item {
    /// A whole warp makes it together.
    pub fn new(place: &Place, lengths: &Lengths, arguments: &Arguments) -> Item {
        let (entry, kv_head, row_tile, split) = (place.entry, place.kv_head, place.row_tile, place.split);
        let lengths = lengths.clamped(arguments);
        // What comes from a shuffle is known to be the same in all lanes, and can stay in the warp's own registers.
        let (queries, keys) = (shuffle(lengths.queries, 0u32, 32u32), shuffle(lengths.keys, 0u32, 32u32));
        let first_query = arguments.group.wide_quotient(row_tile * arguments.tile_rows);
        let end_query = min(arguments.group.wide_quotient((row_tile + 1) * arguments.tile_rows - 1) + 1, queries);
        Item { entry, kv_head, row_tile, split, queries, keys, first_query, end_query }
    }

    /// The tile's row number `index`. Its query may lie past the last.
    pub fn row(&self, index: u32, arguments: &Arguments) -> Row {
        let packed = self.row_tile * arguments.tile_rows + index;
        let head = self.kv_head * arguments.group.value + arguments.group.wide_remainder(packed);
        Row { entry: self.entry, head, query: arguments.group.wide_quotient(packed) }
    }

    /// As [`kukri_ops::AttentionOp::visible`].
    pub fn visible(&self, query: u32, arguments: &Arguments) -> Span {
        let end = min(less(self.keys + query + arguments.after + 1, self.queries), self.keys);
        Span { start: min(less(self.keys + query, self.queries + arguments.before), end), end }
    }

    /// The keys within reach of some of the tile's queries.
    pub fn reach(&self, arguments: &Arguments) -> Span {
        let (first, last) = (self.visible(self.first_query, arguments), self.visible(self.end_query - 1, arguments));
        Span { start: first.start, end: select(self.first_query < self.end_query, last.end, first.start) }
    }

    /// The keys within reach of all of them.
    pub fn common_reach(&self, arguments: &Arguments) -> Span {
        let (first, last) = (self.visible(self.first_query, arguments), self.visible(self.end_query - 1, arguments));
        Span { start: min(last.start, first.end), end: first.end }
    }

    /// Where the item's keys or values start.
    pub fn cache(&self, rows: &Rows, arguments: &Arguments) -> u64 {
        rows.at(arguments.sharers.wide_quotient(self.entry), self.kv_head, 0u32)
    }
}

#[cube]
impl Span {
    pub fn holds(&self, key: u32) -> bool {
        key - self.start < self.end - self.start
    }

    pub fn holds_all(&self, first: u32, #[comptime] count: u32) -> bool {
        self.start <= first && first + count <= self.end
    }
}

#[cube]
impl Row {
    pub fn within(&self, rows: &Rows) -> u64 {
        rows.at(self.entry, self.head, self.query)
    }
}

#[cube]
fn less(a: u32, b: u32) -> u32 {
    max(a, b) - b
}

#[cube]
fn length(lengths: &Rows, entry: u32, most: u32) -> u32 {
    let mut length = most;
    if lengths.address != 0 {
        length = load_afresh::<u64, u32>(true, lengths.at(entry, 0u32, 0u32), 4u32);
    }
    length
}

#[cube]
fn clamped(length: u32, most: u32) -> u32 {
    min(u32::reinterpret(max(i32::reinterpret(length), 0i32)), most)
}
