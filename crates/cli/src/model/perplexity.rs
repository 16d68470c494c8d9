//! `kukri perplexity`.

use super::{Flags, tokens};
use crate::progress::Progress;
use crate::table::{Cell, Column, Output};
use anyhow::{Result, anyhow, ensure};
use kukri_models::{Perplexity, PerplexityText, Session};
use std::{fs, path::PathBuf};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Flags,
    /// A text, in UTF-8
    #[arg(short, long)]
    file: PathBuf,
    /// The tokens in a window, whose second half is predicted
    #[arg(short, long, value_name = "TOKENS", default_value = "512", value_parser = tokens(4))]
    ctx_size: usize,
    /// Use only that many windows
    #[arg(long, value_name = "N", value_parser = tokens(1))]
    chunks: Option<usize>,
}

struct Row {
    windows: usize,
    context: usize,
    sums: Perplexity,
}

const COLUMNS: &[Column<Row>] = &[
    ("chunks", |row| Cell::integer(row.windows)),
    ("n_ctx", |row| Cell::integer(row.context)),
    ("predicted", |row| Cell::integer(row.sums.tokens)),
    ("perplexity", |row| Cell::decimal(row.sums.value(), 4)),
    ("uncertainty", |row| Cell::decimal(row.sums.uncertainty(), 4)),
];

pub fn run(args: &Args, output: Output) -> Result<()> {
    let (file, context) = (&args.file, args.ctx_size);
    let bytes = fs::read(file).map_err(|error| anyhow!("{file:?}: {error}: check the path and its permissions"))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{file:?} is not UTF-8 text: save it as that");
    // As a file that is opened as text reads on Windows, so that the figure does not depend on where it was saved.
    let text = text.replace("\r\n", "\n");
    // llama.cpp drops the line break that ends a file.
    let text = text.strip_suffix('\n').unwrap_or(&text);
    let (opened, text) = args.model.open(|_, tokenizer| Ok(PerplexityText::new(&tokenizer()?, text, context)?))?;

    let model = opened.load(context)?;
    let (mut session, mut sums) = (Session::new(&model)?, Perplexity::default());
    let (windows, progress) =
        (text.windows().len().min(args.chunks.unwrap_or(usize::MAX)), Progress::of_items("predicting"));
    for (index, window) in text.windows().take(windows).enumerate() {
        progress.update(index as u64, windows as u64);
        sums.add(&mut session, window)?;
    }
    drop(progress);
    output.print(COLUMNS, &[Row { windows, context, sums }])?;
    output.append(&format!("perplexity: {:.4}", sums.value()))
}
