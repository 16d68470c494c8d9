//! A product by itself. A caller's allocator gives each step of a model the same addresses, so its launches are kept.

use super::backend::{Cuda, addresses, call};
use super::context::Bound;
use super::memo::Memo;
use super::memory::Buffer;
use super::planner::Planner;
use super::prepared::Prepared;
use super::weights::{Packed, codebook};
use crate::{Result, backend::LinearOperands};
use kukri_kernels::Launch;
use kukri_kernels::linear::{Addresses, Call, Gain, Kernels, Plan, Question, raw::RawCall};
use kukri_ops::{LinearOp, WeightView};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// What one GPU remembers of its products.
#[derive(Default)]
pub(super) struct Remembered {
    programs: Memo<Key, Arc<Program<Prepared>>>,
    /// By the piece, the blocks and their address.
    raw_plans: Memo<(LinearOp, WeightView, u64, Kernels), Plan>,
    /// The latest, and so the likeliest next.
    scratch: AtomicU64,
}

/// All that a product's launches depend on, but for the address of the scratch.
#[derive(PartialEq)]
struct Key {
    op: LinearOp,
    addresses: [u64; 8],
    gain: Gain,
    kernels: Kernels,
    dependent: bool,
    planner: usize,
}

struct Program<L> {
    commands: Vec<Command<L>>,
    scratch: u64,
    scratch_bytes: usize,
    /// It keeps a later planner from taking the address in the key.
    _planner: Weak<Planner>,
}

struct Command<L> {
    /// The address of a reach to zero first.
    cleared: Option<u64>,
    launch: L,
    buffers: [u64; 3],
    dependent: bool,
}

impl<L> Program<L> {
    fn suits(&self, scratch: u64) -> bool {
        self.scratch_bytes == 0 || self.scratch == scratch
    }
}

impl Cuda {
    pub fn multiply(&self, op: &LinearOp, operands: &LinearOperands) -> Result<()> {
        if op.weight.raw_offset().is_none() {
            let handle = self.suited_to(operands.weight.get::<Packed>().has_low_rank.get().copied());
            return handle.queue_product(&call(op, operands), operands);
        }
        let (words, weight) = operands.weight.get::<Buffer>().words(&op.weight)?;
        let addresses = addresses(words, codebook(&self.queue.stream, weight.format())?, operands);
        let (gain, fusion) = (Gain::unit(false), Default::default());
        self.suited_to(None).queue_product(&Call { op: LinearOp { weight, ..*op }, gain, addresses, fusion }, operands)
    }

    /// `call` describes `operands`, and may have raw blocks.
    fn queue_product(&self, call: &Call, operands: &LinearOperands) -> Result<()> {
        let (context, planner, &Call { op, addresses, gain, .. }) = (self.context(), self.planner(), call);
        let (kernels, dependent, remembered) = (self.kernels, self.dependent, &context.products);
        let Addresses { weights, codebook, columns, x, ids, bias, residual, y } = addresses;
        let addresses = [weights, codebook, columns.unwrap_or(0), x, ids, bias, residual, y];
        let key = Key { op, addresses, gain, kernels, dependent, planner: Arc::as_ptr(&planner).addr() };
        let start = op.weight.raw_offset().unwrap_or(0) + op.y.offset;
        let digest = [weights, x, y, (start ^ op.m() << 40) as u64];
        let derive = |scratch| self.derive(call, &planner, scratch);

        // Plan and compile before taking the queue, so that other threads go on.
        let known = remembered.programs.get(digest, &key);
        let new = known.is_none().then(|| derive(remembered.scratch.load(Relaxed))).transpose()?;
        new.iter().flat_map(|it| &it.commands).try_for_each(|it| context.function(&it.launch.kernel).map(drop))?;
        let scratch_bytes = known.as_ref().map(|it| it.scratch_bytes).or(new.as_ref().map(|it| it.scratch_bytes));

        let used = operands.inputs().into_iter().flatten().chain([operands.y]);
        self.queue.submit(used, scratch_bytes.unwrap_or(0), |stream, scratch| {
            let bound = context.bind()?;
            let program = match known.filter(|known| known.suits(scratch)) {
                Some(known) => known,
                None => {
                    let new = new.filter(|new| new.suits(scratch)).map_or_else(|| derive(scratch), Ok)?;
                    let program = Arc::new(self.prepare(new, &bound)?);
                    remembered.programs.offer(digest, || (key, program.clone()));
                    if program.scratch_bytes > 0 {
                        remembered.scratch.store(scratch, Relaxed);
                    }
                    program
                }
            };
            // SAFETY: the views lie within their buffers, and each plan is the planner's own. Packing waits for the
            // whole of the product before it, and the launch after it is a plain one.
            program.commands.iter().try_for_each(|Command { cleared, launch, buffers, dependent }| unsafe {
                cleared.map(|reach| context.clear_reach(reach, stream)).transpose()?;
                launch.queue(buffers, stream, *dependent, &bound)
            })
        })
    }

    fn prepare(&self, program: Program<Launch>, bound: &Bound) -> Result<Program<Prepared>, super::Error> {
        let Program { commands, scratch, scratch_bytes, _planner } = program;
        let prepare = |Command { cleared, launch, buffers, dependent }| {
            Ok(Command { cleared, launch: self.context().prepare(&launch, bound)?, buffers, dependent })
        };
        let commands = commands.into_iter().map(prepare).collect::<Result<_, super::Error>>()?;
        Ok(Program { commands, scratch, scratch_bytes, _planner })
    }

    fn derive(&self, call: &Call, planner: &Arc<Planner>, scratch: u64) -> Result<Program<Launch>, super::Error> {
        let gpu = self.context().gpu(self.kernels)?;
        let mut program =
            Program { commands: Vec::new(), scratch, scratch_bytes: 0, _planner: Arc::downgrade(planner) };
        let planned = |piece: &Call| planner.answer(Question::of(piece), &gpu)[0];
        if call.op.weight.raw_offset().is_none() {
            program.multiply(call, 0, self.dependent, planned);
            return Ok(program);
        }
        let (raw, blocks, address) = (RawCall::new(&call.op, call.addresses), call.op.weight, call.addresses.weights);
        if raw.reads_in_place() {
            program.multiply(&raw.call, 0, self.dependent, |piece| {
                let digest =
                    [address, blocks.byte_span().start as u64, piece.op.m() as u64, piece.op.products() as u64];
                let key = (piece.op, blocks, address, self.kernels);
                self.context().products.raw_plans.get_or_insert(digest, key, || raw.plan(piece, &gpu))
            });
            return Ok(program);
        }
        // All the runs are one program, since the scratch belongs to nobody between two.
        for run in raw.runs(scratch) {
            let (cleared, buffers, dependent) = (run.reach, run.buffers, self.dependent);
            program.commands.push(Command { cleared, launch: run.pack, buffers, dependent });
            let next = program.commands.len();
            program.multiply(&run.call, raw.weight_scratch_bytes(), self.dependent, planned);
            program.commands[next].dependent = false;
        }
        Ok(program)
    }
}

impl Program<Launch> {
    /// Adds a product, which leaves the first `taken` bytes of the scratch alone.
    fn multiply(&mut self, call: &Call, taken: usize, dependent: bool, plan: impl Fn(&Call) -> Plan) {
        for piece in call.pieces() {
            let (plan, buffers) = (plan(&piece), [piece.addresses.weights, piece.addresses.codebook, 0]);
            self.scratch_bytes = self.scratch_bytes.max(taken + piece.scratch_bytes(&plan));
            let launches = piece.launches(&plan, self.scratch + taken as u64).into_iter();
            self.commands.extend(launches.map(|launch| Command { cleared: None, launch, buffers, dependent }));
        }
    }
}
