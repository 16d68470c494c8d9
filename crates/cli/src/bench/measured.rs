//! What a benchmark finds out about one call, and the cells that show it.

use super::timing::Timing;
use crate::table::Cell;
use kukri::Ceilings;

pub struct Measured {
    /// All that the call must read and write, once each.
    pub bytes: usize,
    /// A multiply-add counts as two.
    pub operations: f64,
    pub ceilings: Ceilings,
    pub timing: Timing,
    pub error: f64,
    pub bound: f64,
}

impl Measured {
    pub fn passed(&self) -> bool {
        self.error <= self.bound
    }

    pub fn microseconds(&self) -> Cell {
        Cell::decimal(self.timing.seconds * 1e6, 2)
    }

    pub fn gb_per_s(&self) -> Cell {
        Cell::decimal(self.bytes as f64 / self.timing.seconds / 1e9, 1)
    }

    pub fn tflop_per_s(&self) -> Cell {
        Cell::decimal(self.operations / self.timing.seconds / 1e12, 3)
    }

    /// Operations for each byte.
    pub fn intensity(&self) -> f64 {
        self.operations / self.bytes as f64
    }

    /// The share of whichever ceiling is nearer.
    pub fn ceiling_share(&self) -> Cell {
        let memory_seconds = self.bytes as f64 / self.ceilings.bytes_per_second;
        let share = memory_seconds.max(self.operations / self.ceilings.operations_per_second) / self.timing.seconds;
        Cell::shown_as(share, format!("{:.0}%", share * 100.0))
    }

    pub fn error(&self) -> Cell {
        Cell::shown_as(self.error, format!("{:.1e}", self.error))
    }
}
