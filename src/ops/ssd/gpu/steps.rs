//! The launches without products: the schedule, the steps, the gate's gradients and `ddt`.

use super::engine::{Engine, RECORD};
use super::params::SsdLayout;
use crate::error::Result;
use crate::gpu::{Array, Divisor, Kernel, Launch, Scratch, Unit, View, to_i32};
use crate::kernel_params;
use crate::ops::ssd::Inputs;
use crate::tensor::{DType, Tensor};

const THREADS: usize = 256;
/// The heads of a block.
const HEADS: usize = 8;
const SCHEDULE_THREADS: usize = 1024;
/// The words of a `Chunk`.
const CHUNK_WORDS: usize = 8;

kernel_params! {
    struct SsdOffsets {
        given: View<1>,
        /// Each row's copy, rising and within the tokens.
        bounded: View<2>,
        count: i32,
    }
}

kernel_params! {
    struct SsdScheduleParams {
        layout: SsdLayout,
        seq_idx: View<2>,
        /// The offsets that restart the state, and those of the ranges whose end states matter.
        sequences: SsdOffsets,
        ends: SsdOffsets,
        tokens: i64,
        threads: i32,
    }
}

kernel_params! {
    struct SsdSteps {
        layout: SsdLayout,
        dt: View<3>,
        dt_bias: View<1>,
        a: View<1>,
        head_blocks: Divisor,
        turns: Divisor,
        least: f32,
        most: f32,
        softplus: bool,
    }
}

kernel_params! {
    /// See [`Fill`].
    struct SsdFill {
        from: View<4>,
        to: View<4>,
        offsets: View<2>,
        slots: View<1>,
        pool: i64,
        blocks: u32,
        only_empty: bool,
    }
}

kernel_params! {
    struct SsdPrepareParams {
        steps: SsdSteps,
        fills: Array<SsdFill, 2>,
        fine: bool,
    }
}

kernel_params! {
    struct SsdFinishParams {
        steps: SsdSteps,
        findings: View<4>,
        ddt: View<3>,
        /// Partial sums of the gradients of `A`, `dt_bias` and `D`: (batch * turns, nheads).
        sums: Array<View<2>, 3>,
        parts: i32,
    }
}

kernel_params! {
    struct SsdGateParams {
        layout: SsdLayout,
        z: View<4>,
        dout: View<4>,
        ungated: View<4>,
        rounded: View<4>,
        dz: View<4>,
        heads: Divisor,
        turns: Divisor,
        /// The runs of eight in a head's features.
        runs: Divisor,
    }
}

static GATE: Kernel = Kernel::new::<SsdGateParams>("ssd_gate", "ssd::gate", THREADS as u32, 4);
static SCHEDULE: Kernel =
    Kernel::new::<SsdScheduleParams>("ssd_schedule", "ssd::schedule", SCHEDULE_THREADS as u32, 1);
static PREPARE: Kernel =
    Kernel::new::<SsdPrepareParams>("ssd_prepare", "ssd::prepare", THREADS as u32, 6);
static FINISH: Kernel =
    Kernel::new::<SsdFinishParams>("ssd_finish", "ssd::finish", THREADS as u32, 4);

pub static UNIT: Unit = Unit {
    name: "ssd_steps",
    header: "ssd/steps.h",
    kernels: &[&SCHEDULE, &PREPARE, &GATE, &FINISH],
};

/// States that no chunk may write: an empty row or range passes `from` on, and the others get zero.
#[derive(Clone, Copy, Default)]
pub struct Fill {
    pub from: Option<Tensor>,
    pub to: Option<Tensor>,
    /// Whether there is a state for each range of the end offsets, rather than for each row.
    pub per_range: bool,
    pub slots: Option<Tensor>,
    /// Whether to leave the states of rows or ranges that are not empty.
    pub only_empty: bool,
}

/// A problem's chunks and steps, which its first launches work out.
pub struct Steps {
    pub layout: SsdLayout,
    /// The chunks expected in a row. A packed one may have any number.
    pub turns: usize,
    /// (batch, nheads, a `Step` for each token).
    pub records: Tensor,
    params: SsdSteps,
    blocks: usize,
}

impl Steps {
    /// Adds those launches. `ends` are the offsets of the ranges whose end states matter.
    pub fn plan(
        inputs: &Inputs,
        engine: &Engine,
        ends: Option<Tensor>,
        fills: [Fill; 2],
        scratch: &mut dyn Scratch,
        launches: &mut Vec<Launch>,
    ) -> Result<Self> {
        let Inputs { batch, seqlen, nheads, .. } = *inputs;
        let sequences = inputs.cu_seqlens.filter(|_| inputs.restart);
        let is_packed = inputs.seq_idx.or(sequences).or(ends).is_some();
        let plain_chunks = seqlen.div_ceil(engine.size);
        let steps = scratch.tensor("steps", DType::F32, &[batch, nheads, seqlen * RECORD / 4])?;
        let mut layout = SsdLayout {
            table: None.into(),
            counts: None.into(),
            steps: steps.merged(1).into(),
            seqlen: to_i32("seqlen", seqlen)?,
            nheads: to_i32("nheads", nheads)?,
            headdim: to_i32("headdim", inputs.headdim)?,
            dstate: to_i32("dstate", inputs.dstate)?,
            chunk_size: engine.size as i32,
            plain_chunks: plain_chunks as i32,
            group_heads: Divisor::new("nheads", (nheads / inputs.ngroups).max(1))?,
            copyable: false,
        };
        let count = |offsets: Option<Tensor>| offsets.map_or(0, |offsets| offsets.shape()[0]);
        let mut bounded_ends = None.into();
        if is_packed {
            // Even an empty batch has ranges, which the first block bounds.
            let rows = batch.max(1);
            let table = scratch.tensor("chunks", DType::I32, &[rows, seqlen, CHUNK_WORDS])?;
            layout.table = table.merged(1).into();
            layout.counts = scratch.tensor("chunk counts", DType::I32, &[rows])?.into();
            let mut offsets = |given: Option<Tensor>| -> Result<_> {
                let bounded = scratch.tensor("offsets", DType::I64, &[rows, count(given)])?.into();
                let count = to_i32("the number of sequences", count(given))?;
                Ok(SsdOffsets { given: given.into(), bounded, count })
            };
            let threads = (seqlen / 4).next_power_of_two().clamp(64, SCHEDULE_THREADS);
            let params = SsdScheduleParams {
                layout,
                seq_idx: inputs.seq_idx.into(),
                sequences: offsets(sequences)?,
                ends: offsets(ends)?,
                tokens: (batch * seqlen) as i64,
                threads: threads as i32,
            };
            bounded_ends = params.ends.bounded;
            launches.push(Launch::new(&UNIT, &SCHEDULE, rows, threads, 8 * threads, &params)?);
        }

        let cuts = count(sequences).max(count(ends)).saturating_sub(2) / batch.max(1);
        let turns = (plain_chunks + cuts.div_ceil(2).min(plain_chunks)).max(1);
        let params = SsdSteps {
            layout,
            dt: inputs.dt.into(),
            dt_bias: inputs.dt_bias.into(),
            a: inputs.a.into(),
            head_blocks: Divisor::new("nheads", nheads.div_ceil(HEADS).max(1))?,
            turns: Divisor::new("seqlen", turns)?,
            least: inputs.dt_min,
            most: inputs.dt_max,
            softplus: inputs.dt_softplus,
        };
        let blocks = batch * turns * nheads.div_ceil(HEADS);
        let mut all_blocks = blocks;
        let fills = Array(fills.map(|fill| {
            let states = match fill.to {
                Some(_) if fill.per_range => count(ends) - 1,
                Some(_) if seqlen == 0 || !fill.only_empty => batch,
                _ => 0,
            };
            all_blocks += states * nheads;
            SsdFill {
                from: fill.from.into(),
                to: fill.to.into(),
                offsets: if fill.per_range { bounded_ends } else { None.into() },
                slots: fill.slots.into(),
                pool: fill.to.map_or(0, |to| to.shape()[0] as i64),
                blocks: (states * nheads) as u32,
                only_empty: fill.only_empty,
            }
        }));
        let prepare = SsdPrepareParams { steps: params, fills, fine: engine.is_fine() };
        launches.push(Launch::new(&UNIT, &PREPARE, all_blocks, THREADS, 0, &prepare)?);
        Ok(Self { layout, turns, records: steps, params, blocks })
    }

    /// The layout for a launch that reads these tensors of tokens.
    pub fn layout_for(&self, engine: &Engine, tokens: &[Tensor]) -> SsdLayout {
        SsdLayout { copyable: tokens.iter().all(|tensor| engine.can_copy(tensor)), ..self.layout }
    }

    /// The launch that fills `dz`, and turns the `ungated` output into its gradient, or into
    /// what that has beyond its `rounded` value.
    pub fn gate(
        &self,
        [z, dout, ungated, dz]: [Tensor; 4],
        rounded: Option<Tensor>,
    ) -> Result<Launch> {
        let [batch, _, nheads, headdim] = [0, 1, 2, 3].map(|axis| z.shape()[axis]);
        let params = SsdGateParams {
            layout: self.layout,
            z: z.into(),
            dout: dout.into(),
            ungated: ungated.into(),
            rounded: rounded.into(),
            dz: dz.into(),
            heads: Divisor::new("nheads", nheads.max(1))?,
            turns: self.params.turns,
            runs: Divisor::new("headdim", headdim.div_ceil(8).max(1))?,
        };
        let blocks = if z.is_empty() { 0 } else { batch * self.turns * nheads };
        Launch::new(&UNIT, &GATE, blocks, THREADS, 0, &params)
    }

    /// The launch that turns `findings` into `ddt` and the partial `sums`.
    pub fn finish(
        &self,
        findings: Tensor,
        ddt: Tensor,
        sums: [Option<Tensor>; 3],
    ) -> Result<Launch> {
        let params = SsdFinishParams {
            steps: self.params,
            findings: findings.into(),
            ddt: ddt.into(),
            sums: Array(sums.map(View::from)),
            parts: findings.shape()[0] as i32,
        };
        Launch::new(&UNIT, &FINISH, self.blocks, THREADS, 0, &params)
    }
}
