//! The planner's answers on one GPU: its estimates' choices, unless a profile has measured better ones.

use super::compiler::cache_folder;
use kukri_kernels::linear::{Answer, Gpu, Kernels, Plan, Question, Slicing};
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;

/// An entry only names one of the planner's options, so one that is stale or damaged matches none and is ignored.
#[derive(Default)]
pub(crate) struct Planner {
    profile: BTreeMap<String, String>,
    answers: Mutex<HashMap<(Question, Kernels), Answer>>,
}

/// One entry of a profile.
#[derive(Clone, Debug)]
pub(crate) enum Choice {
    /// For the question's whole family.
    Slicing(Slicing),
    Answer(Answer),
}

fn slicing_key(question: &Question) -> Option<String> {
    Some(format!("slicing of {:?}", question.family()?[0]))
}

pub(crate) fn profile_path(gpu_name: &str) -> Option<PathBuf> {
    let name = gpu_name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    Some(cache_folder()?.join(format!("profile-{}-{name}.json", env!("CARGO_PKG_VERSION"))))
}

impl Planner {
    pub fn load(gpu_name: &str) -> Planner {
        let read = |path| serde_json::from_slice(&std::fs::read(path).ok()?).ok();
        Planner { profile: profile_path(gpu_name).and_then(read).unwrap_or_default(), ..Planner::default() }
    }

    pub fn save(&self, gpu_name: &str) -> std::io::Result<PathBuf> {
        let path = profile_path(gpu_name).ok_or(std::io::ErrorKind::NotFound)?;
        super::compiler::write_atomically(&path, &serde_json::to_vec_pretty(&self.profile)?)?;
        Ok(path)
    }

    /// The same, with one more entry.
    pub fn with(&self, question: &Question, choice: &Choice) -> Planner {
        let (mut profile, mut answers) = (self.profile.clone(), self.answers.lock().unwrap().clone());
        let family = question.family().unwrap_or_default();
        match choice {
            Choice::Slicing(slicing) => profile.extend(slicing_key(question).map(|key| (key, format!("{slicing:?}")))),
            Choice::Answer(answer) => profile.extend([(format!("{question:?}"), format!("{answer:?}"))]),
        }
        answers.retain(|(known, _), _| known != question && !family.contains(known));
        Planner { profile, answers: Mutex::new(answers) }
    }

    /// The questions that have been answered.
    pub fn questions(&self) -> Vec<Question> {
        self.answers.lock().unwrap().keys().map(|(question, _)| question.clone()).collect()
    }

    /// The same profile, with nothing answered yet.
    pub fn afresh(&self) -> Planner {
        Planner { profile: self.profile.clone(), ..Planner::default() }
    }

    pub fn answer(&self, question: Question, gpu: &Gpu) -> Answer {
        let key = (question, gpu.kernels);
        if let Some(answer) = self.answers.lock().unwrap().get(&key) {
            return answer.clone();
        }
        let answer = self.choose(&key.0, gpu);
        if self.answers.lock().unwrap().insert(key.clone(), answer.clone()).is_none() {
            for (problem, plan) in key.0.problems().iter().zip(&answer) {
                tracing::debug!(target: "kukri", "{}: {plan:?}", key.0.describe(std::slice::from_ref(problem)));
            }
        }
        answer
    }

    fn choose(&self, question: &Question, gpu: &Gpu) -> Answer {
        let estimated = question.answer(gpu);
        if self.profile.is_empty() {
            return estimated;
        }
        let own_slicing = estimated.first().map(Plan::slicing);
        let measured = |name: &String| question.slicings(gpu).into_iter().find(|it| *name == format!("{it:?}"));
        let slicing = match slicing_key(question) {
            Some(_) if estimated.is_empty() => return estimated,
            Some(key) => self.profile.get(&key).and_then(measured).or(own_slicing),
            None => None,
        };
        let (options, name) = (question.options(slicing, gpu), self.profile.get(&format!("{question:?}")));
        let named = options.iter().find(|answer| name.is_some_and(|name| *name == format!("{answer:?}")));
        let resliced = options.first().filter(|_| slicing.is_some() && slicing != own_slicing);
        named.or(resliced).cloned().unwrap_or(estimated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Format, Precision};
    use kukri_kernels::{linear::Problem, packed::Layout};

    const GPU: &Gpu = &Gpu::H100;

    fn question(m: u32) -> Question {
        let (layout, x, precision) = (Layout::new(Format::Q4_K), DType::F32, Precision::Fast);
        Question::Single(Problem {
            layout,
            even_scales: true,
            x,
            m,
            n: 4096,
            k: 4096,
            precision,
            gated: false,
            among_others: true,
        })
    }

    fn slicing(planner: &Planner, m: u32) -> Slicing {
        planner.answer(question(m), GPU)[0].slicing()
    }

    #[test]
    fn a_measured_slicing_serves_every_small_batch() {
        let plain = Planner::default();
        let other = question(1).slicings(GPU).into_iter().find(|&it| it != slicing(&plain, 1)).unwrap();
        // A plan that was measured for the old slicing gives way.
        let stale = Choice::Answer(plain.answer(question(4), GPU));
        let tuned = plain.with(&question(4), &stale).with(&question(9), &Choice::Slicing(other));
        assert!((1..=16).all(|m| slicing(&tuned, m) == other));
    }

    #[test]
    fn a_measured_plan_is_used_if_it_is_valid() {
        let (plain, options) = (Planner::default(), question(100).options(None, GPU));
        let measured = options.last().unwrap();
        assert_eq!(plain.with(&question(100), &Choice::Answer(measured.clone())).answer(question(100), GPU), *measured);
        let foreign = plain.with(&question(1), &Choice::Answer(measured.clone()));
        assert_eq!(foreign.answer(question(1), GPU), plain.answer(question(1), GPU));
    }
}
