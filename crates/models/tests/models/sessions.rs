//! A sequence that grows, and shrinks again.

use crate::logits::reference;
use crate::{Outcome, Suite, assert_refused, fixture, load, synth};
use kukri::{Device, Format};
use kukri_models::{Model, Options, Perplexity, Session};

pub fn register(suite: &mut Suite) {
    for name in ["llama-3.1-8b", "qwen3-30b-a3b"] {
        suite.add_for_each_device(format!("small_{name}_has_the_same_bits_alone_and_among_16"), move |device| {
            let file = synth::small(name, "q4_k_m")?;
            is_batch_invariant(&load(file.path(), device, Options::with_context(300))?)
        });
    }
    suite.add_for_each_device("a_quantized_cache_has_the_same_bits_alone_and_among_16", |device| {
        let options = Options { keys: Format::Q8_0, values: Format::Q4_0, ..Options::with_context(300) };
        is_batch_invariant(&load(synth::small("llama-3.1-8b", "q4_k_m")?.path(), device, options)?)
    });
    suite.add_for_each_device("the_likeliest_token_has_the_greatest_logit", likeliest);
    suite.add("graphs_that_were_evicted_come_back", evictions);
    suite.add("perplexity_is_that_of_the_second_half", perplexity);
    suite.add("a_refused_call_leaves_the_session_as_it_was", refusals);
}

fn is_batch_invariant(model: &Model) -> Outcome {
    let (mut session, tokens) = (Session::new(model)?, Vec::from_iter((0..266).map(|index| index * 37 % 500)));
    let (prompt, draft) = tokens.split_at(250);
    session.feed(prompt)?;
    let together = session.logits(draft, draft.len())?.to_vec();
    assert!(together.iter().all(|logit| logit.is_finite()));

    session.truncate(prompt.len());
    for (index, expected) in together.chunks(model.config().vocabulary).enumerate() {
        let alone = session.logits(&draft[index..=index], 1)?;
        assert!(alone.iter().zip(expected).all(|(a, b)| a.to_bits() == b.to_bits()), "token {index}");
    }
    Ok(())
}

fn likeliest(device: &Device) -> Outcome {
    let options = Options { chunk: Some(12), ..Options::with_context(40) };
    let (model, (tokens, logits)) = (load(&fixture("llama"), device, options)?, reference("llama")?);
    let last = &logits[logits.len() - model.config().vocabulary..];
    let best = Session::new(&model)?.likeliest(&tokens)? as usize;
    assert!(last.iter().all(|&logit| logit <= last[best]));
    Ok(())
}

fn evictions() -> Outcome {
    let model = load(&fixture("llama"), &Device::cpu(), Options::with_context(64))?;
    let (mut session, tokens) = (Session::new(&model)?, Vec::from_iter(0..64));
    let mut last_logits = |count: usize| {
        session.truncate(0);
        session.logits(&tokens[..count], 1).map(<[f32]>::to_vec)
    };
    let first = (1..=64).map(&mut last_logits).collect::<Result<Vec<_>, _>>()?;
    assert_eq!([last_logits(1)?, last_logits(40)?], [first[0].clone(), first[39].clone()]);
    Ok(())
}

fn perplexity() -> Outcome {
    let (model, (tokens, logits)) =
        (load(&fixture("llama"), &Device::cpu(), Options::with_context(24))?, reference("llama")?);
    let rows = logits.chunks(model.config().vocabulary).zip(&tokens[1..]).skip(12);
    let chances = rows.map(|(row, &next)| row[next as usize].exp() / row.iter().map(|logit| logit.exp()).sum::<f32>());
    let expected = chances.map(f64::from).product::<f64>().powf(-1.0 / 11.0);

    let (mut session, mut sums) = (Session::new(&model)?, Perplexity::default());
    (0..2).try_for_each(|_| sums.add(&mut session, &tokens))?;
    assert!(sums.tokens == 22 && (sums.value() / expected - 1.0).abs() < 1e-3, "{sums:?}, {expected}");
    Ok(())
}

fn refusals() -> Outcome {
    let model = load(&fixture("llama"), &Device::cpu(), Options { chunk: Some(2), ..Options::with_context(8) })?;
    let mut session = Session::new(&model)?;
    session.feed(&[1, 2, 3])?;
    assert_refused(session.feed(&[0; 6]), "9 tokens do not fit in a context of 8");
    assert_refused(session.feed(&[1, 2, 64]), "token 64 is outside");
    assert_refused(session.likeliest(&[]), "too few");
    assert_refused(session.logits(&[1], 2), "too few");
    assert_refused(Session::with_context(&model, 9), "context of 8");
    assert_eq!((session.logits(&[4; 5], 0)?.len(), session.length()), (0, 8));
    Ok(())
}
