//! `kukri verify-bench`: what it costs to check a draft of tokens, with all their logits on the host.

mod plot;

use super::samples::{Stand, Times, milliseconds, verify};
use super::{Flags, tokens};
use crate::progress::Progress;
use crate::table::{Cell, Column, Output};
use anyhow::{Result, anyhow, ensure};
use kukri::Profile;
use kukri_models::Wanted;
use std::{fs, path::PathBuf, time::Duration};

/// The chances that a token of a draft is right, if those before it are.
const ACCEPTANCE_RATES: [f64; 4] = [0.5, 0.7, 0.8, 0.9];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Flags,
    /// Tokens that are in the cache beforehand
    #[arg(short, long, alias = "n-depth", value_delimiter = ',', default_value = "256,1024", value_parser = tokens(0))]
    depth: Vec<usize>,
    /// -nv: tokens to verify at once
    #[arg(long, alias = "nv", value_delimiter = ',', default_value = "1,2,4,8,16,32,64,128,256", value_parser = tokens(1))]
    n_verify: Vec<usize>,
    /// Times that each row is measured
    #[arg(short, long, default_value = "10", value_parser = tokens(1))]
    repetitions: usize,
    /// Split the time into products, attention and the rest
    #[arg(long)]
    profile: bool,
    /// Draw the curves against the hardware's limit
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

struct Row {
    depth: usize,
    tokens: usize,
    times: Times,
    /// The mean seconds of one token at this depth.
    single: f64,
    /// The seconds that the device's ceilings allow.
    limit: f64,
    profile: Option<Profile>,
}

const COLUMNS: &[Column<Row>] = &[
    ("depth", |row| Cell::integer(row.depth)),
    ("n_verify", |row| Cell::integer(row.tokens)),
    ("avg_ms", |row| milliseconds(row.times.mean)),
    ("t/s", |row| Cell::decimal(row.tokens as f64 / row.times.mean, 1)),
    ("stddev_ms", |row| milliseconds(row.times.deviation)),
    ("relative_cost", |row| Cell::decimal(row.relative_cost(), 2)),
    ("limit_share", |row| {
        Cell::shown_as(row.limit / row.times.mean, format!("{:.0}%", 100.0 * row.limit / row.times.mean))
    }),
    ("median_ms", |row| milliseconds(row.times.median)),
    ("products_ms", |row| row.part(|profile| profile.products)),
    ("attention_ms", |row| row.part(|profile| profile.attention)),
    ("rest_ms", |row| row.part(|profile| profile.rest)),
    ("host_ms", |row| {
        let whole = Duration::from_secs_f64(row.times.mean);
        row.part(|profile| whole.saturating_sub(profile.products + profile.attention + profile.rest))
    }),
];

pub fn run(args: &Args, output: Output) -> Result<()> {
    let unwritable =
        |path: &PathBuf, error| anyhow!("cannot write {path:?}: {error}: check the folder and its permissions");
    let is_svg = |path: &PathBuf| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("svg"));
    ensure!(args.plot.as_ref().is_none_or(is_svg), "the plot is an SVG file: end its name with .svg");
    let longest = args.n_verify.iter().copied().max().unwrap_or(1);
    let context = longest + args.depth.iter().max().unwrap_or(&0);
    let (opened, ()) = args.model.open(|_, _| Ok(()))?;
    opened.source.check(&opened.device, &opened.options(context))?;
    if let Some(path) = &args.plot {
        fs::File::options().append(true).create(true).open(path).map_err(|error| unwritable(path, error))?;
    }
    // The measurement borrows memory that the model may need.
    let ceilings = opened.device.measure_ceilings()?;
    let model = opened.load(context)?;
    let chunk = model.chunk();
    ensure!(!args.profile || longest <= chunk, "--profile takes one step, of up to {chunk} tokens: raise -ub");

    let rows = output.print_as_far_as(COLUMNS, |rows| {
        let (progress, total) = (Progress::of_items("compiling and measuring"), args.depth.len() * args.n_verify.len());
        for &depth in &args.depth {
            progress.update(rows.len() as u64, total as u64);
            let mut stand = Stand::new(&model, depth, longest)?;
            let single = stand.time([1; 2], args.repetitions, verify)?;
            for &tokens in &args.n_verify {
                let times = if tokens == 1 { single } else { stand.time([tokens; 2], args.repetitions, verify)? };
                let graph = stand.session.prepare(depth, tokens, Wanted::Logits(tokens))?;
                let profile = args.profile.then(|| graph.profile()).transpose()?;
                let limit = model.work(tokens, depth).seconds_at(&ceilings);
                rows.push(Row { depth, tokens, times, single: single.mean, limit, profile });
                progress.update(rows.len() as u64, total as u64);
            }
        }
        Ok(())
    })?;

    let curves: Vec<&[Row]> = rows.chunks(args.n_verify.len()).collect();
    if let Some(path) = &args.plot {
        fs::write(path, plot::svg(&model.device().info()?.name, &curves)?).map_err(|error| unwritable(path, error))?;
    }
    let advice = curves.iter().flat_map(|curve| ACCEPTANCE_RATES.map(|rate| best_draft(curve, rate)));
    output.append(&format!("Best draft lengths, if drafting is free:\n{}", advice.collect::<Vec<_>>().join("\n")))
}

/// Of N tokens that are verified, the first is the model's own and N - 1 are the draft.
fn best_draft(curve: &[Row], rate: f64) -> String {
    let gain = |row: &Row| (row.tokens - 1, (1.0 - rate.powf(row.tokens as f64)) / (1.0 - rate) / row.relative_cost());
    let (draft, gain) = curve.iter().map(gain).fold((0, 1.0), |best, next| if next.1 > best.1 { next } else { best });
    let (depth, percent) = (curve[0].depth, rate * 100.0);
    format!("- depth {depth}, acceptance {percent:.0}%: draft {draft}, for {gain:.2}x the speed of plain decoding")
}

impl Row {
    fn relative_cost(&self) -> f64 {
        self.times.mean / self.single
    }

    fn part(&self, time: impl Fn(Profile) -> Duration) -> Cell {
        Cell::optional(self.profile, |profile| milliseconds(time(profile).as_secs_f64()))
    }
}
