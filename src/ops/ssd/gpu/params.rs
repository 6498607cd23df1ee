//! The parameters of the kernels that multiply.

use crate::gpu::{Array, Divisor, View};
use crate::kernel_params;

kernel_params! {
    /// The sizes, the chunks and the steps, which every kernel needs.
    pub struct SsdLayout {
        /// A `Chunk` for each of a packed row's chunks, and their number. Plain rows have neither.
        table: View<1>,
        counts: View<1>,
        /// A `Step` for each row, head and token.
        steps: View<1>,
        seqlen: i32,
        nheads: i32,
        headdim: i32,
        dstate: i32,
        chunk_size: i32,
        plain_chunks: i32,
        group_heads: Divisor,
        /// Whether every tensor of tokens can be copied into tiles as it is.
        copyable: bool,
    }
}

kernel_params! {
    /// See kept.h.
    pub struct SsdKept {
        /// (slots, strips, state tiles, before or after, a tile's words).
        tiles: View<5>,
        starts_given: bool,
        ends_given: bool,
        final_given: bool,
    }
}

kernel_params! {
    pub struct SsdStatesParams {
        layout: SsdLayout,
        /// `x`, `B`, the output's gradient and `C`.
        tokens: Array<View<4>, 4>,
        /// See `Gated` in engine.h.
        remainder: View<4>,
        given: View<4>,
        dends: View<4>,
        dfinal: View<4>,
        /// The states at which segments start, or the gradient of `given`.
        out: View<4>,
        kept: SsdKept,
        n_tiles: Divisor,
        p_tiles: Divisor,
        heads: Divisor,
        /// The two directions, or the segments but the first.
        parts: Divisor,
        segments: Divisor,
        first_head: i32,
        /// Whether this is for backward.
        keeps_all: bool,
    }
}

kernel_params! {
    pub struct SsdForwardParams {
        layout: SsdLayout,
        /// `x`, `B` and `C`.
        tokens: Array<View<4>, 3>,
        /// See output.h. `earlier` is the sum over the slices of the state before this launch's.
        out: View<4>,
        earlier: View<4>,
        z: View<4>,
        d: View<2>,
        given: View<4>,
        /// The state at which each segment but the first starts.
        resumed: View<4>,
        final_states: View<4>,
        ends: View<4>,
        end_slots: View<1>,
        end_pool: i64,
        p_tiles: Divisor,
        heads: Divisor,
        segments: Divisor,
        first_state: i32,
        stages: i32,
        /// See relay.h.
        taper: f32,
        /// Whether `out` and `z` are made of aligned runs.
        is_plain: bool,
    }
}

kernel_params! {
    pub struct SsdCommonParams {
        layout: SsdLayout,
        /// `B` and `C`.
        coefficients: Array<View<4>, 2>,
        /// (batch, ngroups, seqlen, the words of a `Token`).
        out: View<4>,
        groups: Divisor,
        turns: Divisor,
        first_state: i32,
    }
}

kernel_params! {
    pub struct SsdDuetParams {
        /// Its layout says whether `x` is copyable.
        walk: SsdForwardParams,
        common: View<4>,
        /// The blocks of a group, for one segment of one row.
        pairs: Divisor,
        group_strips: i32,
    }
}

kernel_params! {
    pub struct SsdBackwardParams {
        layout: SsdLayout,
        /// `x`, the output's gradient, `B` and `C`.
        tokens: Array<View<4>, 4>,
        /// See `Gated` in engine.h.
        remainder: View<4>,
        dx: View<4>,
        /// (batch, nheads, seqlen, headdim): the sum of `dx` over the launches so far.
        carry: View<4>,
        /// The same axes, of which two repeat.
        d: View<4>,
        kept: SsdKept,
        /// (feature tiles, batch, nheads, a `Findings` for each token).
        findings: View<4>,
        /// Partial sums: (parts * batch, ngroups, seqlen, dstate).
        db: View<4>,
        dc: View<4>,
        /// Partial sums for a `D` of each feature: (batch * turns, 8, nheads, headdim).
        dd: View<4>,
        p_tiles: Divisor,
        /// The runs of `slice_heads` heads in this launch.
        slices: Divisor,
        /// The blocks that take a row's chunks in turn.
        turns: Divisor,
        batch: i32,
        first_head: i32,
        slice_heads: i32,
        /// A group's slices take the partial sums in turn. A later launch adds to an earlier one's.
        parts: i32,
        first_n_tile: i32,
        n_tiles: i32,
        stages: i32,
        is_first: bool,
        is_last: bool,
        /// Whether `dx` is aligned in whole runs.
        is_plain: bool,
    }
}
