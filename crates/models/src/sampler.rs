//! Choosing the next token. Other strategies are llama.cpp's job.

use crate::{Error, Result, Session, Wanted};
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{SeedableRng, rngs::SmallRng};

/// Draws from the softmax of the logits over a temperature; at zero, takes the likeliest token.
pub struct Sampler {
    temperature: f32,
    rng: SmallRng,
}

impl Sampler {
    /// Fails if the temperature is negative or not finite.
    pub fn new(temperature: f32, seed: u64) -> Result<Sampler> {
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Error::Request(format!("the temperature is {temperature}: use 0 or a positive number")));
        }
        Ok(Sampler { temperature, rng: SmallRng::seed_from_u64(seed) })
    }

    /// What it asks of a session.
    pub fn wanted(&self) -> Wanted {
        if self.temperature == 0.0 { Wanted::Likeliest } else { Wanted::Logits(1) }
    }

    /// Appends `tokens` to the session, and chooses one to follow.
    pub fn next(&mut self, session: &mut Session, tokens: &[u32]) -> Result<u32> {
        if self.wanted() == Wanted::Likeliest {
            session.likeliest(tokens)
        } else {
            self.draw(session.logits(tokens, 1)?)
        }
    }

    fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let greatest = logits.iter().copied().fold(f32::MIN, f32::max);
        // Summed in f32, the tail of a large vocabulary would be lost.
        let weights = logits.iter().map(|logit| f64::from(((logit - greatest) / self.temperature).exp()));
        Ok(WeightedIndex::new(weights).map_err(|_| Error::NotFinite)?.sample(&mut self.rng) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_as_often_as_the_softmax_says() {
        let mut sampler = Sampler::new(0.5, 1).unwrap();
        let logits = [100.0, 100.0 + 3f32.ln() / 2.0, -1e30];
        let draws: Vec<u32> = (0..4000).map(|_| sampler.draw(&logits).unwrap()).collect();
        let count = |token| draws.iter().filter(|&&drawn| drawn == token).count();
        assert!(count(1).abs_diff(3000) < 100 && count(2) == 0);
        assert!(matches!(sampler.draw(&[0.0, f32::NAN]), Err(Error::NotFinite)));
    }
}
