//! All that the planner may be asked, in one form, with the answers that a measurement can choose among.

use super::{Gpu, Plan, Problem, REPRODUCIBLE_TOKENS, bundle};
use crate::linear::{Call, Groups};
use kukri_ops::Precision;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Question {
    Single(Problem),
    Groups(Groups),
    /// Products that differ only in their weights, and might share a launch.
    Bundle(Vec<Problem>),
}

/// A plan for each product. A bundle has none if its members are launched apart.
pub type Answer = Vec<Plan>;

/// The order of a sum over K; see [`Plan::slicing`].
pub type Slicing = [u32; 2];

impl Question {
    /// For one of [`Call::pieces`].
    pub fn of(call: &Call) -> Question {
        match call.groups() {
            None => Question::Single(call.problem()),
            Some(groups) => groups.as_single().map_or(Question::Groups(groups), Question::Single),
        }
    }

    pub fn problems(&self) -> &[Problem] {
        match self {
            Question::Single(problem) | Question::Groups(Groups { problem, .. }) => std::slice::from_ref(problem),
            Question::Bundle(members) => members,
        }
    }

    /// Names some of its problems.
    pub fn describe(&self, problems: &[Problem]) -> String {
        let list = |part: fn(&Problem) -> String| problems.iter().map(part).collect::<Vec<_>>().join("+");
        let (formats, rows) = (list(|it| it.layout.format.to_string()), list(|it| it.n.to_string()));
        let Problem { m, k, gated, .. } = problems[0];
        let among = match self {
            Question::Single(_) => String::new(),
            Question::Groups(groups) => format!(" in {} matrices", groups.matrices),
            Question::Bundle(_) => " in one launch".to_owned(),
        };
        format!("{formats} M={m} N={rows} K={k}{}{among}", if gated { " gated" } else { "" })
    }

    /// What the estimates choose.
    pub fn answer(&self, gpu: &Gpu) -> Answer {
        match self {
            Question::Single(problem) => vec![problem.plan(gpu)],
            Question::Groups(groups) => vec![groups.plan(gpu)],
            Question::Bundle(members) => bundle::plan(members, gpu).unwrap_or_default(),
        }
    }

    /// Every valid answer with that slicing, or with any, from the likeliest to the least likely.
    pub fn options(&self, slicing: Option<Slicing>, gpu: &Gpu) -> Vec<Answer> {
        let single = |(time, plan)| (time, vec![plan]);
        let mut timed: Vec<(f64, Answer)> = match self {
            _ if self.problems()[0].precision == Precision::Exact => Vec::new(),
            Question::Single(problem) => problem.timed(gpu).into_iter().map(single).collect(),
            Question::Groups(groups) => groups.timed(gpu).into_iter().map(single).collect(),
            Question::Bundle(members) => bundle::options(members, members[0].m, gpu),
        };
        timed.retain(|(_, answer)| slicing.is_none_or(|slicing| answer[0].slicing() == slicing));
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        // The estimates know least about how unlike kernels overlap, so each occupancy's best comes early.
        let occupancies: Vec<_> = timed.iter().map(|(_, answer)| answer[0].pipeline().map(|it| it.occupancy)).collect();
        let rank = |at: usize| occupancies[..at].iter().filter(|&&it| it == occupancies[at]).count();
        let mut ranked: Vec<_> = timed.into_iter().enumerate().collect();
        ranked.sort_by_cached_key(|&(at, _)| rank(at));
        let apart = (matches!(self, Question::Bundle(_)) && slicing.is_none()).then(Vec::new);
        apart.into_iter().chain(ranked.into_iter().map(|(_, (_, answer))| answer)).collect()
    }

    /// If there are few tokens, the questions for all such counts. They must be answered with one slicing.
    pub fn family(&self) -> Option<Vec<Question>> {
        let tokens = if let Question::Groups(groups) = self { groups.tokens() } else { self.problems()[0].m };
        let of = |count: u32| {
            let scaled = |problem: &Problem| Problem { m: problem.m / tokens * count, ..*problem };
            match self {
                Question::Single(problem) => Question::Single(scaled(problem)),
                Question::Groups(groups) => Question::Groups(Groups { problem: scaled(&groups.problem), ..*groups }),
                Question::Bundle(members) => Question::Bundle(members.iter().map(scaled).collect()),
            }
        };
        (tokens <= REPRODUCIBLE_TOKENS).then(|| (1..=REPRODUCIBLE_TOKENS).map(of).collect())
    }

    /// The slicings that the whole [`Question::family`] can take, with the likeliest first.
    pub fn slicings(&self, gpu: &Gpu) -> Vec<Slicing> {
        let of = |question: &Question| -> Vec<Slicing> {
            question.options(None, gpu).iter().filter_map(|answer| answer.first().map(Plan::slicing)).collect()
        };
        let lists: Vec<_> = self.family().unwrap_or_default().iter().map(of).collect();
        let rank = |slicing: &Slicing| {
            lists.iter().map(|list| list.iter().position(|it| it == slicing)).sum::<Option<usize>>()
        };
        let mut ranked: Vec<_> = lists.iter().take(1).flatten().filter_map(|it| Some((rank(it)?, *it))).collect();
        ranked.sort_unstable();
        ranked.dedup();
        ranked.into_iter().map(|(_, slicing)| slicing).collect()
    }
}
