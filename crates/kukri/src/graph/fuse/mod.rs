//! Passes that replace several steps by one. They know operations, and no models.

mod ahead;
mod epilogue;
mod products;
mod rotary;

use super::program::Program;

/// Tries a fusion that ends or starts with one step, and says whether it changed the program.
type Pass = fn(&mut Program, usize) -> Option<()>;

/// Later passes see what earlier ones made.
const PASSES: &[Pass] = &[
    epilogue::into_norm,
    epilogue::into_product,
    rotary::chains,
    products::open,
    products::gate,
    products::siblings,
    products::unit_as_prologue,
    products::norm_as_prologue,
];

pub(super) fn all(program: &mut Program) {
    for pass in PASSES {
        let mut at = 0;
        while at < program.steps.len() {
            let steps = program.steps.len();
            // Steps before this one may have gone, and what took its place may fuse again.
            at = if pass(program, at).is_some() { at.saturating_sub(steps - program.steps.len()) } else { at + 1 };
        }
    }
    ahead::look_ahead(program);
    ahead::share_ids(program);
}
