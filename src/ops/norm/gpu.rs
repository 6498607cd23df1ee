//! The instances of `kernels-common/norm`, and the choice among them.

use super::{Backward, Forward, Inputs};
use crate::error::Result;
use crate::gpu::{Device, Divisor, Kernel, Launch, Scratch, Unit, View, to_i32};
use crate::kernel_params;
use crate::ops::reduce::reduce;
use crate::tensor::{DType, Tensor};

/// `kMostWaves` of `team.h`, in waves of 32.
const MOST_THREADS: usize = 512;
/// The threads of a block whose teams are a wave or less, unless they share their totals.
const SHARED_BLOCK: usize = 128;
/// `kTotals` of `team.h`.
const TOTALS_BYTES: usize = 64 * size_of::<f32>();

kernel_params! {
    struct NormLayout {
        team: Divisor,
        teams_per_block: u32,
        groups: Divisor,
        seqlen: Divisor,
        rows: u32,
        width: u32,
        inverse_width: f32,
        eps: f32,
        side: i32,
        is_rms: bool,
    }
}

kernel_params! {
    struct NormForwardParams {
        layout: NormLayout,
        x: View<3>,
        side: View<3>,
        weight: View<1>,
        bias: View<1>,
        out: View<3>,
        sum: View<3>,
    }
}

kernel_params! {
    struct NormBackwardParams {
        layout: NormLayout,
        parts: u32,
        rounds: u32,
        /// The neighbouring teams of a block that share a row of `partial`.
        sharers: Divisor,
        x: View<3>,
        side: View<3>,
        weight: View<1>,
        bias: View<1>,
        dout: View<3>,
        dx: View<3>,
        dside: View<3>,
        out: View<3>,
        partial: View<3>,
    }
}

/// A kernel and its template arguments.
struct Instance {
    kernel: Kernel,
    piece: usize,
    pieces: usize,
    /// Whether every activation must have 16 bits.
    narrow: bool,
    streamed: bool,
}

macro_rules! instances {
    (@narrow k16) => { true };
    (@narrow kAny) => { false };
    (@large forward) => { |_, _| true };
    // GCN gives each thread of a full block 128 registers, too few for 16 features' gradients.
    (@large backward) => { |wave, matrix| wave == 32 || !matches!(matrix, $crate::gpu::Matrix::None) };
    ($direction:ident, $params:ty: $($piece:literal, $pieces:literal, $bits:ident, $streamed:literal, $blocks:literal;)*) => {
        [$(Instance {
            kernel: Kernel::new::<$params>(
                concat!("norm_", stringify!($direction), "_", $piece, "x", $pieces, "_", $streamed),
                concat!(
                    "norm::", stringify!($direction), "<", $piece, ", ", $pieces,
                    ", Bits::", stringify!($bits), ", ", $streamed, ">"
                ),
                MOST_THREADS as u32,
                $blocks,
            )
            .only(if $piece * $pieces < 16 { |_, _| true } else { instances!(@large $direction) }),
            piece: $piece,
            pieces: $pieces,
            narrow: instances!(@narrow $bits),
            streamed: $streamed,
        }),*]
    };
}

// In order of preference: piece, pieces, activations, streamed, largest blocks on a multiprocessor.
static FORWARD: [Instance; 6] = instances! { forward, NormForwardParams:
    8, 1, k16, false, 2;
    8, 2, k16, false, 2;
    4, 2, kAny, false, 2;
    4, 4, kAny, false, 2;
    4, 4, kAny, true, 1;
    1, 4, kAny, true, 2;
};
static BACKWARD: [Instance; 6] = instances! { backward, NormBackwardParams:
    8, 1, k16, false, 1;
    8, 2, k16, false, 1;
    4, 2, kAny, false, 1;
    4, 4, kAny, false, 1;
    4, 2, kAny, true, 1;
    1, 4, kAny, true, 2;
};

static KERNELS: [&Kernel; FORWARD.len() + BACKWARD.len()] = {
    let mut kernels = [&FORWARD[0].kernel; _];
    let mut at = 0;
    while at < kernels.len() {
        let instance =
            if at < FORWARD.len() { &FORWARD[at] } else { &BACKWARD[at - FORWARD.len()] };
        kernels[at] = &instance.kernel;
        at += 1;
    }
    kernels
};
pub static UNIT: Unit = Unit { name: "norm", header: "norm/norm.h", kernels: &KERNELS };

/// An instance, with the shape of its blocks.
struct Choice {
    instance: &'static Instance,
    team: usize,
    threads: usize,
    /// The teams that add up their totals on chip.
    sharers: usize,
    shared: usize,
}

/// The first of `instances` that fits. A thread keeps `totals` sums of each of its features in
/// shared memory, unless it is streamed.
fn choose(
    instances: &'static [Instance],
    p: &Inputs,
    others: &[Option<Tensor>],
    totals: usize,
    device: &Device,
) -> Choice {
    let (wave, inputs, weights) =
        (device.wave as usize, [Some(p.x), p.side], [Some(p.weight), p.bias]);
    let activations = || inputs.iter().chain(others).flatten();
    let narrow = activations().all(|tensor| tensor.dtype() != DType::F32);
    let fit = |instance: &'static Instance| {
        let Instance { piece, pieces, streamed, .. } = *instance;
        let members = p.width.div_ceil(piece * pieces);
        let team = match members <= wave {
            true => members.next_power_of_two(),
            false => members.next_multiple_of(wave).min(MOST_THREADS),
        };
        let each = if streamed { 0 } else { totals * piece * pieces * size_of::<f32>() };
        // Teams of one group have the same features, so a block takes all that it has room for.
        let room = (device.shared_per_block - TOTALS_BYTES).checked_div(each);
        let (threads, sharers) = match room.filter(|_| p.groups == 1) {
            Some(room) => {
                let threads = team.max(wave) * (room.min(MOST_THREADS) / team.max(wave)).max(1);
                (threads, threads / team)
            }
            None => (if team <= wave { SHARED_BLOCK } else { team }, 1),
        };
        let shared = TOTALS_BYTES + threads * each;
        let whole_pieces = |tensor: &Tensor| {
            tensor.is_aligned_along(tensor.ndim() - 1, (piece * tensor.dtype().size()).min(16))
        };
        let fits = (instance.kernel.built_for)(device.wave, device.matrix)
            && (narrow || !instance.narrow)
            && (streamed || members <= team)
            && shared <= device.shared_per_block
            && p.width.is_multiple_of(piece)
            && (piece == 1 || activations().chain(weights.iter().flatten()).all(whole_pieces));
        fits.then_some(Choice { instance, team, threads, sharers, shared })
    };
    // The first instance spreads a row over the most threads, which suits only a few rows. With
    // many, it is an eighth slower than the second on an H100.
    let is_crowded = p.rows * p.groups > 2 * device.compute_units as usize;
    instances
        .iter()
        .skip(is_crowded.into())
        .find_map(fit)
        .expect("the last instance takes any problem")
}

impl Choice {
    fn teams_per_block(&self) -> usize {
        self.threads / self.team
    }

    fn layout(&self, p: &Inputs) -> Result<NormLayout> {
        to_i32("dim", p.groups * p.width)?;
        to_i32("the number of rows times groups", p.rows * p.groups)?;
        Ok(NormLayout {
            team: Divisor::new("threads", self.team)?,
            teams_per_block: self.teams_per_block() as u32,
            groups: Divisor::new("dim", p.groups)?,
            seqlen: Divisor::new("seqlen", p.seqlen.max(1))?,
            rows: p.rows as u32,
            width: p.width as u32,
            inverse_width: 1.0 / p.width as f32,
            eps: p.eps,
            side: p.role as i32,
            is_rms: p.is_rms,
        })
    }

    fn launch(&self, teams: usize, params: &impl crate::gpu::Field) -> Result<Launch> {
        let blocks = teams.div_ceil(self.teams_per_block());
        Launch::new(&UNIT, &self.instance.kernel, blocks, self.threads, self.shared, params)
    }
}

pub fn forward(problem: &Forward, device: &Device) -> Result<Launch> {
    let p = &problem.inputs;
    let choice = choose(&FORWARD, p, &[Some(problem.out), problem.sum], 0, device);
    let params = NormForwardParams {
        layout: choice.layout(p)?,
        x: p.x.into(),
        side: p.side.into(),
        weight: p.weight.into(),
        bias: p.bias.into(),
        out: problem.out.into(),
        sum: problem.sum.into(),
    };
    choice.launch(p.rows * p.groups, &params)
}

pub fn backward(
    problem: &Backward,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let p = &problem.inputs;
    let sums = 1 + usize::from(p.bias.is_some());
    let others = [Some(problem.dout), Some(problem.dx), problem.dside, problem.out];
    let choice = choose(&BACKWARD, p, &others, sums, device);

    // As many teams as are resident at once: each block more adds a row of partial sums.
    let by_registers = choice.instance.kernel.min_blocks as usize * MOST_THREADS / choice.threads;
    let resident = by_registers.min(device.shared_per_unit / choice.shared).max(1);
    let teams = device.compute_units as usize * resident * choice.teams_per_block();
    let rounds = p.rows.div_ceil((teams / p.groups).max(1));
    let parts = p.rows.div_ceil(rounds.max(1));
    let shape = [sums, parts.div_ceil(choice.sharers), p.groups * p.width];
    let partial = scratch.tensor("partial sums", DType::F32, &shape)?;

    let params = NormBackwardParams {
        layout: choice.layout(p)?,
        parts: parts as u32,
        rounds: rounds as u32,
        sharers: Divisor::new("threads", choice.sharers)?,
        x: p.x.into(),
        side: p.side.into(),
        weight: p.weight.into(),
        bias: p.bias.into(),
        dout: problem.dout.into(),
        dx: problem.dx.into(),
        dside: problem.dside.into(),
        out: problem.out.into(),
        partial: partial.into(),
    };
    let outputs = [Some(problem.dweight), problem.dbias].into_iter().flatten();
    let pairs: Vec<_> = outputs.enumerate().map(|(at, out)| (partial.select(0, at), out)).collect();
    Ok(vec![choice.launch(parts * p.groups, &params)?, reduce(device, &pairs)?])
}
