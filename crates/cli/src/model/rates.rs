//! `kukri bench model`.

use super::samples::{Stand, Times, milliseconds};
use super::{Flags, tokens};
use crate::progress::Progress;
use crate::table::{Cell, Column, Output};
use anyhow::{Result, anyhow};
use kukri_models::Session;

/// Enough to record and warm the graph of one token.
const WARM_UP_STEPS: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Flags,
    /// The lengths of prompts; 0 for none
    #[arg(short = 'p', long, value_delimiter = ',', default_value = "512", value_parser = tokens(0))]
    n_prompt: Vec<usize>,
    /// Tokens to decode, one at a time; 0 for none
    #[arg(short, long, value_delimiter = ',', default_value = "128", value_parser = tokens(0))]
    n_gen: Vec<usize>,
    /// Tokens that are in the cache beforehand
    #[arg(short, long, alias = "n-depth", value_delimiter = ',', default_value = "0", value_parser = tokens(0))]
    depth: Vec<usize>,
    /// Times that each row is measured
    #[arg(short, long, default_value = "5", value_parser = tokens(1))]
    repetitions: usize,
}

/// One of its two counts is zero.
struct Row {
    prompt: usize,
    decoded: usize,
    depth: usize,
    times: Times,
}

const COLUMNS: &[Column<Row>] = &[
    ("n_prompt", |row| Cell::integer(row.prompt)),
    ("n_gen", |row| Cell::integer(row.decoded)),
    ("depth", |row| Cell::integer(row.depth)),
    ("tokens_per_second", |row| Cell::decimal((row.prompt + row.decoded) as f64 / row.times.mean, 1)),
    ("avg_ms", |row| milliseconds(row.times.mean)),
    ("stddev_ms", |row| milliseconds(row.times.deviation)),
    ("median_ms", |row| milliseconds(row.times.median)),
];

pub fn run(args: &Args, output: Output) -> Result<()> {
    let all = args.n_prompt.iter().map(|&prompt| (prompt, 0)).chain(args.n_gen.iter().map(|&decoded| (0, decoded)));
    let tests: Vec<_> = all.filter(|&test| test != (0, 0)).collect();
    let longest = tests.iter().map(|(prompt, decoded)| prompt + decoded).max();
    let longest = longest.ok_or_else(|| anyhow!("there is nothing to measure: give -p or -n a count above 0"))?;
    let model = args.model.open(|_, _| Ok(()))?.0.load(longest + args.depth.iter().max().unwrap_or(&0))?;

    let measure = |rows: &mut Vec<Row>| {
        let progress = Progress::of_items("compiling and measuring");
        for &depth in &args.depth {
            progress.update(rows.len() as u64, (args.depth.len() * tests.len()) as u64);
            let mut stand = Stand::new(&model, depth, longest)?;
            for &(prompt, decoded) in &tests {
                let counts = if prompt > 0 { [prompt; 2] } else { [decoded, decoded.min(WARM_UP_STEPS)] };
                let work = |session: &mut Session, tokens: &[u32]| {
                    tokens.chunks(prompt.max(1)).try_for_each(|step| session.likeliest(step).map(drop))
                };
                rows.push(Row { prompt, decoded, depth, times: stand.time(counts, args.repetitions, work)? });
                progress.update(rows.len() as u64, (args.depth.len() * tests.len()) as u64);
            }
        }
        Ok(())
    };
    output.print_as_far_as(COLUMNS, measure).map(drop)
}
