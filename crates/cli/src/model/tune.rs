//! `kukri tune`.

use super::samples::{Stand, verify};
use super::{Flags, tokens};
use crate::progress::Progress;
use crate::table::{Cell, Column, Output};
use anyhow::{Result, ensure};
use kukri::{DeviceId, Trial};
use std::collections::BTreeSet;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Flags,
    /// -nv: the counts of tokens in a step to tune for
    #[arg(long, alias = "nv", value_delimiter = ',', default_value = "1,2,4,8,16,64,256", value_parser = tokens(1))]
    n_verify: Vec<usize>,
    /// Tokens that are in the cache beforehand
    #[arg(short, long, alias = "n-depth", default_value = "256", value_parser = tokens(0))]
    depth: usize,
}

const COLUMNS: &[Column<Trial>] = &[
    ("product", |trial| Cell::text(&trial.product)),
    ("setting", |trial| Cell::text(trial.setting)),
    ("gain", |trial| Cell::shown_as(trial.gain, format!("{:+.2}%", 100.0 * trial.gain))),
    ("noise", |trial| Cell::shown_as(trial.noise, format!("{:.2}%", 100.0 * trial.noise))),
    ("kept", |trial| Cell::shown_as(trial.kept, if trial.kept { "yes" } else { "no" }.into())),
];

pub fn run(args: &Args, output: Output) -> Result<()> {
    let counts = BTreeSet::from_iter(args.n_verify.iter().copied());
    let (opened, longest) = (args.model.open(|_, _| Ok(()))?.0, counts.last().copied().unwrap_or(1));
    ensure!(
        opened.device.id() != DeviceId::Cpu,
        "only a GPU's kernels have choices to tune: give --device cuda, metal or vulkan"
    );
    let model = opened.load(args.depth + longest)?;
    let mut stand = Stand::new(&model, args.depth, longest)?;
    for &count in &counts {
        stand.time([count; 2], 1, verify)?;
    }
    let graphs: Vec<_> = stand.session.graphs().take(counts.len()).collect();
    ensure!(
        longest <= model.chunk() && graphs.len() == counts.len(),
        "a session does not keep the graphs of all these steps at once: tune fewer or smaller counts, or raise -ub"
    );
    let mut path = None;
    output.print_as_far_as(COLUMNS, |trials| {
        let tune = || kukri::tune(&graphs, |trial| trials.push(trial));
        path = Some(Progress::during("compiling and measuring", tune)?);
        Ok(())
    })?;
    path.into_iter()
        .try_for_each(|path| output.append(&format!("The profile is {path:?}. Delete it to undo the tuning.")))
}
