//! `kukri run`.

use super::{Flags, tokens};
use crate::progress::Progress;
use crate::{report, table};
use anyhow::{Result, ensure};
use kukri::DeviceId;
use kukri_models::{Sampler, Session};
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

/// A graph that takes longer than this had kernels to compile, and the next should not stall the text.
/// Otherwise the graph for decoding waits until the first token is out.
const COMPILING: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Flags,
    /// A message to the model, or with --raw the text to continue
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to generate
    #[arg(short, long, value_name = "N", default_value = "512", value_parser = tokens(1))]
    n_predict: usize,
    /// The most tokens of prompt and reply together [default: the model's]
    #[arg(short, long, value_name = "TOKENS", value_parser = tokens(1))]
    ctx_size: Option<usize>,
    /// The temperature; 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value = "0", allow_negative_numbers = true)]
    temp: f32,
    /// Makes sampling repeatable [default: random]
    #[arg(short, long)]
    seed: Option<u64>,
    /// Skip the model's chat template
    #[arg(long)]
    raw: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let started = Instant::now();
    let mut sampler = Sampler::new(args.temp, args.seed.unwrap_or_else(rand::random))?;
    let (opened, (tokenizer, prompt, most)) = args.model.open(|config, tokenizer| {
        let tokenizer = tokenizer()?;
        let prompt = if args.raw { tokenizer.encode(&args.prompt) } else { tokenizer.encode_chat(&args.prompt) }?;
        let (count, most) = (prompt.len(), config.context.min(args.ctx_size.unwrap_or(usize::MAX)));
        ensure!(count > 0, "the prompt has no tokens: give some text with -p");
        ensure!(count <= most, "the prompt has {count} tokens, more than the context of {most}: shorten it");
        Ok((tokenizer, prompt, most))
    })?;
    let (count, checked) = (prompt.len(), started.elapsed());

    // The last token is printed, and never enters the cache.
    let model = opened.load(most.min(count + args.n_predict - 1))?;
    let (mut session, loaded) = (Session::new(&model)?, started.elapsed());
    let (wanted, decodes) = (sampler.wanted(), session.context() > count);
    let mut prepare = || -> Result<()> {
        session.prepare(0, count, wanted)?;
        if decodes && started.elapsed() - loaded > COMPILING {
            session.prepare(count, 1, wanted)?;
        }
        Ok(())
    };
    if model.device().id() == DeviceId::Cpu { prepare() } else { Progress::during("compiling kernels", prepare) }?;

    let ready = started.elapsed();
    let mut token = sampler.next(&mut session, &prompt)?;
    let (first, mut text, is_terminal) = (started.elapsed(), tokenizer.stream(&prompt), io::stdout().is_terminal());
    let mut decoding = None;
    while !tokenizer.is_end(token) {
        let mut piece = text.push(token)?;
        // A model's text must not drive the terminal.
        piece.retain(|c| !is_terminal || !c.is_control() || c == '\n' || c == '\t');
        if !table::write(&piece)? || session.length() == session.context() {
            break;
        }
        if decoding.is_none() {
            decoding = Some(session.prepare(count, 1, wanted).map(|_| Instant::now())?);
        }
        token = sampler.next(&mut session, &[token])?;
    }
    let (decoded, decoding) = (session.length() - count, decoding.map(|start| start.elapsed()));
    table::write("\n")?;

    if !tokenizer.is_end(token) && session.length() == most && decoded + 1 < args.n_predict {
        report("note", format!("the reply filled the context of {most} tokens"));
    }
    let [opening, loading, kernels] = [checked, loaded - checked, ready - loaded].map(|time| time.as_secs_f64());
    report(
        &model.device().id().to_string(),
        format!("opening {opening:.2} s, loading {loading:.2} s, graphs {kernels:.2} s"),
    );
    report("prompt", rate(count, first - ready));
    report("first token", format!("{:.2} s from the start", first.as_secs_f64()));
    if let Some(time) = decoding {
        report("decode", rate(decoded, time));
    }
    Ok(())
}

fn rate(tokens: usize, time: Duration) -> String {
    format!("{tokens} tokens in {:.1} ms, {:.1} tokens/s", time.as_secs_f64() * 1e3, tokens as f64 / time.as_secs_f64())
}
