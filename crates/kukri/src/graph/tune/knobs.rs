//! On Metal and Vulkan, each of the planners' knobs is turned by itself, for all the graphs that it changes.

use super::{Graph, Trial, log_time};
use crate::portable::{Knob, Knobs, Portable, Recording};
use crate::{Error, Result};
use std::path::PathBuf;

pub(super) fn tune(portable: &Portable, graphs: &[&Graph], mut report: impl FnMut(Trial)) -> Result<PathBuf> {
    let capture = |knobs: Knobs| -> Result<Vec<Recording>> {
        graphs.iter().map(|graph| portable.with(portable.gpu, knobs).capture(&graph.steps, true)).collect()
    };
    let time = |recordings: &[&Recording]| log_time(recordings, |recording, samples| recording.time(samples));
    let mut knobs = portable.knobs();
    let mut present = capture(knobs)?;
    for knob in Knob::ALL {
        for &value in knob.choices() {
            let other = capture(knobs.with(knob, value))?;
            let (before, after): (Vec<_>, Vec<_>) = present.iter().zip(&other).filter(|(a, b)| !a.is_like(b)).unzip();
            if before.is_empty() {
                continue;
            }
            let values = format!("{value} for {}", knobs.get(knob));
            let trial = Trial::between(values, knob.name(), || time(&before), || time(&after))?;
            if trial.kept {
                (knobs, present) = (knobs.with(knob, value), other);
            }
            report(trial);
        }
    }
    portable.adopt(knobs).map_err(Error::Profile)
}
