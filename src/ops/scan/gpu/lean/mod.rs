//! The plans of `kernels-common/scan/lean`, for whole rows with few states or few channels.

mod choice;
mod kernels;

pub use choice::prefer;
pub use kernels::UNIT;

use self::kernels::KERNELS;
use super::{ScanBackwardTensors, ScanInputs, THREADS, Tiling};
use crate::error::Result;
use crate::gpu::{Array, Device, Field, Kernel, Launch, Scratch, View};
use crate::kernel_params;
use crate::ops::reduce::{Partials, reduce};
use crate::ops::scan::{Backward, Forward, Inputs};
use crate::tensor::{DType, Tensor};

/// The lanes of a team, which forward may double, and the steps of a lane.
const LANES: usize = 16;
const RUN: usize = 8;
const MOST_THREADS: usize = 256;
const MOST_TEAMS: usize = MOST_THREADS / LANES;
/// `kSpanBytes` in team.h.
const SPAN_BYTES: usize = 2 * MOST_TEAMS * 8;
/// Two sets of `Terms` in backward.h, for the `dB` and `dC` of each team.
const TERM_BYTES: usize = 4 * MOST_TEAMS * (LANES * RUN + 32) * 4;

kernel_params! {
    /// A tile has the steps of a channel's `count` teams. A block has 2^`channel_bits` channels.
    struct LeanTeams {
        count: i32,
        /// The room of a channel's spans.
        pitch: i32,
        channels: i32,
        channel_bits: i32,
        tiles: i32,
    }
}

kernel_params! {
    struct LeanForwardParams {
        inputs: ScanInputs,
        teams: LeanTeams,
        /// The output, and the same before the gate.
        outputs: Array<View<3>, 2>,
        start_states: View<4>,
        end_states: View<4>,
        checkpoints: View<4>,
    }
}

kernel_params! {
    struct LeanBackwardParams {
        inputs: ScanInputs,
        teams: LeanTeams,
        tensors: ScanBackwardTensors,
        /// (batch * teams, dim, dstate or 1): partial sums.
        da: View<3>,
        dd: View<3>,
        dbias: View<3>,
        /// (`dB` or `dC`, a group's blocks * batch, ngroups, dstate, seqlen): partial sums.
        dbc: View<5>,
    }
}

/// How the tensors with a time axis lie along it.
#[derive(Clone, Copy, PartialEq)]
enum Rows {
    /// In whole runs, from multiples of 16 bytes.
    Runs,
    /// In aligned fours.
    Fours,
    Ragged,
}

/// A pass that these kernels can take, and how its blocks share it out.
#[derive(Clone, Copy)]
pub struct Lean {
    inputs: Inputs,
    rows: Rows,
    is_backward: bool,
    lanes: usize,
    /// Those of a channel.
    teams: usize,
}

impl Lean {
    /// `others` are the problem's further tensors with a value for each token.
    fn rows(inputs: &Inputs, others: &[Option<Tensor>]) -> Option<Rows> {
        let Inputs { seqlen, dstate, u, b, c, .. } = *inputs;
        let fits = dstate > 0
            && inputs.is_usual()
            && inputs.seq_idx.or(inputs.cu_seqlens).is_none()
            && b.groups() == c.groups()
            && seqlen > 0;
        if !fits {
            return None;
        }
        // With time as the third axis, like the tokens.
        let [b, c] = [b, c].map(|each| Some(each.tensor().select(4, 0).transpose(2, 3)));
        let tokens = [Some(inputs.delta), Some(u), inputs.z, b, c];
        let all = || tokens.iter().chain(others).flatten();
        let is_usual = |tensor: &Tensor| {
            // A block's offsets are unsigned, and reach over 16 channels.
            tensor.dtype() == u.dtype()
                && tensor.is_dense_along(2)
                && tensor.strides().iter().all(|&stride| i32::try_from(stride).is_ok())
                && (0..1 << 27).contains(&tensor.strides()[1])
        };
        let are_in = |steps: usize| {
            let bytes = (steps * u.dtype().size()).min(16);
            seqlen.is_multiple_of(steps) && all().all(|each| each.is_aligned_along(2, bytes))
        };
        let kinds = [(RUN, Rows::Runs), (RUN / 2, Rows::Fours)];
        let rows = kinds.into_iter().find(|&(steps, _)| are_in(steps));
        all().all(is_usual).then(|| rows.map_or(Rows::Ragged, |(_, rows)| rows))
    }

    /// None if the other kernels must take the problem, or would be faster. `is_dense` says which
    /// those are.
    pub fn for_forward(problem: &Forward, is_dense: bool, device: &Device) -> Option<Self> {
        if problem.pool.is_some() || problem.step_sums.is_some() {
            return None;
        }
        let inputs = problem.inputs;
        let rows = Self::rows(&inputs, &[problem.out, problem.ungated])?;
        let plan = Self { inputs, rows, is_backward: false, lanes: LANES, teams: 1 };
        plan.fastest(is_dense, device)
    }

    pub fn for_backward(problem: &Backward, is_dense: bool, device: &Device) -> Option<Self> {
        let inputs = problem.inputs;
        let rows = Self::rows(&inputs, &problem.further_tokens())?;
        let plan = Self { inputs, rows, is_backward: true, lanes: LANES, teams: 1 };
        plan.fastest(is_dense, device)
    }

    fn instance(&self) -> &'static Kernel {
        let pass = if self.is_backward { 0 } else { self.lanes / LANES };
        let kind = 2 * usize::from(self.inputs.dstate > 1) + usize::from(self.rows == Rows::Ragged);
        &KERNELS[4 * pass + kind][self.inputs.u.dtype() as usize]
    }

    fn threads(&self) -> usize {
        self.channels() * self.teams * self.lanes
    }

    /// Those of a block: a power of two.
    fn channels(&self) -> usize {
        let wanted = if self.is_backward { MOST_THREADS } else { THREADS };
        // Teams of 16 lanes pair up in a wave.
        let least = if (self.teams * self.lanes).is_multiple_of(2 * LANES) { 1 } else { 2 };
        1 << (wanted / (self.teams * self.lanes)).max(least).ilog2()
    }

    fn blocks(&self) -> usize {
        self.inputs.batch.saturating_mul(self.inputs.channel_blocks(self.channels()))
    }

    fn tiles(&self) -> usize {
        self.inputs.seqlen.div_ceil(self.teams * self.lanes * RUN)
    }

    fn shared(&self) -> usize {
        let Inputs { dstate, u, .. } = self.inputs;
        // `Ragged::kRoomBytes` in moves.h.
        let line = if u.dtype() == DType::F32 { 36 * 4 } else { 32 * 2 };
        let room = if self.rows == Rows::Ragged { MOST_THREADS / 32 * RUN * line } else { 0 };
        let (terms, by_state) = if self.is_backward { (TERM_BYTES, 3) } else { (0, 2) };
        SPAN_BYTES + room + terms + 4 * by_state * (self.threads() / self.lanes) * dstate
    }

    fn describe(&self, dout: Option<Tensor>) -> Result<(ScanInputs, LeanTeams)> {
        let (inputs, channels) = (&self.inputs, self.channels());
        let all_aligned = self.rows == Rows::Runs;
        let tiling = Tiling { all_aligned, ..inputs.tiling(dout, &[], channels, 0) };
        let teams = LeanTeams {
            count: self.teams as i32,
            pitch: if self.teams > 1 { self.teams.next_multiple_of(2) } else { 1 } as i32,
            channels: channels as i32,
            channel_bits: channels.ilog2() as i32,
            tiles: self.tiles() as i32,
        };
        Ok((inputs.for_kernel(&tiling, 1)?, teams))
    }

    fn launch(&self, params: &impl Field, device: &Device) -> Result<Launch> {
        let (kernel, threads) = (self.instance(), self.threads());
        let launch = Launch::new(&UNIT, kernel, self.blocks(), threads, self.shared(), params)?;
        Ok(if self.is_brief(device) { launch } else { launch.spread_evenly() })
    }

    pub fn forward(&self, problem: &Forward, device: &Device) -> Result<Launch> {
        let (inputs, teams) = self.describe(None)?;
        let params = LeanForwardParams {
            inputs,
            teams,
            outputs: Array([problem.out.into(), problem.ungated.into()]),
            start_states: problem.start_states.into(),
            end_states: problem.end_states.into(),
            checkpoints: problem.checkpoints.into(),
        };
        self.launch(&params, device)
    }

    /// `problem` has its checkpoints, if it is long enough for any.
    pub fn backward(
        &self,
        problem: &Backward,
        device: &Device,
        scratch: &mut dyn Scratch,
    ) -> Result<Vec<Launch>> {
        let Inputs { batch, dim, seqlen, dstate, b, .. } = self.inputs;
        let (inputs, teams) = self.describe(Some(problem.dout))?;
        let shape = [2, self.blocks() / b.groups(), b.groups(), dstate, seqlen];
        let dbc = scratch.tensor("partial sums", DType::F32, &shape)?;
        let mut partials = Partials::new(scratch);
        partials.pairs.push((dbc.select(0, 0), *problem.db.tensor()));
        partials.pairs.push((dbc.select(0, 1), *problem.dc.tensor()));
        let parts = batch * self.teams;
        let params = LeanBackwardParams {
            inputs,
            teams,
            tensors: problem.into(),
            da: partials.of(Some(problem.da), &[parts, dim, dstate])?.into(),
            dd: partials.of(problem.dd, &[parts, dim, 1])?.into(),
            dbias: partials.of(problem.ddelta_bias, &[parts, dim, 1])?.into(),
            dbc: dbc.into(),
        };
        Ok(vec![self.launch(&params, device)?, reduce(device, &partials.pairs)?])
    }
}
