//! The operations of a layer besides its products and attention.
