//! Measures the planner's other choices where they will run: among a graph's other steps.

mod knobs;
mod plans;

use super::Graph;
use crate::Result;
use crate::backend::median;
use std::path::PathBuf;
use std::time::Duration;

/// Runs in one timing.
const SAMPLES: usize = 3;
/// The best is then timed this often, in turn with the present choice, since the clocks drift.
const ROUNDS: usize = 8;
/// A gain counts from this many standard errors on, and from this share of the time.
const CONFIDENCE: f64 = 3.0;
const LEAST_GAIN: f64 = 1e-3;

/// What the best other choice for one product did to the time of the graphs that have it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// On Metal and Vulkan, whose settings hold for all, the two values.
    pub product: String,
    /// `slices of K`, which serve from 1 to 16 tokens, or `tile`; or the name of a [`crate::portable::Knob`].
    pub setting: &'static str,
    /// The share of the time that it saved.
    pub gain: f64,
    /// The standard error of that.
    pub noise: f64,
    /// Whether it went into the profile.
    pub kept: bool,
}

/// Tunes graphs on one GPU, and saves a profile, whose path it returns.
///
/// Graphs pick the profile up from then on, in any process. On CUDA a token keeps the same bits alone and among
/// up to 16, though they may differ from those without a profile. The graphs run many times meanwhile.
pub fn tune(graphs: &[&Graph], report: impl FnMut(Trial)) -> Result<PathBuf> {
    let needs_one = || kukri_ops::Error::Setting("there is no graph to tune: record one first".into());
    let device = &graphs.first().ok_or_else(needs_one)?.device;
    graphs.iter().try_for_each(|graph| device.check_holds("a graph", &graph.device))?;
    device.immediate("tuning")?;
    match device.as_portable() {
        Ok(portable) => knobs::tune(portable, graphs, report),
        Err(_) => plans::tune(device, graphs, report),
    }
}

impl Trial {
    /// Times two choices in turn. Each gives its [`log_time`].
    fn between(
        product: String,
        setting: &'static str,
        present: impl Fn() -> Result<f64>,
        other: impl Fn() -> Result<f64>,
    ) -> Result<Trial> {
        // Each goes first in half of the rounds.
        let round = |round: usize| match round % 2 {
            0 => Ok(present()? - other()?),
            _ => Ok(-other()? + present()?),
        };
        let gains = (0..ROUNDS).map(round).collect::<Result<Vec<f64>>>()?;
        let mean = gains.iter().sum::<f64>() / ROUNDS as f64;
        let noise =
            (gains.iter().map(|gain| (gain - mean).powi(2)).sum::<f64>() / (ROUNDS * (ROUNDS - 1)) as f64).sqrt();
        let kept = mean > (CONFIDENCE * noise).max(LEAST_GAIN);
        Ok(Trial { product, setting, gain: -(-mean).exp_m1(), noise, kept })
    }
}

/// The mean logarithm of some recordings' times, so that each counts alike.
fn log_time<R>(recordings: &[R], time: impl Fn(&R, usize) -> Result<Vec<Duration>>) -> Result<f64> {
    let log = |recording| Ok(median(time(recording, SAMPLES)?).as_secs_f64().max(1e-9).ln());
    Ok(recordings.iter().map(log).sum::<Result<f64>>()? / recordings.len() as f64)
}
