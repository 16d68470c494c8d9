//! Which of a graph's values nobody outside it reads. Those need no place in ggml's memory, and can be fused away.

use crate::abi;
use crate::node::Node;
use std::collections::{HashMap, HashSet};

/// A graph of ggml's, which may be one backend's slice of a longer one.
#[derive(Clone, Copy)]
pub struct Slice<'a>(pub &'a abi::Graph);

impl<'a> Slice<'a> {
    pub fn nodes(self) -> impl Iterator<Item = Node<'a>> {
        // SAFETY: the graph has that many nodes, which outlive it.
        (0..self.0.node_count as usize).filter_map(move |at| unsafe { Node::at(*self.0.nodes.add(at)) })
    }

    /// The nodes to compute.
    pub fn steps(self) -> impl Iterator<Item = Node<'a>> {
        self.nodes().filter(|node| node.has_flag(abi::FLAG_COMPUTE) && node.has_work())
    }

    /// Whether the host steps through a graph to look at its nodes, as `llama-imatrix` does.
    pub fn is_watched(self) -> bool {
        self.0.uid == 0 && self.0.capacity == 0
    }

    /// How often a node is a source in the whole graph, where that is known.
    fn uses(self, node: Node) -> Option<usize> {
        let abi::TensorSet { slots, taken_bits, keys } = self.0.visited;
        let first = std::ptr::from_ref(node.0).addr() >> 4;
        let probes = (0..slots).map(|step| (first + step) % slots).filter(|_| !self.0.use_counts.is_null());
        // SAFETY: each array has an entry for each slot.
        unsafe {
            let mut taken = probes.take_while(|slot| *taken_bits.add(slot / 32) >> (slot % 32) & 1 == 1);
            taken.find(|&slot| std::ptr::eq(*keys.add(slot), node.0)).map(|slot| *self.0.use_counts.add(slot) as usize)
        }
    }

    /// The same for two graphs that do the same to the same memory.
    pub fn key(self) -> blake3::Hash {
        let mut key = Vec::with_capacity(Node::KEY_WORDS * self.0.node_count as usize);
        for node in self.nodes() {
            key.extend([node.0.flags as usize, self.uses(node).unwrap_or(usize::MAX)]);
            if node.has_work() {
                node.describe(&mut key, |operand| operand.0.address);
            }
        }
        blake3::hash(bytemuck::cast_slice(&key))
    }
}

#[derive(Default)]
pub struct Flow<'a> {
    pub steps: Vec<Node<'a>>,
    /// For each temporary, how often a step has it or a view of it as a source.
    reads: HashMap<Node<'a>, usize>,
}

impl<'a> Flow<'a> {
    pub fn new(slice: Slice<'a>) -> Flow<'a> {
        let steps: Vec<Node> = slice.steps().collect();
        if slice.is_watched() {
            return Flow { steps, reads: HashMap::new() };
        }
        let mut uses = HashMap::<Node, usize>::new();
        slice.nodes().flat_map(Node::sources).for_each(|(_, source)| *uses.entry(source).or_default() += 1);
        let is_seen = |&node: &Node| {
            let (inside, own) =
                (uses.get(&node).copied().unwrap_or(0), node.sources().filter(|it| it.1 == node).count());
            // A program that placed its own tensors may read any of them. An RPC server is not told which are scratch.
            let is_lasting = slice.0.leaf_count > 0 && !node.is_scratch();
            is_lasting || node.has_flag(abi::FLAG_OUTPUT) || inside == own || slice.uses(node) != Some(inside)
        };
        let seen: HashSet<Node> = slice.nodes().filter(is_seen).map(Node::root).collect();
        let temporaries = steps.iter().filter(|&&step| step.root() == step && !seen.contains(&step));
        let mut reads: HashMap<Node, usize> = temporaries.map(|&step| (step, 0)).collect();
        for (_, source) in steps.iter().copied().flat_map(Node::sources) {
            reads.entry(source.root()).and_modify(|count| *count += 1);
        }
        Flow { steps, reads }
    }

    /// `None` unless the node's memory is a temporary.
    pub fn reads(&self, node: Node<'a>) -> Option<usize> {
        self.reads.get(&node.root()).copied()
    }
}
