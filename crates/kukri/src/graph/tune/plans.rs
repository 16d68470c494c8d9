//! On CUDA, each product has plans of its own to try.

use super::{Graph, Trial};
use crate::cuda::{Choice, Cuda, Planner, Recording};
use crate::{Device, Error, Result};
use kukri_kernels::linear::Question;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

/// How many other choices are tried, of a slicing and of a plan.
const SLICINGS: usize = 3;
const PLANS: usize = 7;

pub(super) fn tune(device: &Device, graphs: &[&Graph], mut report: impl FnMut(Trial)) -> Result<PathBuf> {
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
        let trial = Trial::between(product, setting, || log_time(&present), || log_time(&recordings))?;
        if trial.kept {
            self.planner = planner;
        }
        Ok(Some(trial))
    }

    fn capture(&self, planner: &Arc<Planner>, graphs: &[&Graph]) -> Result<Vec<Recording>> {
        graphs.iter().map(|graph| self.cuda.planning_with(planner).capture(&graph.steps)).collect()
    }
}

fn log_time(recordings: &[Recording]) -> Result<f64> {
    super::log_time(recordings, Recording::time)
}
