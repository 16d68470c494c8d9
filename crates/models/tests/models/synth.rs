//! Synthetic models.

use crate::{Outcome, Suite, assert_refused};
use kukri::formats::Checkpoint;
use kukri::{DType, Format};
use kukri_models::{Config, Source, synth};
use tempfile::NamedTempFile;

pub fn register(suite: &mut Suite) {
    for name in synth::MODELS {
        suite.add(format!("{name}_reads_back_as_it_was_written"), move || {
            let source = Source::open(small(name, "q4_k_m")?.path())?;
            let mut expected = shrunk(name)?;
            expected.rope.rotated = Some(expected.head_size);
            assert_eq!(source.config(), &expected);
            assert_eq!(source.tokenizer()?.encode_prose(" ab!")?.last_chunk(), Some(&[256 + 26 + 1, u32::from(b'!')]));
            Ok(())
        });
    }
    for (mix, format) in [("q4_k_m", Format::Q4_K), ("iq4_xs", Format::IQ4_XS), ("f16", Format::Dense(DType::F16))] {
        suite.add(format!("{mix}_weights_are_centred_and_of_a_trained_size"), move || {
            let checkpoint = Checkpoint::open(small("llama-3.1-8b", mix)?.path())?;
            let tensor = checkpoint.tensor("blk.1.ffn_up.weight")?;
            let weights = tensor.to_f32()?;
            let mean = |power| weights.iter().map(|weight| weight.powi(power)).sum::<f32>() / weights.len() as f32;
            assert!(tensor.format()? == format && mean(1).abs() < 1e-3 && (mean(2).sqrt() - 0.02).abs() < 1e-3);
            Ok(())
        });
    }
    suite.add("a_type_that_gguf_lacks_is_refused", || {
        assert_refused(small("llama-3.1-8b", "int4"), "cannot hold int4");
        Ok(())
    });
}

/// With the heads of the real model, but few of them.
fn shrunk(name: &str) -> Outcome<Config> {
    let mut config = synth::config(name)?;
    config.layers.truncate(2);
    (config.vocabulary, config.width, config.inner_width, config.heads, config.kv_heads) = (512, 256, 512, 4, 1);
    if config.experts.count > 0 {
        (config.experts.count, config.experts.used, config.experts.inner_width) = (16, 4, 256);
    }
    Ok(config)
}

pub fn small(name: &str, mix: &str) -> Outcome<NamedTempFile> {
    let file = NamedTempFile::new()?;
    synth::write(&shrunk(name)?, mix.parse()?, file.path(), |_, _| ())?;
    Ok(file)
}
