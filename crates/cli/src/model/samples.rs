//! Timing a model by the wall clock, on random tokens.

use crate::bench::median;
use crate::table::Cell;
use anyhow::Result;
use kukri_models::{Model, Session};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use std::time::{Duration, Instant};

/// A first run compiles, and the next ones wake the device, until they have taken this long.
const WARM_UP: Duration = Duration::from_millis(30);

/// A session that holds `depth` tokens whenever a sample begins.
pub struct Stand<'a> {
    pub session: Session<'a>,
    depth: usize,
    vocabulary: u32,
    rng: SmallRng,
    warm_up: Duration,
}

/// In seconds.
#[derive(Clone, Copy)]
pub struct Times {
    pub mean: f64,
    pub median: f64,
    pub deviation: f64,
}

impl<'a> Stand<'a> {
    pub fn new(model: &'a Model, depth: usize, most_tokens: usize) -> Result<Stand<'a>> {
        let (session, vocabulary) =
            (Session::with_context(model, depth + most_tokens)?, model.config().vocabulary as u32);
        let warm_up = model.device().portable_settings().map_or(WARM_UP, |_| kukri::portable::WAKING);
        let mut stand = Stand { session, depth, vocabulary, rng: SmallRng::seed_from_u64(0), warm_up };
        if depth > 0 {
            let tokens = stand.tokens(depth);
            stand.session.feed(&tokens)?;
        }
        Ok(stand)
    }

    /// Times `work` on `count` new tokens, after warming up on `warm_count`. It must wait for its result.
    pub fn time(
        &mut self,
        [count, warm_count]: [usize; 2],
        repetitions: usize,
        work: impl Fn(&mut Session, &[u32]) -> kukri_models::Result<()>,
    ) -> Result<Times> {
        let warm_up = self.warm_up;
        let mut sample = |count| -> Result<Duration> {
            let tokens = self.tokens(count);
            self.session.truncate(self.depth);
            let start = Instant::now();
            work(&mut self.session, &tokens)?;
            Ok(start.elapsed())
        };
        sample(warm_count)?;
        let start = Instant::now();
        while start.elapsed() < warm_up && repetitions > 1 {
            sample(warm_count)?;
        }
        let mut times = (0..repetitions).map(|_| sample(count)).collect::<Result<Vec<_>>>()?;
        let mean = times.iter().sum::<Duration>().as_secs_f64() / repetitions as f64;
        let squares: f64 = times.iter().map(|time| (time.as_secs_f64() - mean).powi(2)).sum();
        let deviation = (squares / (repetitions - 1).max(1) as f64).sqrt();
        Ok(Times { mean, median: median(&mut times).as_secs_f64(), deviation })
    }

    fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.rng.random_range(0..self.vocabulary)).collect()
    }
}

/// Checks a draft: every token's logits come to the host.
pub fn verify(session: &mut Session, tokens: &[u32]) -> kukri_models::Result<()> {
    session.logits(tokens, tokens.len()).map(drop)
}

pub fn milliseconds(seconds: f64) -> Cell {
    Cell::decimal(seconds * 1e3, 3)
}
