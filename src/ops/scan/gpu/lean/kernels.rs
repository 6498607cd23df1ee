//! The instances of the lean kernels.

use super::{LeanBackwardParams, LeanForwardParams, MOST_THREADS};
use crate::gpu::{Kernel, Unit};

/// A pass's kernels for float32, float16 and bfloat16. The numbers at the end are the blocks on a
/// multiprocessor, with float32 and with 16 bits.
macro_rules! kernels {
    ($pass:ident $params:ident, $moves:ident $lanes:literal, $states:ident; $wide:literal, $half:literal) => {
        [
            kernels!(@one $pass $params $moves $lanes $states "f32" "kF32" $wide),
            kernels!(@one $pass $params $moves $lanes $states "f16" "kF16" $half),
            kernels!(@one $pass $params $moves $lanes $states "bf16" "kBF16" $half),
        ]
    };
    (@name Aligned) => { "" };
    (@name Ragged) => { "_ragged" };
    (@many one) => { false };
    (@many many) => { true };
    (@one $pass:ident $params:ident $moves:ident $lanes:literal $states:ident $name:literal $dtype:literal $blocks:literal) => {
        Kernel::new::<$params>(
            concat!("scan_lean_", stringify!($pass), "_", $name, "_", $lanes, "_", stringify!($states), kernels!(@name $moves)),
            concat!(
                "scan::lean::", stringify!($pass), "<scan::lean::", stringify!($moves),
                "<", $dtype, ", ", $lanes, ">, ", kernels!(@many $states), ">"
            ),
            MOST_THREADS as u32,
            $blocks,
        )
    };
}

/// In the order of `Lean::instance`: backward, forward, and forward with twice the lanes.
pub static KERNELS: [[Kernel; 3]; 12] = [
    kernels!(backward LeanBackwardParams, Aligned 16, one; 2, 2),
    kernels!(backward LeanBackwardParams, Ragged 16, one; 2, 2),
    kernels!(backward LeanBackwardParams, Aligned 16, many; 1, 1),
    kernels!(backward LeanBackwardParams, Ragged 16, many; 1, 1),
    kernels!(forward LeanForwardParams, Aligned 16, one; 2, 3),
    kernels!(forward LeanForwardParams, Ragged 16, one; 2, 2),
    kernels!(forward LeanForwardParams, Aligned 16, many; 2, 2),
    kernels!(forward LeanForwardParams, Ragged 16, many; 2, 2),
    kernels!(forward LeanForwardParams, Aligned 32, one; 2, 3),
    kernels!(forward LeanForwardParams, Ragged 32, one; 2, 2),
    kernels!(forward LeanForwardParams, Aligned 32, many; 2, 2),
    kernels!(forward LeanForwardParams, Ragged 32, many; 2, 2),
];

pub static UNIT: Unit = Unit {
    name: "scan_lean",
    header: "scan/lean/lean.h",
    kernels: &{
        let mut all = [&KERNELS[0][0]; 3 * KERNELS.len()];
        let mut index = 0;
        while index < all.len() {
            all[index] = &KERNELS[index / 3][index % 3];
            index += 1;
        }
        all
    },
};
