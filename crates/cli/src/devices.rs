//! `kukri devices`.

use crate::table::{Cell, Column, Output};
use anyhow::Result;
use kukri::{Device, DeviceInfo};

const COLUMNS: &[Column<DeviceInfo>] = &[
    ("device", |info| Cell::text(info.id)),
    ("name", |info| Cell::text(&info.name)),
    ("compute_capability", |info| {
        Cell::optional(info.compute_capability, |(major, minor)| Cell::text(format!("{major}.{minor}")))
    }),
    ("processors", |info| Cell::optional(Some(info.processors).filter(|&count| count > 0), Cell::integer)),
    ("memory_mib", |info| Cell::integer(info.memory_bytes >> 20)),
    ("cache_mib", |info| Cell::optional((info.processors > 0).then_some(info.cache_bytes >> 20), Cell::integer)),
    ("kernels", |info| Cell::shown_as(info.kernels.as_slice(), info.kernels.join(", "))),
];

pub fn run(output: Output) -> Result<()> {
    let infos = Device::list()?.into_iter().map(|id| Device::open(id)?.info()).collect::<Result<Vec<_>, _>>()?;
    output.print(COLUMNS, &infos)
}
