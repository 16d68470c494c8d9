//! Attention in f64, and the bounds that every backend must meet.
