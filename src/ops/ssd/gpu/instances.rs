//! Each engine's kernel instances, and the units that ship them.

use super::engine::{DuetKernels, Engine, of};
use super::params::{
    SsdBackwardParams, SsdCommonParams, SsdDuetParams, SsdForwardParams, SsdStatesParams,
};
use crate::gpu::{Kernel, Matrix, Unit};
use crate::tensor::DType;

/// A tile of 64 by 64 values of 16 bits.
const PLANE_BYTES: usize = 64 * 64 * 2;

const fn has_matrix_units(_: u32, matrix: Matrix) -> bool {
    !matches!(matrix, Matrix::None)
}

/// RDNA's fragments are large, and two tiles of the state would not fit its registers.
const fn holds_two_tiles(_: u32, matrix: Matrix) -> bool {
    matrix.has_mma() || matches!(matrix, Matrix::Mfma)
}

const fn has_mma(_: u32, matrix: Matrix) -> bool {
    matrix.has_mma()
}

const fn has_wgmma(_: u32, matrix: Matrix) -> bool {
    matches!(matrix, Matrix::Wgmma)
}

/// An instance, from its kind, the parts of its name and its template's arguments.
macro_rules! kernel {
    (states $($rest:tt)+) => { kernel!(SsdStatesParams, "states", 256 $($rest)+) };
    (forward $($rest:tt)+) => { kernel!(SsdForwardParams, "forward", 256 $($rest)+) };
    (relay $($rest:tt)+) => { kernel!(SsdForwardParams, "relay", 256 $($rest)+, 1) };
    (pair_relay $($rest:tt)+) => { kernel!(SsdForwardParams, "relay", 384 $($rest)+, 2) };
    (common $($rest:tt)+) => { kernel!(SsdCommonParams, "common", 128 $($rest)+) };
    (duet $($rest:tt)+) => { kernel!(SsdDuetParams, "duet", 256 $($rest)+) };
    (backward $($rest:tt)+) => { kernel!(SsdBackwardParams, "backward", 256 $($rest)+) };
    (wave64_backward $($rest:tt)+) => { kernel!(SsdBackwardParams, "backward", 512 $($rest)+) };
    ($params:ty, $kind:literal, $threads:literal, [$($name:literal),+], $engine:literal
     $(, $more:literal)*) => {
        Kernel::new::<$params>(
            concat!("ssd_", $kind $(, "_", $name)+),
            concat!("ssd::", $kind, "<ssd::", $engine, $(", ", $more,)* ">"),
            $threads,
            1,
        )
    };
}

macro_rules! duet {
    ($suffix:literal, $states:literal, $engine:literal, $held:literal) => {
        DuetKernels {
            held: $held,
            common: kernel!(common, [$suffix, $states], $engine, $held).only(has_wgmma),
            walk: kernel!(duet, [$suffix, $states], $engine, $held).only(has_wgmma),
        }
    };
}

macro_rules! matrix_engine {
    ($suffix:literal, $engine:literal, $gated:literal, $dtype:expr) => {
        Engine {
            size: 64,
            tile_bytes: PLANE_BYTES,
            wide_bytes: 2 * PLANE_BYTES,
            copied: Some($dtype),
            states: kernel!(states, [$suffix], $engine).only(has_matrix_units),
            forwards: [
                Some(kernel!(forward, [$suffix, "64"], $engine, 1).only(has_matrix_units)),
                Some(kernel!(forward, [$suffix, "128"], $engine, 2).only(holds_two_tiles)),
            ],
            relays: Some([
                [
                    kernel!(relay, [$suffix, "64"], $engine, 1).only(has_mma),
                    kernel!(relay, [$suffix, "128"], $engine, 2).only(has_mma),
                ],
                [
                    kernel!(pair_relay, [$suffix, "2x64"], $engine, 1).only(has_wgmma),
                    kernel!(pair_relay, [$suffix, "2x128"], $engine, 2).only(has_wgmma),
                ],
            ]),
            duets: &[duet!($suffix, "256", $engine, 4)],
            backwards: [
                Some(
                    kernel!(backward, [$suffix], $engine)
                        .only(|wave, matrix| wave == 32 && has_matrix_units(wave, matrix)),
                ),
                Some(
                    kernel!(wave64_backward, [$suffix, "wave64"], $engine)
                        .only(|wave, matrix| wave == 64 && has_matrix_units(wave, matrix)),
                ),
            ],
            gated: Some([
                kernel!(states, [$suffix, "gated"], $gated).only(has_mma),
                kernel!(backward, [$suffix, "gated"], $gated).only(has_mma),
            ]),
        }
    };
}

/// An engine whose inputs have `parts` parts of bfloat16, with no forward or backward kernel yet.
const fn split_engine(parts: usize, states: Kernel) -> Engine {
    Engine {
        size: 64,
        tile_bytes: parts * PLANE_BYTES,
        wide_bytes: parts * PLANE_BYTES,
        copied: None,
        states: states.only(has_mma),
        forwards: [None, None],
        relays: None,
        duets: &[],
        backwards: [None, None],
        gated: None,
    }
}

pub static BF16: Engine = matrix_engine!("bf16", "Bf16", "Gated<ssd::Bf16>", DType::BF16);
pub static F16: Engine = matrix_engine!("f16", "F16", "Gated<ssd::F16>", DType::F16);
pub static FMA: Engine = Engine {
    size: 32,
    tile_bytes: 32 * 32 * 4,
    wide_bytes: 32 * 32 * 4,
    copied: Some(DType::F32),
    states: kernel!(states, ["fma"], "Fma"),
    forwards: [None, Some(kernel!(forward, ["fma"], "Fma", 2))],
    relays: None,
    duets: &[],
    backwards: [Some(kernel!(backward, ["fma"], "Fma")), None],
    gated: None,
};

/// For float32 outputs. With one tile of the state, two blocks fit a unit of an H100.
pub static THIRDS: Engine = Engine {
    forwards: [Some(kernel!(forward, ["thirds"], "Thirds", 1).only(has_mma)), None],
    duets: &[duet!("thirds", "64", "Thirds", 1), duet!("thirds", "128", "Thirds", 2)],
    ..split_engine(3, kernel!(states, ["thirds"], "Thirds"))
};

/// For float32 gradients.
pub static HALVES: Engine = Engine {
    backwards: [Some(kernel!(backward, ["halves"], "Halves").only(has_mma)), None],
    ..split_engine(2, kernel!(states, ["halves"], "Halves"))
};

pub static FORWARD_UNIT: Unit = Unit {
    name: "ssd_forward",
    header: "ssd/forward.h",
    kernels: &[
        &BF16.states,
        of(&BF16.forwards[0]),
        of(&BF16.forwards[1]),
        &F16.states,
        of(&F16.forwards[0]),
        of(&F16.forwards[1]),
        BF16.gated(0),
        F16.gated(0),
        &HALVES.states,
        &THIRDS.states,
        of(&THIRDS.forwards[0]),
        &FMA.states,
        of(&FMA.forwards[1]),
    ],
};

pub static RELAY_UNIT: Unit = Unit {
    name: "ssd_relay",
    header: "ssd/relay.h",
    kernels: &{
        let [[a, b], [c, d]] = BF16.relays.as_ref().unwrap();
        let [[e, f], [g, h]] = F16.relays.as_ref().unwrap();
        [a, b, c, d, e, f, g, h]
    },
};

pub static DUET_UNIT: Unit = Unit {
    name: "ssd_duet",
    header: "ssd/duet.h",
    kernels: &{
        let [a, b, c, d] = [&BF16.duets[0], &F16.duets[0], &THIRDS.duets[0], &THIRDS.duets[1]];
        [&a.common, &a.walk, &b.common, &b.walk, &c.common, &c.walk, &d.common, &d.walk]
    },
};

pub static BACKWARD_UNIT: Unit = Unit {
    name: "ssd_backward",
    header: "ssd/backward.h",
    kernels: &[
        of(&BF16.backwards[0]),
        of(&BF16.backwards[1]),
        of(&F16.backwards[0]),
        of(&F16.backwards[1]),
        BF16.gated(1),
        F16.gated(1),
        of(&HALVES.backwards[0]),
        of(&FMA.backwards[0]),
    ],
};
