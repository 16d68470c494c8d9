//! Measures the planner's other choices where they will run: among a graph's other steps.

use super::Graph;
use crate::backend::median;
use crate::cuda::{Choice, Cuda, Planner, Recording};
use crate::{Error, Result};
use kukri_kernels::linear::Question;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

/// How many other choices are tried, of a slicing and of a plan.
const SLICINGS: usize = 3;
const PLANS: usize = 7;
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
    pub product: String,
    /// `slices of K`, which serve from 1 to 16 tokens, or `tile`.
    pub setting: &'static str,
    /// The share of the time that it saved.
    pub gain: f64,
    /// The standard error of that.
    pub noise: f64,
    pub kept: bool,
}

/// Tunes the products of graphs on one GPU, and saves a profile, whose path it returns.
///
/// Graphs pick the profile up from then on, in any process. A token keeps the same bits alone and among
/// up to 16, though they may differ from those without a profile. The graphs run many times meanwhile.
pub fn tune(graphs: &[&Graph], mut report: impl FnMut(Trial)) -> Result<PathBuf> {
    let needs_one = || kukri_ops::Error::Setting("there is no graph to tune: record one first".into());
    let device = &graphs.first().ok_or_else(needs_one)?.device;
    graphs.iter().try_for_each(|graph| device.check_holds("a graph", &graph.device))?;
    device.immediate("tuning")?;
    let (cuda, gpu) = (device.as_cuda()?, device.gpu()?);
    let mut search = Search { cuda, planner: cuda.planner() };

    // By name, for an order that does not change from run to run.
    let (mut families, mut questions) = (BTreeMap::new(), BTreeMap::new());
    for &graph in graphs {
        let asked = Arc::new(search.planner.afresh());
        cuda.planning_with(&asked).rehearse(&graph.steps)?;
        for question in asked.questions() {
            let first = question.family().map(|family| family[0].clone());
            for (all, question) in [(&mut families, first), (&mut questions, Some(question))] {
                let Some(question) = question else { continue };
                all.entry(format!("{question:?}")).or_insert((question, Vec::new())).1.push(graph);
            }
        }
    }
    for (question, graphs) in families.values() {
        let present = search.planner.answer(question.clone(), &gpu).first().map(|plan| plan.slicing());
        let others = question.slicings(&gpu).into_iter().filter(|&it| present.is_some_and(|present| present != it));
        let choices = others.take(SLICINGS).map(Choice::Slicing).collect();
        search.improve(question, "slices of K", choices, graphs)?.into_iter().for_each(&mut report);
    }
    for (question, graphs) in questions.values() {
        let present = search.planner.answer(question.clone(), &gpu);
        let options = match question.family() {
            Some(_) => present.first().map_or(Vec::new(), |plan| question.options(Some(plan.slicing()), &gpu)),
            None => question.options(None, &gpu),
        };
        let choices = options.into_iter().filter(|answer| *answer != present).take(PLANS).map(Choice::Answer).collect();
        search.improve(question, "tile", choices, graphs)?.into_iter().for_each(&mut report);
    }
    cuda.adopt(search.planner).map_err(Error::Profile)
}

struct Search<'a> {
    cuda: &'a Cuda,
    /// With what has been kept so far.
    planner: Arc<Planner>,
}

impl Search<'_> {
    fn improve(
        &mut self,
        question: &Question,
        setting: &'static str,
        choices: Vec<Choice>,
        graphs: &[&Graph],
    ) -> Result<Option<Trial>> {
        let planners: Vec<_> = choices.iter().map(|choice| Arc::new(self.planner.with(question, choice))).collect();
        let pairs: Vec<_> =
            planners.iter().flat_map(|planner| graphs.iter().map(move |graph| (planner, graph))).collect();
        pairs.par_iter().try_for_each(|(planner, graph)| self.cuda.planning_with(planner).rehearse(&graph.steps))?;

        let (product, present) = (question.describe(question.problems()), self.capture(&self.planner, graphs)?);
        let mut best: Option<(f64, Vec<Recording>, Arc<Planner>)> = None;
        for (choice, planner) in choices.iter().zip(planners) {
            let recordings = self.capture(&planner, graphs)?;
            let gain = log_time(&present)? - log_time(&recordings)?;
            tracing::debug!(target: "kukri", "{product}: {:+.2}% with {choice:?}", gain * 100.0);
            if best.as_ref().is_none_or(|best| gain > best.0) {
                best = Some((gain, recordings, planner));
            }
        }
        let Some((_, recordings, planner)) = best else { return Ok(None) };
        // Each goes first in half of the rounds.
        let round = |round: usize| match round % 2 {
            0 => Ok(log_time(&present)? - log_time(&recordings)?),
            _ => Ok(-log_time(&recordings)? + log_time(&present)?),
        };
        let gains = (0..ROUNDS).map(round).collect::<Result<Vec<f64>>>()?;
        let mean = gains.iter().sum::<f64>() / ROUNDS as f64;
        let noise =
            (gains.iter().map(|gain| (gain - mean).powi(2)).sum::<f64>() / (ROUNDS * (ROUNDS - 1)) as f64).sqrt();
        let kept = mean > (CONFIDENCE * noise).max(LEAST_GAIN);
        if kept {
            self.planner = planner;
        }
        Ok(Some(Trial { product, setting, gain: -(-mean).exp_m1(), noise, kept }))
    }

    fn capture(&self, planner: &Arc<Planner>, graphs: &[&Graph]) -> Result<Vec<Recording>> {
        graphs.iter().map(|graph| self.cuda.planning_with(planner).capture(&graph.steps)).collect()
    }
}

/// The mean logarithm of the recordings' times, so that each counts alike.
fn log_time(recordings: &[Recording]) -> Result<f64> {
    let log = |recording: &Recording| Ok(median(recording.time(SAMPLES)?).as_secs_f64().max(1e-9).ln());
    Ok(recordings.iter().map(log).sum::<Result<f64>>()? / recordings.len() as f64)
}
