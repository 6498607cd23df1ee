//! The chunk scan on the CPU.
//!
//! A task owns one row of the batch and a few heads of one group, and walks the row's chunks in
//! order. Within a chunk everything is a product of small matrices; the heads share `C Bᵀ`.

mod adjoint;
mod backward;
mod chunk;
mod forward;
mod grouped;
mod schedule;

use std::ops::Range;

pub use backward::backward;
pub use forward::forward;

use super::Inputs;

/// More heads than this no longer share enough to pay for their states leaving the cache.
const MOST_HEADS: usize = 8;

/// One row, and the `block`th run of heads of one group.
struct Task {
    index: usize,
    row: usize,
    group: usize,
    block: usize,
    heads: Range<usize>,
}

/// How the heads are dealt to tasks.
#[derive(Clone, Copy)]
struct Tasks {
    batch: usize,
    ngroups: usize,
    group_heads: usize,
    /// Tasks that share a row and a group.
    blocks: usize,
}

impl Tasks {
    /// At least `wanted` tasks, if there are heads enough.
    fn new(inputs: &Inputs, wanted: usize) -> Self {
        let &Inputs { batch, ngroups, nheads, .. } = inputs;
        let group_heads = nheads / ngroups;
        let blocks = wanted.div_ceil((batch * ngroups).max(1));
        let blocks = blocks.max(group_heads.div_ceil(MOST_HEADS)).min(group_heads);
        Self { batch, ngroups, group_heads, blocks }
    }

    /// The cut that `threads` finish first, if what a task's heads share costs as much as a head.
    fn quickest(inputs: &Inputs, threads: usize) -> Self {
        let time = |cut: &Self| cut.iter().len().div_ceil(threads) * (cut.most_heads() + 1);
        let cuts = (1..=4).map(|each| Self::new(inputs, each * threads));
        cuts.min_by_key(time).expect("there are four")
    }

    fn most_heads(self) -> usize {
        self.group_heads.div_ceil(self.blocks.max(1))
    }

    fn iter(self) -> impl ExactSizeIterator<Item = Task> + Send {
        let Self { batch, ngroups, group_heads, blocks } = self;
        (0..batch * ngroups * blocks).map(move |index| {
            let (group, block) = (index / blocks % ngroups, index % blocks);
            let first = |block: usize| group * group_heads + block * group_heads / blocks;
            Task {
                index,
                row: index / blocks / ngroups,
                group,
                block,
                heads: first(block)..first(block + 1),
            }
        })
    }
}

/// What a call costs, in units of one element of a streaming operator.
fn work(inputs: &Inputs) -> usize {
    let per_token = inputs.headdim * (inputs.dstate / 4 + 4);
    (inputs.batch * inputs.seqlen * inputs.nheads).saturating_mul(per_token)
}
