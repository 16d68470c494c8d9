//! `logits MODEL TEXT_FILE [COUNT OUTPUT]`, for comparing with other libraries.
//!
//! Prints the text's tokens as JSON, and writes the logits of the first COUNT as little-endian f32, from a cache of f32.

use kukri::{DType, Device, Format};
use kukri_models::{Model, Options, Session, Source, Tokenizer};
use std::{env, error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [model, text, rest @ ..] = &arguments[..] else { return Err("give a model and a text file".into()) };
    let tokens = Tokenizer::open(model)?.encode(&fs::read_to_string(text)?)?;
    println!("{tokens:?}");

    let [count, output] = rest else { return Ok(()) };
    let (count, f32) = (tokens.len().min(count.parse()?), Format::Dense(DType::F32));
    let options = Options { keys: f32, values: f32, ..Options::with_context(count) };
    let model = Model::load(&Source::open(model)?, &Device::best()?, &options, |_, _| ())?;
    let mut session = Session::new(&model)?;
    let bytes = session.logits(&tokens[..count], count)?.iter().flat_map(|logit| logit.to_le_bytes());
    Ok(fs::write(output, Vec::from_iter(bytes))?)
}
