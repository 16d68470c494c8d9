//! Which scale each column has, as blocks that a format can hold.

use super::{Result, mismatch, variant};
use crate::Group;

#[derive(Debug)]
pub struct Groups {
    /// The largest block that never spans two of the layer's groups.
    pub block: Group,
    /// The columns in each group, once the columns are sorted by group.
    lens: Vec<usize>,
    /// Each column's group, where they are not sorted already.
    scattered: Option<Vec<u32>>,
}

impl Groups {
    /// Groups of `len` consecutive columns. The last may be shorter.
    pub fn consecutive(columns: usize, len: usize) -> Result<Groups> {
        Groups::new(columns, (0..columns).step_by(len).map(|start| len.min(columns - start)).collect(), None)
    }

    /// From a `g_idx`, which gives each column one of `count` groups. Flags in the settings do not tell if it is sorted.
    pub fn indexed(columns: usize, count: usize, index: &[i64]) -> Result<Groups> {
        if index.len() != columns {
            return Err(mismatch(format!("its g_idx lists {} columns, not {columns}", index.len())));
        }
        let mut lens = vec![0; count];
        for &group in index {
            let len = usize::try_from(group).ok().and_then(|group| lens.get_mut(group));
            *len.ok_or_else(|| mismatch(format!("its g_idx names group {group}, of {count}")))? += 1;
        }
        Groups::new(columns, lens, (!index.is_sorted()).then(|| index.iter().map(|&group| group as u32).collect()))
    }

    fn new(columns: usize, lens: Vec<usize>, scattered: Option<Vec<u32>>) -> Result<Groups> {
        if !columns.is_multiple_of(32) || u32::try_from(columns.max(lens.len())).is_err() {
            return Err(variant(format!("rows of {columns} weights, where a multiple of 32 below 2^32 is needed")));
        }
        let misfit = |block: usize| lens.iter().find(|len| !len.is_multiple_of(block));
        let block = match misfit(32) {
            Some(len) => return Err(variant(format!("groups of {len} weights, where a multiple of 32 is needed"))),
            None if lens.len() == 1 => Group::Row,
            None if misfit(128).is_none() => Group::Of128,
            None if misfit(64).is_none() => Group::Of64,
            None => Group::Of32,
        };
        Ok(Groups { block, lens, scattered })
    }

    pub fn count(&self) -> usize {
        self.lens.len()
    }

    /// The group of each block of `block_len` sorted columns.
    pub fn of_blocks(&self, block_len: usize) -> Vec<usize> {
        self.lens.iter().enumerate().flat_map(|(group, len)| std::iter::repeat_n(group, len / block_len)).collect()
    }

    /// The columns sorted by group, unless they are so already.
    pub fn order(&self) -> Option<Vec<u32>> {
        let groups = self.scattered.as_ref()?;
        let mut order: Vec<u32> = (0..groups.len() as u32).collect();
        order.sort_by_key(|&column| groups[column as usize]);
        Some(order)
    }
}
