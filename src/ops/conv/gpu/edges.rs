//! The launches of `kernels-common/conv/edges.h`, which does all that concerns states.

use super::params::{ConvFilter, ConvOffsets, ConvSlots, moves_in_pieces};
use super::{Partials, UNIT};
use crate::error::Result;
use crate::gpu::{Device, Divisor, Kernel, Launch, View, to_i32};
use crate::kernel_params;
use crate::ops::conv::inputs::{Filter, Stream, Tokens};
use crate::ops::conv::{Backward, Forward};
use crate::tensor::Tensor;

kernel_params! {
    struct ConvEdgeParams {
        tiles: Divisor,
        jobs: Divisor,
        dim: i32,
        seqlen: i32,
        /// Of `tails`.
        columns: i32,
        slots: ConvSlots,
        offsets: ConvOffsets,
        resumes: View<1>,
        seq_idx: View<2>,
        filter: ConvFilter,
        x: View<3>,
        initial: View<3>,
        /// The outputs, or dx.
        out: View<3>,
        /// The final states, or their gradients.
        tails: View<3>,
        dout: View<3>,
        dinitial: View<3>,
        dweight: View<3>,
        dbias: View<2>,
    }
}

pub static FORWARD: Kernel =
    Kernel::new::<ConvEdgeParams>("conv_edges_forward", "conv::edges::forward", 64, 16);
pub static FORWARD_IN_PIECES: Kernel = Kernel::new::<ConvEdgeParams>(
    "conv_edges_forward_in_pieces",
    "conv::edges::forward_in_pieces",
    64,
    10,
);
pub static BACKWARD: Kernel =
    Kernel::new::<ConvEdgeParams>("conv_edges_backward", "conv::edges::backward", 64, 16);

fn params(
    stream: &Stream,
    filter: Option<&Filter>,
    out: Option<Tensor>,
    tails: Option<Tensor>,
    device: &Device,
) -> Result<ConvEdgeParams> {
    let Tokens { x, batch, dim, seqlen, seq_idx, cu_seqlens, sequences } = stream.tokens;
    Ok(ConvEdgeParams {
        tiles: Divisor::new("dim", dim.div_ceil(device.wave as usize))?,
        jobs: Divisor::new("jobs", 1)?,
        dim: to_i32("dim", dim)?,
        seqlen: to_i32("seqlen", seqlen)?,
        columns: to_i32("the length of a state", tails.map_or(0, |tails| tails.shape()[2]))?,
        slots: stream.slots.into(),
        offsets: ConvOffsets::new(cu_seqlens, sequences, batch * seqlen)?,
        resumes: stream.resumes.into(),
        seq_idx: seq_idx.into(),
        filter: ConvFilter::new(filter),
        x: x.into(),
        initial: stream.initial.into(),
        out: out.into(),
        tails: tails.into(),
        dout: None.into(),
        dinitial: None.into(),
        dweight: None.into(),
        dbias: None.into(),
    })
}

/// Writes the final states, and the heads of `out` if it is given.
pub fn forward(p: &Forward, out: Option<Tensor>, device: &Device) -> Result<Launch> {
    let filter = p.output.as_ref().map(|(filter, _)| filter);
    let mut params = params(&p.stream, filter, out, p.tails, device)?;
    let (tokens, wave) = (&p.stream.tokens, device.wave as usize);
    let tensors = [Some(tokens.x), out, p.stream.initial, p.tails];
    let in_pieces = tokens.cu_seqlens.is_some()
        && tokens.batch == 1
        && tokens.sequences < 1 << 30
        && out.is_some()
        && params.filter.width <= 4
        && params.columns <= 3
        && tensors.iter().flatten().all(|tensor| moves_in_pieces(tensor, 1, 4));
    let (kernel, channels, floats) = match in_pieces {
        true => (&FORWARD_IN_PIECES, 4, 0),
        false => (&FORWARD, 1, 3 * params.filter.width as usize),
    };
    let tiles = tokens.dim.div_ceil(wave * channels);
    params.tiles = Divisor::new("dim", tiles)?;
    let shared = floats * wave * size_of::<f32>();
    Launch::new(&UNIT, kernel, tokens.sequences * tiles, wave, shared, &params)
}

pub(super) fn backward(
    p: &Backward,
    has_heads: bool,
    partials: Partials,
    device: &Device,
) -> Result<Launch> {
    let mut params = params(&p.stream, Some(&p.filter), Some(p.dx), p.dtails, device)?;
    let head_jobs = 2 * p.filter.history() + p.filter.width + 1;
    let jobs = params.columns as usize + if has_heads { head_jobs } else { 0 };
    params.jobs = Divisor::new("the length of a state", jobs)?;
    (params.dout, params.dinitial) = (p.dout.into(), p.dinitial.into());
    (params.dweight, params.dbias) = (partials.dweight.into(), partials.dbias.into());
    let blocks = p.stream.tokens.sequences * jobs * params.tiles.value as usize;
    Launch::new(&UNIT, &BACKWARD, blocks, device.wave as usize, 0, &params)
}
