//! Llama-family models on Kukri's graph.
