//! The kernels that do all tokens of a pass, the choice among them, and their grids.

use super::params::{ConvFilter, ConvOffsets, moves_in_pieces};
use super::{Partials, UNIT};
use crate::error::Result;
use crate::gpu::{Device, Divisor, Kernel, Launch, Scratch, View, to_i32};
use crate::kernel_params;
use crate::ops::conv::Backward;
use crate::ops::conv::inputs::{Filter, MAX_WIDTH, Tokens};
use crate::tensor::{DType, Tensor};

/// `kThreads` in `channel_last.h`.
const THREADS: usize = 128;
/// `kPieces` and `kGroup` in `time_last.h`.
const PIECES: usize = 2;
const GROUP: usize = 8;

kernel_params! {
    struct ConvBulkParams {
        /// The blocks of one channel if tokens are neighbours, or else the tiles of channels.
        tiles: Divisor,
        /// Forward, if tokens are neighbours, the channels take turns of `tiles` blocks.
        channels: Divisor,
        /// The items of one row: a thread's pieces if tokens are neighbours, or else segments.
        per_row: Divisor,
        items: u32,
        /// The items of a block, or the tokens of a segment.
        span: u32,
        threads: u32,
        /// Forward, if tokens are neighbours, a channel has 2^`lane_bits` of a block's threads.
        lane_bits: u32,
        /// Pieces start before a row by these bits of the number of its first element in memory.
        phase_mask: u32,
        dim: i32,
        seqlen: i32,
        /// Without marks, the tokens that have no taps at the start of each row.
        skipped_tokens: i32,
        x: View<3>,
        /// The outputs, or dx.
        out: View<3>,
        filter: ConvFilter,
        marks: View<2>,
        /// If given, the tokens that they leave out are padding.
        offsets: ConvOffsets,
        dout: View<3>,
        dweight: View<3>,
        dbias: View<2>,
    }
}

kernel_params! {
    struct ConvMarksParams {
        blocks_per_row: Divisor,
        threads: u32,
        seqlen: i32,
        width: i32,
        skips_heads: bool,
        seq_idx: View<2>,
        offsets: ConvOffsets,
        marks: View<2>,
    }
}

pub static MARKS: Kernel =
    Kernel::new::<ConvMarksParams>("conv_marks", "conv::mark", THREADS as u32, 8);

#[derive(Clone, Copy)]
enum Shape {
    /// A thread has pieces of this many tokens: forward, and backward.
    TimeLast {
        tokens: [usize; 2],
        masked: bool,
    },
    /// A lane has `channels`, and loads this many tokens at a time: forward, and backward.
    ChannelLast {
        channels: usize,
        tokens: [usize; 2],
    },
    Wide,
}

/// A forward and a backward kernel, and their template arguments.
pub struct Instance {
    pub forward: Kernel,
    pub backward: Kernel,
    shape: Shape,
    width: usize,
    /// The bytes of an element, or 0 for any.
    bytes: usize,
}

macro_rules! instance {
    (@bytes k16) => { 2 };
    (@bytes k32) => { 4 };
    (@bytes kAny) => { 0 };
    (@kernel $family:ident $pass:ident $count:literal $bits:ident $width:literal $last:literal $blocks:literal) => {
        Kernel::new::<ConvBulkParams>(
            concat!("conv_", stringify!($family), "_", stringify!($pass), "_", $count, "_", stringify!($bits), "_w", $width),
            concat!(
                "conv::", stringify!($family), "::", stringify!($pass),
                "<", $count, ", Bits::", stringify!($bits), ", ", $width, ", ", $last, ">"
            ),
            THREADS as u32,
            $blocks,
        )
    };
    (time_last [$ahead:literal, $back:literal], $bits:ident, $width:literal, $masked:literal; $forward:literal, $backward:literal) => {
        Instance {
            forward: instance!(@kernel time_last forward $ahead $bits $width $masked $forward),
            backward: instance!(@kernel time_last backward $back $bits $width $masked $backward),
            shape: Shape::TimeLast { tokens: [$ahead, $back], masked: $masked },
            width: $width,
            bytes: instance!(@bytes $bits),
        }
    };
    (channel_last $channels:literal, $bits:ident, $width:literal, [$ahead:literal, $back:literal]; $forward:literal, $backward:literal) => {
        Instance {
            forward: instance!(@kernel channel_last forward $channels $bits $width $ahead $forward),
            backward: instance!(@kernel channel_last backward $channels $bits $width $back $backward),
            shape: Shape::ChannelLast { channels: $channels, tokens: [$ahead, $back] },
            width: $width,
            bytes: instance!(@bytes $bits),
        }
    };
}

/// In order of preference. After the semicolon: the blocks on a multiprocessor, forward and backward.
pub static INSTANCES: [Instance; 13] = [
    instance!(time_last [8, 8], k16, 4, false; 12, 6),
    instance!(time_last [8, 8], k16, 3, false; 12, 6),
    instance!(time_last [8, 8], k16, 2, false; 12, 6),
    instance!(time_last [4, 8], k32, 4, false; 10, 6),
    instance!(time_last [4, 8], k32, 3, false; 10, 6),
    instance!(time_last [4, 8], k32, 2, false; 10, 8),
    instance!(time_last [8, 8], kAny, 4, true; 8, 5),
    instance!(time_last [8, 8], kAny, 8, true; 6, 4),
    instance!(channel_last 4, k16, 4, [8, 4]; 6, 4),
    instance!(channel_last 4, k32, 4, [4, 4]; 5, 3),
    instance!(channel_last 2, kAny, 8, [8, 4]; 6, 3),
    instance!(channel_last 1, kAny, 8, [8, 4]; 8, 5),
    Instance {
        forward: Kernel::new::<ConvBulkParams>("conv_wide_forward", "conv::wide::forward", 64, 16),
        backward: Kernel::new::<ConvBulkParams>(
            "conv_wide_backward",
            "conv::wide::backward",
            64,
            16,
        ),
        shape: Shape::Wide,
        width: MAX_WIDTH,
        bytes: 0,
    },
];

/// How a pass divides into blocks; see [`ConvBulkParams`].
#[derive(Clone, Copy)]
struct Grid {
    tiles: usize,
    per_row: usize,
    span: usize,
    threads: usize,
    /// The threads of a block that one channel may have.
    lanes: usize,
    phase_mask: usize,
    blocks: usize,
    /// The blocks that have a share in one channel.
    parts: usize,
    shared_floats: usize,
}

/// A pass over tokens, of which there is at least one.
pub struct Bulk<'a> {
    tokens: &'a Tokens,
    filter: &'a Filter,
    out: Tensor,
    dout: Option<Tensor>,
    skips_heads: bool,
    device: &'a Device,
}

impl<'a> Bulk<'a> {
    pub fn forward(
        tokens: &'a Tokens,
        filter: &'a Filter,
        out: Tensor,
        device: &'a Device,
    ) -> Self {
        Self { tokens, filter, out, dout: None, skips_heads: false, device }
    }

    pub fn backward(p: &'a Backward, skips_heads: bool, device: &'a Device) -> Self {
        let (tokens, filter) = (&p.stream.tokens, &p.filter);
        Self { tokens, filter, out: p.dx, dout: Some(p.dout), skips_heads, device }
    }

    fn instance(&self) -> &'static Instance {
        let Tokens { x, seq_idx, cu_seqlens, .. } = self.tokens;
        let is_plain = seq_idx.is_none() && cu_seqlens.is_none() && !self.skips_heads;
        let tensors = [Some(*x), Some(self.out), self.dout];
        let fits = |instance: &&Instance| {
            self.filter.width <= instance.width
                && [0, x.dtype().size()].contains(&instance.bytes)
                && match instance.shape {
                    Shape::TimeLast { masked, .. } => {
                        !self.tokens.is_channel_last()
                            && (masked || is_plain && self.filter.width == instance.width)
                    }
                    Shape::ChannelLast { channels, .. } => {
                        tensors.iter().flatten().all(|tensor| moves_in_pieces(tensor, 1, channels))
                    }
                    Shape::Wide => true,
                }
        };
        let [.., wide] = &INSTANCES;
        INSTANCES.iter().find(fits).unwrap_or(wide)
    }

    fn grid(&self, instance: &Instance) -> Grid {
        let Tokens { batch, dim, seqlen, .. } = *self.tokens;
        let (wave, units) = (self.device.wave as usize, self.device.compute_units as usize);
        let is_backward = self.dout.is_some();
        let (channels, span, threads) = match instance.shape {
            Shape::TimeLast { tokens, .. } => {
                return self.grid_of_pieces(tokens[usize::from(is_backward)], instance.width);
            }
            Shape::ChannelLast { channels, tokens } => {
                // Short segments keep the accesses of the moment close together in memory, which an
                // H100 rewards. Backward, longer ones spread the cost of halos and partial sums.
                let (step, lag, longest) = if is_backward {
                    (tokens[1], instance.width - 1, 48)
                } else {
                    (tokens[0], 0, 0)
                };
                let resident = units * instance.backward.min_blocks as usize * THREADS;
                let share = (batch * seqlen * dim / channels).div_ceil(resident);
                let walk =
                    (share + lag).min(longest).max(instance.width * 2).next_multiple_of(step);
                (channels, walk - lag, THREADS)
            }
            Shape::Wide => (1, if is_backward { 128 } else { 16 }, wave),
        };
        let (tiles, per_row) = (dim.div_ceil(wave * channels), seqlen.div_ceil(span));
        let parts = (batch * per_row).div_ceil(threads / wave);
        let sums = if instance.width < MAX_WIDTH { instance.width + 1 } else { 0 };
        let (blocks, shared_floats) = (tiles * parts, threads * channels * sums);
        Grid {
            tiles,
            per_row,
            span,
            threads,
            lanes: THREADS,
            phase_mask: 0,
            blocks,
            parts,
            shared_floats,
        }
    }

    fn grid_of_pieces(&self, tokens: usize, width: usize) -> Grid {
        let Tokens { batch, dim, seqlen, .. } = *self.tokens;
        let wave = self.device.wave as usize;
        let is_shifted = self.out.is_dense_along(2) && !self.out.is_aligned_along(2, 16);
        let phase_mask = if is_shifted { 16 / self.out.dtype().size() - 1 } else { 0 };
        let per_row = (seqlen + phase_mask).div_ceil(tokens * PIECES).next_multiple_of(GROUP);
        let items = batch * per_row;
        let threads_for = |count: usize| count.next_multiple_of(wave).min(THREADS);
        let (lanes, threads, span) = if self.dout.is_some() {
            // A backward pass spreads the cost of its sums over at least two items.
            let threads = threads_for(items.div_ceil(2));
            // Few parts make few partial sums, and a single one needs no second launch.
            let wanted = (self.device.compute_units as usize * 8).div_ceil(dim);
            let wanted = wanted.max(items.div_ceil(threads * 16));
            (THREADS, threads, items.div_ceil(wanted).next_multiple_of(threads))
        } else if items <= THREADS / 2 {
            // Several channels share a block.
            (items.next_power_of_two(), THREADS, THREADS)
        } else {
            (THREADS, threads_for(items), threads_for(items))
        };
        let (parts, shared_floats) = (items.div_ceil(span), threads / wave * (width + 1));
        // Blocks that follow each other take memory that does, which an H100 rewards.
        let by_rows = self.dout.is_none() && self.out.strides()[0] > self.out.strides()[1];
        let tiles = if by_rows { per_row.div_ceil(span) } else { parts };
        let blocks = dim.div_ceil(THREADS / lanes) * parts.next_multiple_of(tiles);
        Grid { tiles, per_row, span, threads, lanes, phase_mask, blocks, parts, shared_floats }
    }

    /// How many partial gradients of the filter a backward pass writes.
    pub fn parts(&self) -> usize {
        self.grid(self.instance()).parts
    }

    fn offsets(&self, values: Option<Tensor>) -> Result<ConvOffsets> {
        ConvOffsets::new(values, self.tokens.sequences, self.tokens.batch * self.tokens.seqlen)
    }

    fn mark(&self, scratch: &mut dyn Scratch, launches: &mut Vec<Launch>) -> Result<Tensor> {
        let Tokens { batch, seqlen, seq_idx, cu_seqlens, .. } = *self.tokens;
        let marks = scratch.tensor("marks", DType::Bool, &[batch, seqlen])?;
        let per_row = seqlen.div_ceil(THREADS);
        let params = ConvMarksParams {
            blocks_per_row: Divisor::new("seqlen", per_row)?,
            threads: THREADS as u32,
            seqlen: to_i32("seqlen", seqlen)?,
            width: self.filter.width as i32,
            skips_heads: self.skips_heads,
            seq_idx: seq_idx.into(),
            offsets: self.offsets(cu_seqlens)?,
            marks: marks.into(),
        };
        launches.push(Launch::new(&UNIT, &MARKS, batch * per_row, THREADS, 0, &params)?);
        Ok(marks)
    }

    fn params(&self, grid: &Grid, marks: Option<Tensor>) -> Result<ConvBulkParams> {
        let Tokens { x, batch, dim, seqlen, cu_seqlens, .. } = *self.tokens;
        let skips_heads = self.skips_heads && marks.is_none();
        Ok(ConvBulkParams {
            tiles: Divisor::new("the number of tiles", grid.tiles)?,
            channels: Divisor::new("dim", dim.div_ceil(THREADS / grid.lanes))?,
            per_row: Divisor::new("seqlen", grid.per_row)?,
            items: to_i32("the number of tiles", batch * grid.per_row)? as u32,
            span: grid.span as u32,
            threads: grid.threads as u32,
            lane_bits: grid.lanes.ilog2(),
            phase_mask: grid.phase_mask as u32,
            dim: to_i32("dim", dim)?,
            seqlen: to_i32("seqlen", seqlen)?,
            skipped_tokens: if skips_heads { self.filter.history() as i32 } else { 0 },
            x: x.into(),
            out: self.out.into(),
            filter: ConvFilter::new(Some(self.filter)),
            marks: marks.into(),
            offsets: self.offsets(cu_seqlens.filter(|_| marks.is_none()))?,
            dout: self.dout.into(),
            dweight: None.into(),
            dbias: None.into(),
        })
    }

    pub fn launch_forward(
        &self,
        scratch: &mut dyn Scratch,
        launches: &mut Vec<Launch>,
    ) -> Result<()> {
        let instance = self.instance();
        let grid = self.grid(instance);
        let marks = self.tokens.seq_idx.map(|_| self.mark(scratch, launches)).transpose()?;
        let params = self.params(&grid, marks)?;
        launches.push(Launch::new(
            &UNIT,
            &instance.forward,
            grid.blocks,
            grid.threads,
            0,
            &params,
        )?);
        Ok(())
    }

    pub(super) fn launch_backward(
        &self,
        partials: Partials,
        scratch: &mut dyn Scratch,
        launches: &mut Vec<Launch>,
    ) -> Result<()> {
        let Tokens { batch, dim, seqlen, seq_idx, cu_seqlens, .. } = *self.tokens;
        let instance = self.instance();
        let grid = self.grid(instance);
        let marks = seq_idx.or(cu_seqlens).map(|_| self.mark(scratch, launches)).transpose()?;
        let mut params = self.params(&grid, marks)?;
        (params.dweight, params.dbias) = (partials.dweight.into(), partials.dbias.into());
        let shared = grid.shared_floats * size_of::<f32>();
        let launch = |kernel, params: &ConvBulkParams| {
            Launch::new(&UNIT, kernel, grid.blocks, grid.threads, shared, params)
        };
        if let Shape::Wide = instance.shape {
            let gradients = scratch.tensor("gradients", DType::F32, &[batch, seqlen, dim])?;
            params.dout = gradients.transpose(1, 2).into();
            let first = ConvBulkParams { out: params.dout, dout: self.dout.into(), ..params };
            launches.push(launch(&instance.forward, &first)?);
        }
        launches.push(launch(&instance.backward, &params)?);
        Ok(())
    }
}
