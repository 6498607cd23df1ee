//! The targets that ship, and which of them a card gets.

use super::Matrix;
use crate::tensor::Vendor;

/// One instruction set that every unit is compiled for.
#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    pub name: &'static str,
    pub vendor: Vendor,
    /// Targets whose code is alike share a pack. A first call decompresses one whole pack.
    pub family: &'static str,
    pub wave: u32,
    pub matrix: Matrix,
}

const fn amd(name: &'static str, family: &'static str, wave: u32, matrix: Matrix) -> Target {
    Target { name, vendor: Vendor::Amd, family, wave, matrix }
}

const fn nvidia(name: &'static str, family: &'static str, matrix: Matrix) -> Target {
    Target { name, vendor: Vendor::Nvidia, family, wave: 32, matrix }
}

pub static TARGETS: &[Target] = &[
    amd("gfx701", "gcn", 64, Matrix::None),
    amd("gfx803", "gcn", 64, Matrix::None),
    amd("gfx900", "gcn", 64, Matrix::None),
    amd("gfx906", "gcn", 64, Matrix::None),
    amd("gfx908", "cdna", 64, Matrix::Mfma),
    amd("gfx90a", "cdna", 64, Matrix::Mfma),
    amd("gfx942", "cdna", 64, Matrix::Mfma),
    amd("gfx950", "cdna", 64, Matrix::Mfma),
    amd("gfx1010", "rdna2", 32, Matrix::None),
    amd("gfx1030", "rdna2", 32, Matrix::None),
    amd("gfx1031", "rdna2", 32, Matrix::None),
    amd("gfx1032", "rdna2", 32, Matrix::None),
    amd("gfx1035", "rdna2", 32, Matrix::None),
    amd("gfx1100", "rdna3", 32, Matrix::Wmma11),
    amd("gfx1101", "rdna3", 32, Matrix::Wmma11),
    amd("gfx1102", "rdna3", 32, Matrix::Wmma11),
    amd("gfx1103", "rdna3", 32, Matrix::Wmma11),
    amd("gfx1150", "rdna3", 32, Matrix::Wmma11),
    amd("gfx1151", "rdna3", 32, Matrix::Wmma11),
    amd("gfx1200", "rdna4", 32, Matrix::Wmma12),
    amd("gfx1201", "rdna4", 32, Matrix::Wmma12),
    nvidia("sm_60", "turing", Matrix::None),
    nvidia("sm_70", "turing", Matrix::None),
    nvidia("sm_75", "turing", Matrix::None),
    nvidia("sm_80", "ampere", Matrix::Mma),
    nvidia("sm_90", "hopper", Matrix::Wgmma),
    nvidia("sm_100", "blackwell", Matrix::Mma),
    // NVRTC 12.9 crashes on the selective scan for sm_120, so those cards get compute_80.
    nvidia("compute_50", "ptx", Matrix::None),
    nvidia("compute_80", "ptx", Matrix::Mma),
];

impl Target {
    pub fn named(name: &str) -> Option<&'static Self> {
        TARGETS.iter().find(|target| target.name == name)
    }

    /// The best shipped target for a card of `architecture`, such as `gfx942` or `sm_86`.
    ///
    /// AMD code runs on its exact target alone. A cubin also runs on later cards of its major
    /// version, and PTX on every later card.
    pub fn for_architecture(architecture: &str) -> Option<&'static Self> {
        let Some(card) = capability(architecture, "sm_") else { return Self::named(architecture) };
        let newest = |prefix, oldest| {
            let fits = |target: &&Self| {
                capability(target.name, prefix).is_some_and(|code| (oldest..=card).contains(&code))
            };
            TARGETS.iter().rfind(fits)
        };
        newest("sm_", card / 10 * 10).or_else(|| newest("compute_", 0))
    }

    /// Whether its kernels begin by waiting for the kernel before them (`AM_KERNEL`), so that they
    /// may be launched while that one still runs.
    pub fn waits_for_predecessor(&self) -> bool {
        capability(self.name, "sm_").is_some_and(|code| code >= 90)
    }

    /// For an AMD card with no code of its own, the HSA_OVERRIDE_GFX_VERSION under which ROCm
    /// presents it as a shipped target whose instructions it has.
    pub fn override_for(architecture: &str) -> Option<&'static str> {
        match architecture {
            "gfx902" | "gfx909" | "gfx90c" => Some("9.0.0"),
            "gfx1011" | "gfx1012" | "gfx1013" => Some("10.1.0"),
            "gfx1033" | "gfx1034" | "gfx1036" => Some("10.3.0"),
            "gfx1152" | "gfx1153" => Some("11.5.0"),
            _ => None,
        }
    }

    /// The file extension of its code objects.
    pub fn extension(&self) -> &'static str {
        match (self.vendor, self.family) {
            (Vendor::Amd, _) => "hsaco",
            (Vendor::Nvidia, "ptx") => "ptx",
            (Vendor::Nvidia, _) => "cubin",
        }
    }

    /// The most dynamic shared memory that its kernels are planned with, whatever the card has.
    pub fn shared_limit(&self) -> usize {
        match (self.vendor, self.name) {
            // Shuffles go through 4 KiB of static LDS there.
            (Vendor::Amd, "gfx701") => 60 << 10,
            (Vendor::Amd, _) => 64 << 10,
            (Vendor::Nvidia, "compute_50" | "sm_60") => 48 << 10,
            (Vendor::Nvidia, "sm_75") => 64 << 10,
            (Vendor::Nvidia, _) => 227 << 10,
        }
    }
}

/// 86 for `sm_86`.
fn capability(name: &str, prefix: &str) -> Option<u32> {
    name.strip_prefix(prefix)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_get_the_best_code_that_runs_on_them() {
        let cases = [
            ("gfx90a", Some("gfx90a")),
            ("gfx1034", None),
            ("sm_37", None),
            ("sm_52", Some("compute_50")),
            ("sm_61", Some("sm_60")),
            ("sm_72", Some("sm_70")),
            ("sm_75", Some("sm_75")),
            ("sm_89", Some("sm_80")),
            ("sm_90", Some("sm_90")),
            ("sm_103", Some("sm_100")),
            ("sm_110", Some("compute_80")),
            ("sm_121", Some("compute_80")),
            ("sm_130", Some("compute_80")),
        ];
        for (card, expected) in cases {
            assert_eq!(Target::for_architecture(card).map(|t| t.name), expected, "{card}");
        }
    }
}
