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
    // KNOB-START
    if let Ok(wanted) = std::env::var("KUKRI_SWEEP") {
        let ms = |recording: &Recording| recording.time(6).map(|times| times.iter().min().unwrap().as_secs_f64() * 1e3);
        let parts = |knobs: Knobs| -> Result<()> {
            for graph in graphs {
                let handle = portable.with(portable.gpu, knobs);
                let whole = handle.capture(&graph.steps, true)?;
                let device = ms(&whole)?;
                let start = std::time::Instant::now();
                whole.replay()?;
                let queued = start.elapsed();
                graph.device.synchronize()?;
                println!("graph {device:.3} ms, queued {queued:?}, wall {:?}", start.elapsed());
                let mut groups: Vec<(String, Vec<crate::step::Step>)> = Vec::new();
                for step in &graph.steps {
                    let key = handle.capture(std::slice::from_ref(step), true)?.describe();
                    match groups.iter_mut().find(|group| group.0 == key) {
                        Some(group) => group.1.push(step.clone()),
                        None => groups.push((key, vec![step.clone()])),
                    }
                }
                for (key, steps) in groups {
                    let time = ms(&handle.capture(&steps, true)?)?;
                    println!("   {time:7.3} ms {:3} x {:8.2} us {key}", steps.len(), time * 1e3 / steps.len() as f64);
                }
            }
            Ok(())
        };
        for item in wanted.split(' ') {
            let mut own = knobs;
            for (name, value) in item.split(',').filter_map(|it| it.split_once('=')) {
                let knob = Knob::ALL.into_iter().find(|knob| format!("{knob:?}") == name).unwrap();
                own = own.with(knob, value.parse().unwrap());
            }
            let other = capture(own)?;
            let cell = |(a, b): (&Recording, &Recording)| {
                if own != knobs && a.is_like(b) { Ok("      -".into()) } else { ms(b).map(|it| format!("{it:7.3}")) }
            };
            println!("{} {item}", present.iter().zip(&other).map(cell).collect::<Result<Vec<String>>>()?.join(" "));
            if item.contains("parts") {
                parts(own)?;
            }
        }
        return Ok(PathBuf::new());
    }
    // KNOB-END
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
