//! The operations of a layer besides its products and attention.

#[derive(Clone, Debug)]
pub enum LayerOp {}
