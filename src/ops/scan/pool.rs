//! Where a server's requests find and leave their states.
//!
//! A slot that is the null slot or outside the pool is never touched: reading it gives zero.

use crate::tensor::Tensor;

/// Indices into a pool of states. Their values are the caller's, and unchecked.
#[derive(Debug, Clone, Copy)]
pub struct Pool {
    /// (sequences, columns). Without it, sequence `i` has slot `i`, and no slot is null.
    /// Without a prefix cache, column 0 is both read and written.
    pub slots: Option<Tensor>,
    /// (sequences): which start from their slot. The others, or all without it, start from zero.
    pub resumes: Option<Tensor>,
    pub null_slot: Option<i64>,
    pub prefix_cache: Option<PrefixCache>,
}

/// Keeps the state at the end of each block of tokens. Each tensor has one column a sequence.
///
/// A sequence's first block has `block_size` tokens, or as many as its first chunk if that is
/// shorter but not empty. The state closing block `j` goes to column `first + j`, unless the
/// sequence ends there: the end state goes to column `last`. A column that does not exist is skipped.
#[derive(Debug, Clone, Copy)]
pub struct PrefixCache {
    /// At least 1.
    pub block_size: usize,
    /// The column of the start state.
    pub initial: Tensor,
    pub first: Tensor,
    pub last: Tensor,
    /// Offsets of chunks (chunks + 1), and each sequence's last chunk. A sequence's first chunk is
    /// the one after its predecessor's last.
    pub chunks: Option<[Tensor; 2]>,
}
