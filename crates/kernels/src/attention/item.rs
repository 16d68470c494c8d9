//! A block's unit of work: a tile of rows, one split of the keys, and which keys the rows can see.

use super::{Arguments, ArgumentsExpand, Rows};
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
impl Item {
    /// Neighbours read the same keys, in sections that stay in L2. Later rows see more keys, so the sections run
    /// through them up and down in turn, and the last ends on the shortest.
    pub fn numbered(index: u32, arguments: &Arguments) -> Item {
        let (readers, section_items) = (arguments.readers(), arguments.section * arguments.row_tiles);
        let first_reader = index / section_items * arguments.section;
        let (width, within) = (min(arguments.section, readers - first_reader), index % section_items);
        let (reader, rank) = (first_reader + within % width, within / width);
        let descends = ((readers - 1 - first_reader) / arguments.section).is_multiple_of(2);
        let row_tile = select(descends, arguments.row_tiles - 1 - rank, rank);
        let (kv_head, outer) = (reader % arguments.kv_heads, reader / arguments.kv_heads);
        Item::new(outer / arguments.splits, kv_head, row_tile, outer % arguments.splits, arguments)
    }

    pub fn new(entry: u32, kv_head: u32, row_tile: u32, split: u32, arguments: &Arguments) -> Item {
        let queries = length(&arguments.query_lengths, entry, arguments.queries);
        let keys = length(&arguments.key_lengths, entry, arguments.keys);
        let first_query = row_tile * arguments.tile_rows / arguments.group;
        let end_query = min(((row_tile + 1) * arguments.tile_rows).div_ceil(arguments.group), queries);
        Item { entry, kv_head, row_tile, split, queries, keys, first_query, end_query }
    }

    /// The tile's row number `index`. Its query may lie past the last.
    pub fn row(&self, index: u32, arguments: &Arguments) -> Row {
        let packed = self.row_tile * arguments.tile_rows + index;
        let head = self.kv_head * arguments.group + packed % arguments.group;
        Row { entry: self.entry, head, query: packed / arguments.group }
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
        rows.at(self.entry / arguments.sharers, self.kv_head, 0u32)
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
impl Arguments {
    /// How many items there are for each tile of rows.
    pub fn readers(&self) -> u32 {
        self.batch * self.kv_heads * self.splits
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
        let given = i32::reinterpret(load::<u64, u32>(lengths.at(entry, 0u32, 0u32), 4u32));
        length = min(u32::reinterpret(max(given, 0i32)), most);
    }
    length
}
