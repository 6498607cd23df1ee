//! Where code objects come from: the shipped packs, or a developer's folder of loose files.
//!
//! A pack is `<unit>.<family>.tar.xz`. It holds `STAMP`, then `<target>/<unit>.<extension>` for
//! each target of the family.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use lzma_rust2::XzReader;

use super::Target;
use crate::error::{Error, Result};

static PACK_DIR: RwLock<Option<PathBuf>> = RwLock::new(None);

/// Says where the packs are installed.
pub fn set_pack_dir(folder: PathBuf) {
    *PACK_DIR.write().unwrap_or_else(PoisonError::into_inner) = Some(folder);
}

/// The code object of `unit` for `target`.
pub fn code_object(unit: &str, target: &Target) -> Result<Vec<u8>> {
    let member = format!("{}/{unit}.{}", target.name, target.extension());
    if let Some(folder) = std::env::var_os("ANYMAMBA_KERNEL_DIR").filter(|value| !value.is_empty())
    {
        let loose = Path::new(&folder).join(&member);
        if loose.exists() {
            let unreadable =
                |why| Error::Runtime(format!("cannot read {}: {why}", loose.display()));
            return fs::read(&loose).map_err(unreadable);
        }
    }
    let folder = PACK_DIR.read().unwrap_or_else(PoisonError::into_inner).clone();
    let folder = folder.ok_or_else(|| Error::Runtime("no kernel packs are installed".into()))?;
    let pack = folder.join(format!("{unit}.{}.tar.xz", target.family));
    let found = read_pack(&pack)?.into_iter().find(|(name, _)| *name == member);
    found.map(|(_, bytes)| bytes).ok_or_else(|| damaged(&pack, format!("it has no {member}")))
}

/// The name and bytes of every member of a pack.
pub fn read_pack(pack: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    fs::read(pack).and_then(|compressed| unpack(&compressed)).map_err(|why| damaged(pack, why))
}

fn unpack(compressed: &[u8]) -> io::Result<Vec<(String, Vec<u8>)>> {
    // The checksum follows the data, so nothing is trusted until the whole stream is read.
    let mut archive = Vec::new();
    XzReader::new(compressed, false).read_to_end(&mut archive)?;
    let mut members = Vec::new();
    for entry in tar::Archive::new(archive.as_slice()).entries()? {
        let mut entry = entry?;
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes)?;
        members.push((String::from_utf8_lossy(&entry.path_bytes()).into_owned(), bytes));
    }
    Ok(members)
}

fn damaged(pack: &Path, why: impl std::fmt::Display) -> Error {
    let pack = pack.display();
    Error::Runtime(format!(
        "the kernel pack {pack} is damaged or missing ({why}); reinstall anymamba"
    ))
}
