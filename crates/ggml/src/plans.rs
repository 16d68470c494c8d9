//! ggml's graphs as Kukri's, each recorded once.

use crate::abi;
use crate::flow::{Flow, Slice};
use crate::host::{self, Level, lock};
use crate::node::{Node, overlap};
use crate::store::Store;
use crate::translate::{self, Constants, Translation};
use foldhash::fast::RandomState;
use kukri::{Device, DeviceId, Error, Graph, Result, Weight, Workspace};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// In all the plans that are kept. An 8B model's has about 200, and one serves each count of tokens and 256 of context.
const MOST_STEPS: usize = 1 << 14;
const MOST_ANSWERS: usize = 1 << 12;

pub struct Plans {
    device: Device,
    /// The one that ran last is last.
    kept: Mutex<Vec<Plan>>,
    workspace: Mutex<Arc<Workspace>>,
    /// On the CPU a graph runs step by step, and another must not use the workspace meanwhile.
    turn: Mutex<()>,
    constants: Constants,
    answers: Mutex<HashMap<Vec<usize>, bool, RandomState>>,
}

struct Plan {
    key: blake3::Hash,
    /// Of the graph that it last ran for.
    uid: u64,
    graph: Arc<Graph>,
    /// All of ggml's memory that it uses.
    addresses: Vec<Range<usize>>,
}

impl Plans {
    pub fn new(device: &Device) -> Plans {
        let (kept, turn, constants, answers) = Default::default();
        Plans {
            device: device.clone(),
            kept,
            workspace: Mutex::new(Arc::new(Workspace::new(device))),
            turn,
            constants,
            answers,
        }
    }

    /// Whether a node translates. ggml asks of every node in every graph that it builds, so the answers are kept.
    pub fn supports(&self, node: Node) -> bool {
        if !node.has_work() {
            return true;
        }
        let mut key = Vec::with_capacity(Node::KEY_WORDS);
        key.push(usize::from(node.is_cache()));
        node.describe(&mut key, |operand| usize::from(operand.root() == node.root()));
        if let Some(&answer) = lock(&self.answers).get(&key) {
            return answer;
        }
        let explain =
            |error: &Error| host::log(Level::Debug, &format!("declines {} {}: {error}", node.op(), node.name()));
        let answer =
            Graph::check(&self.device, || Translation::try_out(&self.device, node)).inspect_err(explain).is_ok();
        let mut answers = lock(&self.answers);
        if answers.len() == MOST_ANSWERS {
            answers.clear();
        }
        answers.insert(key, answer);
        answer
    }

    /// Queues a graph.
    pub fn run(&self, graph: &abi::Graph) -> Result<()> {
        let slice = Slice(graph);
        if slice.is_watched() {
            let flow = Flow::new(slice);
            return Translation::run(&self.device, &self.constants, &flow, &prepare(&flow)?.0);
        }
        let graph = match self.find(graph.uid, |plan| graph.uid != 0 && plan.uid == graph.uid) {
            Some(known) => known,
            None => self.find_or_record(slice)?,
        };
        let _turn = (self.device.id() == DeviceId::Cpu).then(|| lock(&self.turn));
        graph.run()
    }

    /// Drops the plans that use any of these bytes.
    pub fn forget(&self, addresses: &Range<usize>) {
        let mut kept = lock(&self.kept);
        kept.retain(|plan| !plan.addresses.iter().any(|used| overlap(used, addresses)));
        if kept.is_empty() {
            *lock(&self.workspace) = Arc::new(Workspace::new(&self.device));
        }
    }

    fn find(&self, uid: u64, is_wanted: impl Fn(&Plan) -> bool) -> Option<Arc<Graph>> {
        let mut kept = lock(&self.kept);
        let at = kept.iter().rposition(is_wanted)?;
        let plan = Plan { uid, ..kept.remove(at) };
        Some(kept.push_mut(plan).graph.clone())
    }

    fn find_or_record(&self, slice: Slice) -> Result<Arc<Graph>> {
        let (key, uid) = (slice.key(), slice.0.uid);
        if let Some(known) = self.find(uid, |plan| plan.key == key) {
            return Ok(known);
        }
        let (start, flow) = (Instant::now(), Flow::new(slice));
        let (weights, addresses) = prepare(&flow)?;
        let record = || {
            let workspace = lock(&self.workspace).clone();
            Graph::record_in(&workspace, || Translation::run(&self.device, &self.constants, &flow, &weights))
        };
        let (graph, ()) = record().or_else(|error| match error {
            Error::OutOfMemory { .. } => {
                self.forget(&(0..usize::MAX));
                record()
            }
            _ => Err(error),
        })?;
        let (nodes, steps, time) = (flow.steps.len(), graph.step_count(), start.elapsed());
        host::log(Level::Debug, &format!("recorded {nodes} nodes as {steps} steps in {time:.1?}"));

        let mut kept = lock(&self.kept);
        while !kept.is_empty()
            && kept.iter().map(|plan| plan.graph.step_count() + 1).sum::<usize>() + steps > MOST_STEPS
        {
            kept.remove(0);
        }
        Ok(kept.push_mut(Plan { key, uid, graph: Arc::new(graph), addresses }).graph.clone())
    }
}

type Prepared<'a> = (HashMap<Node<'a>, Weight>, Vec<Range<usize>>);

/// Packs the leaves that only products read, and unpacks whatever else the graph uses. Also returns all its memory.
fn prepare<'a>(flow: &Flow<'a>) -> Result<Prepared<'a>> {
    let (mut leaves, mut others) = (Vec::new(), Vec::new());
    for &step in &flow.steps {
        let operands = step.sources().chain([(usize::MAX, step)]);
        for (slot, operand) in operands.filter(|&(_, operand)| !operand.is_empty() && flow.reads(operand).is_none()) {
            match translate::weight_rank(step).filter(|_| slot == 0 && is_lasting(operand)) {
                Some(rank) => leaves.push((operand, rank)),
                None => others.push((operand, operand.addresses())),
            }
        }
    }
    let mut weights = HashMap::new();
    for &(leaf, rank) in &leaves {
        let own = leaf.addresses();
        let is_shared = others.iter().any(|(_, other)| overlap(&own, other));
        let weight = if is_shared { None } else { Store::of(leaf)?.weight(leaf, &leaf.shape_of_rank(rank)?)? };
        match weight {
            Some(weight) => drop(weights.insert(leaf, weight)),
            None => others.push((leaf, own)),
        }
    }
    for (operand, addresses) in &others {
        Store::of(*operand)?.plain(addresses.clone())?;
    }
    // Another tensor may have lain in a weight's padding.
    weights.retain(|&leaf, _| Store::of(leaf).is_ok_and(|store| store.is_packed(&leaf.addresses())));
    let addresses = others.into_iter().map(|(_, addresses)| addresses);
    let addresses = addresses.chain(leaves.iter().map(|(leaf, _)| leaf.addresses())).collect();
    Ok((weights, addresses))
}

/// Whether a tensor is likely to hold the same bytes from one graph to the next.
fn is_lasting(node: Node) -> bool {
    node.is_leaf() && node.is_contiguous() && !node.has_flag(abi::FLAG_INPUT) && !node.is_scratch()
}
