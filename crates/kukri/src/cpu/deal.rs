//! Cuts the panels of products that share their tokens into tasks.

use std::ops::Range;

/// Numbers a tile's tasks. Each stripe has its share of every member's panels, so a thread that takes one starts where
/// [`super::ahead`] expects, and has as many bytes as the others.
pub struct Deal {
    pub stripes: usize,
    pub task_panels: usize,
}

impl Deal {
    fn tasks_in_stripe(&self, panels: usize) -> usize {
        panels.div_ceil(self.stripes * self.task_panels)
    }

    /// For members with that many panels.
    pub fn count(&self, panels: impl Iterator<Item = usize>) -> usize {
        self.stripes * panels.map(|panels| self.tasks_in_stripe(panels)).sum::<usize>()
    }

    /// A member and some of its panels. A stripe's last task for a member may have none.
    pub fn task(&self, panels: impl Iterator<Item = usize> + Clone, task: usize) -> Option<(usize, Range<usize>)> {
        let per_stripe = self.count(panels.clone()) / self.stripes;
        let (stripe, mut task) = (task / per_stripe, task % per_stripe);
        for (member, panels) in panels.enumerate() {
            if task < self.tasks_in_stripe(panels) {
                let [start, end] = [stripe, stripe + 1].map(|stripe| stripe * panels / self.stripes);
                let first = start + task * self.task_panels;
                return (first < end).then(|| (member, first..end.min(first + self.task_panels)));
            }
            task -= self.tasks_in_stripe(panels);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_panel_is_in_one_task() {
        for (stripes, task_panels) in [(1, 1), (1, 4), (2, 3), (7, 2), (16, 1), (64, 4)] {
            let (deal, panels) = (Deal { stripes, task_panels }, [17, 1, 130]);
            let tasks = (0..deal.count(panels.into_iter())).filter_map(|task| deal.task(panels.into_iter(), task));
            let mut dealt = panels.map(|_| Vec::new());
            tasks.for_each(|(member, panels)| dealt[member].extend(panels));
            assert_eq!(dealt, panels.map(|count| Vec::from_iter(0..count)));
        }
    }
}
