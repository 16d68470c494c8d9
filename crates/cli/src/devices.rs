//! `kukri devices`.

use crate::table::{Cell, Column, Output};
use anyhow::Result;
use kukri::{Device, DeviceInfo, Error, portable};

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
    let mut infos = Vec::new();
    for id in Device::list()? {
        match Device::open_unchecked(id) {
            // An old software rasterizer is common, and no reason to hide the rest.
            Err(error @ Error::Portable(portable::Error::Lacks { .. })) => eprintln!("Left out: {error}"),
            device => infos.push(device?.info()?),
        }
    }
    output.print(COLUMNS, &infos)
}
